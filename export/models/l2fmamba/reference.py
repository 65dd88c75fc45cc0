"""L2FMamba (Wei, Jin, Hou, Song and Zhou, IEEE TCI 11, 2025) in plain PyTorch: the reference for every engine.

Submodule and parameter names map to checkpoint keys.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runtime.geometry import Geometry

from ..network import Network

ORDERS = ("intra", "inter", "macpi")
# Axes of [batch, u, v, h, w, channel] for directions 0 and 1, slowest first. Directions 2 and 3 reverse them.
SCAN_AXES = {
    "intra": [(0, 1, 2, 3, 4, 5), (0, 1, 2, 4, 3, 5)],
    "inter": [(0, 1, 2, 3, 4, 5), (0, 2, 1, 4, 3, 5)],
    "macpi": [(0, 3, 4, 1, 2, 5), (0, 4, 3, 2, 1, 5)],
}


@dataclass(frozen=True)
class Config:
    """The hyperparameters, with the paper's symbols."""

    scale: int = 4
    blocks: int = 4  # K
    channels: int = 64  # C
    states: int = 16  # N
    ratio: int = 1  # D / C
    views: int = 5  # A


# Sums a mixer's selective scans of z in four directions. Training and the benchmarks pass faster implementations.
ScanFunction = Callable[["Mixer", Tensor], Tensor]


def scan_sequentially(mixer: "Mixer", z: Tensor) -> Tensor:
    return mixer.scan_directions(z, mixer.run_recurrence)


class L2FMamba(Network):
    """Maps luma [batch, A, A, H, W] to [batch, A, A, scale * H, scale * W]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.geometry = Geometry(views_in=config.views, views_out=config.views, scale=config.scale)
        channels = config.channels
        self.first = _create_view_convolution(1, channels)
        self.stem = nn.ModuleList(_create_view_convolution(channels, channels) for _ in range(3))
        self.view_embedding = nn.Parameter(torch.zeros(1, channels, config.views**2, 1, 1))
        self.layers: Sequence[Layer] = nn.ModuleList(Layer(config, order) for order in ORDERS * config.blocks)  # type: ignore[assignment]
        self.aggregate = nn.Conv2d(config.blocks * channels, channels, 3, padding=1, bias=False)
        self.expand = nn.Conv2d(channels, channels * config.scale**2, 1, bias=False)
        self.last = nn.Conv2d(channels, 1, 3, padding=1, bias=False)

    def forward(self, luma: Tensor, scan: ScanFunction = scan_sequentially) -> Tensor:
        stem = self.compute_stem_features(luma)
        return self.upsample_features(luma, self.aggregate_features(stem, self.compute_block_outputs(stem, scan)))

    def compute_stem_features(self, luma: Tensor) -> Tensor:
        """Return the stem's features of `luma` as tokens, [batch, u, v, h, w, C]."""
        with torch.autocast(luma.device.type, enabled=False):  # a narrower type would quantize the input image
            first = features = _convolve_views(self.first, luma.unsqueeze(-1))
        for convolution in self.stem:
            features = F.leaky_relu(_convolve_views(convolution, features), 0.1)
        return first + features

    def compute_block_outputs(
        self, stem: Tensor, scan: ScanFunction, mixer_gains: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """Return the tokens after each macpi layer. `mixer_gains`, one per layer, implement DropPath."""
        x = stem + self.view_embedding.movedim(1, -1).unflatten(1, stem.shape[1:3])
        outputs = []
        for index, layer in enumerate(self.layers):
            x = layer(x, scan, mixer_gains[index] if mixer_gains else None)
            if layer.mixer.order == "macpi":
                outputs.append(x)
        return outputs

    def aggregate_features(self, stem: Tensor, block_outputs: list[Tensor]) -> Tensor:
        return F.leaky_relu(_convolve_views(self.aggregate, torch.cat(block_outputs, -1)), 0.1) + stem

    def upsample_features(self, luma: Tensor, x: Tensor) -> Tensor:
        batch, rows, columns, height, width = luma.shape
        scale = self.config.scale
        mosaic = x.transpose(2, 3).reshape(batch, rows * height, columns * width, -1).movedim(-1, 1)
        mosaic = self.last(F.leaky_relu(F.pixel_shuffle(self.expand(mosaic), scale), 0.1))
        return add_bicubic_skip(mosaic, luma, scale)


def add_bicubic_skip(mosaic: Tensor, luma: Tensor, scale: int) -> Tensor:
    """Split the residual `mosaic` into views, and add `luma` upsampled by `scale`."""
    batch, rows, columns, height, width = luma.shape
    residual = mosaic.reshape(batch, rows, height * scale, columns, width * scale).transpose(2, 3)
    bicubic = F.interpolate(luma.reshape(-1, 1, height, width), scale_factor=scale, mode="bicubic")
    return residual + bicubic.reshape(residual.shape)


class Layer(nn.Module):
    def __init__(self, config: Config, order: str) -> None:
        super().__init__()
        channels, hidden = config.channels, 4 * config.channels
        self.mixer_norm = nn.LayerNorm(channels)
        self.mixer = Mixer(config, order)
        self.mixer_skip = nn.Parameter(torch.ones(channels))
        self.mlp_norm = nn.LayerNorm(channels)
        self.mlp_expand = nn.Linear(channels, hidden)
        self.mlp_depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.mlp_contract = nn.Linear(hidden, channels)
        self.mlp_skip = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor, scan: ScanFunction, mixer_gain: Tensor | None = None) -> Tensor:
        mixed = self.mixer(self.mixer_norm(x), scan)
        x = self.mixer_skip * x + (mixed if mixer_gain is None else mixed * mixer_gain)
        hidden = _convolve_views(self.mlp_depthwise, self.mlp_expand(self.mlp_norm(x)))
        return self.mlp_skip * x + self.mlp_contract(F.gelu(hidden))


