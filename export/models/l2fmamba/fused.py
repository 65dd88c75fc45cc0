"""An exact rewrite of L2FMamba with the custom ops. Tokens keep one channels-last layout from stem to upsampler.

Submodule and buffer names are stored in calibration.json and name the ONNX nodes.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor, nn
from torch.nn import functional as F

from plugins import layer as layer_ops
from plugins import scan, upsample
from plugins.device_math import LEAKY_SLOPE
from plugins.layer.reference import normalize_and_project
from plugins.scan.layout import DIRECTIONS, ScanLayout
from plugins.tokens import MIN_MATMUL_SIZE
from runtime.errors import InputError

from ...target import Target
from ..fusing import Convolution, pack_depthwise_taps, pad_weight, round_up
from .reference import L2FMamba, Layer, Mixer

MAX_STATES = 32


class HeadWeights(NamedTuple):
    """The weights that the previous layer's kernel applies: those before the scan or the depthwise convolution."""

    in_weight: Tensor
    in_bias: Tensor
    proj_weight: Tensor | None


class FusedL2FMamba(nn.Module):
    def __init__(self, network: L2FMamba, target: Target) -> None:
        super().__init__()
        config = network.config
        if config.channels > layer_ops.MAX_CHANNELS or config.states > MAX_STATES:
            raise InputError(
                f"engines support up to {layer_ops.MAX_CHANNELS} channels and {MAX_STATES} states, "
                f"got {config.channels} channels and {config.states} states"
            )
        width = max(layer_ops.MIN_CHANNELS, triton.next_power_of_2(config.channels))
        self.stem = Stem(network, width, target.dtype)
        self.layers = nn.ModuleList(FusedLayer(layer, width, target) for layer in network.layers)
        self.upsampler = Upsampler(network, width, target)
        self.parts = ["stem", *(f"layers.{index}" for index in range(len(self.layers))), "upsampler"]

    def forward(self, luma: Tensor) -> tuple[Tensor, ...]:
        layers: list[FusedLayer] = list(self.layers)  # type: ignore[arg-type]
        x, stem, *scan_inputs = self.stem(luma, layers[0])
        block_outputs = []
        for layer, next_layer in zip(layers, [*layers[1:], None], strict=True):
            x, *scan_inputs = layer(x, scan_inputs, next_layer)
            if layer.order == "macpi":
                block_outputs.append(x)
        return (self.upsampler(luma, stem, block_outputs),)