class Mixer(nn.Module):
    def __init__(self, config: Config, order: str) -> None:
        super().__init__()
        self.order = order
        self.states = config.states
        self.rank = math.ceil(config.channels / 16)
        inner = config.channels * config.ratio
        self.in_proj = nn.Linear(config.channels, 2 * inner, bias=False)
        self.depthwise = nn.Conv2d(inner, inner, 3, padding=1, groups=inner) if order == "intra" else None
        self.scan_proj = nn.Parameter(torch.randn(4, self.rank + 2 * self.states, inner) / inner**0.5)
        self.dt_weight = nn.Parameter((torch.rand(4, inner, self.rank) * 2 - 1) / self.rank**0.5)
        self.dt_bias = nn.Parameter(torch.empty(4, inner).uniform_(math.log(1e-3), math.log(1e-1)))
        self.log_rates = nn.Parameter(torch.arange(1.0, self.states + 1).log().repeat(4 * inner, 1))  # Mamba's A_log
        self.scan_skip = nn.Parameter(torch.ones(4 * inner))
        self.out_norm = nn.LayerNorm(inner)
        self.out_proj = nn.Linear(inner, config.channels, bias=False)

    def forward(self, x: Tensor, scan: ScanFunction) -> Tensor:
        z, gate = self.in_proj(x).chunk(2, -1)
        if self.depthwise is not None:
            z = _convolve_views(self.depthwise, z)
        return self.out_proj(self.out_norm(scan(self, F.silu(z))) * F.silu(gate))

    def scan_directions(self, z: Tensor, recurrence: Callable[..., Tensor]) -> Tensor:
        """Apply `recurrence` to `z`, [batch, u, v, h, w, D], in four directions, and return the sum."""
        ordered = [z.permute(axes) for axes in SCAN_AXES[self.order]]
        length = math.prod(z.shape[3 if self.order == "intra" else 1 : -1])
        forward = torch.stack([tokens.reshape(-1, length, z.shape[-1]) for tokens in ordered], 1)
        sequences = torch.cat([forward, forward.flip(2)], 1)
        r, b, c = (sequences @ self.scan_proj.mT).split([self.rank, self.states, self.states], -1)
        y = recurrence(sequences, r @ self.dt_weight.mT, b, c)
        y = y[:, :2] + y[:, 2:].flip(2)
        first, second = (
            y[:, k].reshape(ordered[k].shape).movedim(tuple(range(6)), axes)
            for k, axes in enumerate(SCAN_AXES[self.order])
        )
        return first + second

    def run_recurrence(self, z: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Run the selective scan. Every argument is [sequence, direction, step, width], and `dt` excludes its bias."""
        dt = F.softplus(dt + self.dt_bias[:, None])
        a = -self.log_rates.exp().unflatten(0, (4, -1))
        state = a.new_zeros(len(z), *a.shape)
        chunk_length = max(1, 2**18 // state.numel())
        outputs = []
        chunks = (tensor.movedim(2, 0).split(chunk_length) for tensor in (dt, dt * z, b, c))
        for dt_chunk, dt_z_chunk, b_chunk, c_chunk in zip(*chunks, strict=True):
            decays, increments = torch.exp(dt_chunk[..., None] * a), dt_z_chunk[..., None] * b_chunk[..., None, :]
            states = []
            for decay, increment in zip(decays, increments, strict=True):
                state = torch.addcmul(increment, decay, state)
                states.append(state)
            outputs.append((torch.stack(states) * c_chunk[..., None, :]).sum(-1))
        return torch.cat(outputs).movedim(0, 2) + self.scan_skip.view(4, 1, -1) * z


def _create_view_convolution(in_channels: int, out_channels: int) -> nn.Conv3d:
    return nn.Conv3d(in_channels, out_channels, (1, 3, 3), padding=(0, 1, 1), bias=False)


def _convolve_views(convolution: Any, tokens: Tensor) -> Tensor:
    """Apply the 3x3 `convolution` to each view of `tokens`. The stem's kernels are stored as 1x3x3."""
    kernel = convolution.weight.flatten(1, -3)
    views = F.conv2d(
        tokens.flatten(0, 2).movedim(-1, 1), kernel, convolution.bias, padding=1, groups=convolution.groups
    )
    return views.movedim(1, -1).unflatten(0, tokens.shape[:3])