class Stem(nn.Module):
    """Returns the first layer's tokens, the features before the view embedding, and the first layer's z."""

    def __init__(self, network: L2FMamba, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        views = network.config.views
        self.first = Convolution(pad_weight(network.first.weight[:, :, 0], width), torch.float32)
        self.convolutions = nn.ModuleList(
            Convolution(pad_weight(weight[:, :, 0], width, width), dtype) for weight in network.stem.parameters()
        )
        embedding = pad_weight(network.view_embedding.flatten(2)[0], width).T
        self.view_embedding = nn.Buffer(embedding.reshape(views, views, 1, 1, width).to(dtype))

    def forward(self, luma: Tensor, next_layer: "FusedLayer") -> tuple[Tensor, Tensor, Tensor]:
        first = self.first(luma.reshape(-1, 1, *luma.shape[-2:])).to(self.dtype)
        stem = first
        for convolution in self.convolutions:
            stem = F.leaky_relu(convolution(stem), LEAKY_SLOPE.value)
        stem = (first + stem).permute(0, 2, 3, 1).reshape(*luma.shape, -1)
        x = stem + self.view_embedding
        head = next_layer.get_head_weights(self.dtype)
        return x, stem, normalize_and_project(x, head.in_weight, head.in_bias, next_layer.channels)


class Upsampler(nn.Module):
    def __init__(self, network: L2FMamba, width: int, target: Target) -> None:
        super().__init__()
        config = network.config
        dtype = target.dtype
        self.target = target
        self.scale = config.scale
        aggregate = network.aggregate.weight.unflatten(1, (config.blocks, -1))
        expand = network.expand.weight.reshape(config.channels, -1, config.channels).transpose(0, 2)
        self.aggregate = Convolution(pad_weight(aggregate, width, config.blocks, width).flatten(1, 2), dtype)
        self.expand = nn.Buffer(pad_weight(expand, width, config.scale**2, width).flatten(1).to(dtype))
        self.patch = nn.Buffer(_compute_patch_weight(pad_weight(network.last.weight[0], width), config.scale).to(dtype))

    def forward(self, luma: Tensor, stem: Tensor, block_outputs: list[Tensor]) -> Tensor:
        lower = self.target.lower
        dtype = self.target.dtype
        features = torch.cat([x.to(dtype) for x in block_outputs], -1)
        images = features.flatten(0, 2).permute(0, 3, 1, 2)
        merged = self.aggregate(images).permute(0, 2, 3, 1).reshape(stem.shape)
        (patches,) = lower(upsample.pixel_patches, merged, stem.to(dtype), self.expand, self.patch)
        (upsampled,) = lower(upsample.overlap_add, patches, luma, scale=self.scale)
        return upsampled


class FusedLayer(nn.Module):
    """Computes a layer from its scan's inputs, and returns its tokens and the next layer's scan inputs."""

    def __init__(self, layer: Layer, width: int, target: Target) -> None:
        super().__init__()
        mixer = layer.mixer
        dtype = target.dtype
        self.target = target
        self.order = mixer.order
        self.states = mixer.states
        self.channels = len(layer.mixer_skip)
        inner = width * mixer.out_proj.in_features // self.channels
        hidden = layer_ops.MLP_RATIO * width

        def pack_linear(weight: Tensor, in_features: int, out_features: int) -> Tensor:
            return nn.Buffer(pad_weight(weight.T, in_features, out_features).to(dtype))

        def pack_norm_linear(
            norm: nn.LayerNorm, weight: Tensor, bias: Tensor | int, out_features: int
        ) -> tuple[Tensor, Tensor]:
            """Pack `weight` and `bias`, with the affine transform of `norm` folded in."""
            folded_bias = nn.Buffer(pad_weight(weight @ norm.bias + bias, out_features))
            return pack_linear(weight * norm.weight, width, out_features), folded_bias

        def pack_taps(convolution: nn.Conv2d, channels: int) -> Tensor:
            packed = pack_depthwise_taps(convolution)
            return nn.Buffer(pad_weight(packed, len(packed), channels).to(dtype))

        in_weight, gate_weight = mixer.in_proj.weight.chunk(2)
        self.in_weight, self.in_bias = pack_norm_linear(layer.mixer_norm, in_weight, bias=0, out_features=inner)
        self.in_taps = None if mixer.depthwise is None else pack_taps(mixer.depthwise, inner)
        proj_weight, scan_weights = pack_scan_operands(mixer, inner)
        self.proj_weight = nn.Buffer(proj_weight.to(dtype))
        self.scan_weights = nn.Buffer(scan_weights)

        self.gate_weight, self.gate_bias = pack_norm_linear(layer.mixer_norm, gate_weight, bias=0, out_features=inner)
        self.out_norm = nn.Buffer(pad_weight(torch.stack([mixer.out_norm.weight, mixer.out_norm.bias]), 2, inner))
        self.out_weight = pack_linear(mixer.out_proj.weight, in_features=inner, out_features=width)
        self.mixer_skip = nn.Buffer(pad_weight(layer.mixer_skip, width))

        expand = layer.mlp_expand
        self.expand_weight, self.expand_bias = pack_norm_linear(layer.mlp_norm, expand.weight, expand.bias, hidden)
        self.mlp_taps = pack_taps(layer.mlp_depthwise, hidden)
        self.contract_weight = pack_linear(layer.mlp_contract.weight, in_features=hidden, out_features=width)
        self.contract_bias = nn.Buffer(pad_weight(layer.mlp_contract.bias, width))
        self.mlp_skip = nn.Buffer(pad_weight(layer.mlp_skip, width))

    def forward(self, x: Tensor, scan_inputs: list[Tensor], next_layer: "FusedLayer | None") -> tuple[Tensor, ...]:
        target = self.target
        lower = target.lower
        x = x.to(target.dtype)
        scan_inputs = [tensor.to(target.dtype) for tensor in scan_inputs]
        if self.in_taps is None:
            z, proj = scan_inputs
        else:
            (unfiltered,) = scan_inputs
            z, proj = lower(layer_ops.conv_project, unfiltered, self.in_taps, self.proj_weight)
        chunk = scan.compute_chunk_length(tuple(z.shape), self.order, target.sm_count, target.for_cpu)
        y = scan.selective_scan(lower, z, proj, self.scan_weights, order=self.order, states=self.states, chunk=chunk)

        x, hidden = lower(
            layer_ops.gate_expand,
            y,
            x,
            self.gate_weight,
            self.gate_bias,
            self.out_norm,
            self.out_weight,
            self.mixer_skip,
            self.expand_weight,
            self.expand_bias,
            channels=self.channels,
        )
        head_weights = next_layer.get_head_weights(target.dtype) if next_layer else (None, None, None)
        return lower(
            layer_ops.contract_project,
            hidden,
            x,
            self.mlp_taps,
            self.contract_weight,
            self.contract_bias,
            self.mlp_skip,
            *head_weights,
            channels=self.channels,
        )

    def get_head_weights(self, dtype: torch.dtype) -> HeadWeights:
        return HeadWeights(
            in_weight=self.in_weight.to(dtype),
            in_bias=self.in_bias,
            proj_weight=self.proj_weight.to(dtype) if self.in_taps is None else None,
        )


def pack_scan_operands(mixer: Mixer, inner: int) -> tuple[Tensor, Tensor]:
    """Return the matrix that computes the scan's `proj`, and the scan's `weights`, padded to `inner` channels."""
    layout = ScanLayout(states=mixer.states, rank=mixer.rank)
    proj_weight = pad_weight(mixer.scan_proj.permute(2, 0, 1), inner, DIRECTIONS.value, layout.proj_columns)

    directions, channels = mixer.dt_bias.shape
    weights = mixer.dt_bias.new_zeros(directions, layout.weight_rows, inner)
    weights[:, layout.a_rows, :channels] = -mixer.log_rates.exp().reshape(directions, channels, -1).mT
    weights[:, layout.dt_weight_rows, :channels] = mixer.dt_weight.mT
    weights[:, layout.dt_bias_row, :channels] = mixer.dt_bias
    weights[:, layout.skip_row, :channels] = mixer.scan_skip.reshape(directions, channels)
    return proj_weight.flatten(1), weights


def _compute_patch_weight(last: Tensor, scale: int) -> Tensor:
    """Return the 3x3 kernel `last`, after the pixel shuffle, as a [(sub-pixel, channel), patch pixel] matrix."""
    patches = [
        F.pad(last.flip(1, 2), (column, scale - 1 - column, row, scale - 1 - row)).flatten(1)
        for row in range(scale)
        for column in range(scale)
    ]
    weight = torch.cat(patches)
    features, pixels = weight.shape
    return pad_weight(weight, features, round_up(pixels, MIN_MATMUL_SIZE))
