"""LFAMF (Hua, Su and Yang, PLoS One 21(7), 2026) in plain PyTorch: the reference for every engine.

Features are [batch, channel, u, v, h, w], and `apply_along_axes` applies a 2-D layer along two of those axes.
Submodule and parameter names map to checkpoint keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runtime.geometry import Geometry

from ..network import Network, Shapes

GATE_CHANNELS = 4
OUTSIDE_WEIGHT = 1e-3  # of a chroma sample from outside the image; it matters only where all four are outside


@dataclass(frozen=True)
class Config:
    views: int = 7  # or 8
    width: int = 48  # of MFNet and GSPNet
    features: int = 64  # of AFNet
    sae_blocks: int = 4
    attention_blocks: int = 3
    disparity_width: int | None = None  # of GSPNet, where it differs from `width`


class Estimates(NamedTuple):
    """The output luma, and the intermediate results that the training losses use."""

    luma: Tensor
    learned: Tensor  # the paper's mf
    geometric: Tensor
    disparity: Tensor
    logits: Tensor


class LFAMF(Network):
    """Synthesizes A x A views from the four corners: luma [batch, 2, 2, H, W] and chroma [batch, 2, 2, 2, H, W]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.geometry = Geometry(views_in=2, views_out=config.views, scale=1)
        self.mfnet = MFNet(config)
        self.gspnet = GSPNet(config.disparity_width or config.width)
        self.afnet = AFNet(config)

    def get_graph_shapes(self, batch: int, height: int, width: int) -> tuple[Shapes, Shapes]:
        inputs, outputs = super().get_graph_shapes(batch, height, width)
        views = self.config.views
        outputs |= {"chroma_out": [batch, views, views, 2, height, width], "disparity": [batch, height, width]}
        return inputs | {"chroma": [batch, 2, 2, 2, height, width]}, outputs

    def forward(self, luma: Tensor, chroma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        estimates, views = self.compute_estimates(luma), self.config.views
        # Chroma is not in the paper. It uses luma's warp, with each corner weighted by its coverage of the sample.
        coverage = warp_corners(torch.ones_like(chroma[:, :, :, :1]), estimates.disparity, views, "zeros")
        weights = estimates.logits.softmax(1)[:, :, None, None, None] * (coverage + OUTSIDE_WEIGHT)
        chroma = (weights * warp_corners(chroma, estimates.disparity, views, "border")).sum(1) / weights.sum(1)
        return estimates.luma, chroma, estimates.disparity

    def compute_estimates(self, luma: Tensor) -> Estimates:
        learned = self.mfnet(luma)
        disparity, logits = self.gspnet(luma)
        geometric, warped = blend_warped_corners(luma, disparity, logits, self.config.views)
        return Estimates(self.fuse_views(geometric, warped, learned), learned, geometric, disparity, logits)

    def fuse_views(self, geometric: Tensor, warped: Tensor, learned: Tensor) -> Tensor:
        """Add AFNet's residuals to the `geometric` and `learned` views, and blend them with its per-pixel weights."""
        learned_residual, geometric_residual, *logits = self.afnet(torch.cat([warped, learned.unsqueeze(1)], 1))
        geometric_weight, learned_weight = torch.stack(logits).softmax(0)
        return geometric_weight * (geometric + geometric_residual) + learned_weight * (learned + learned_residual)


class MFNet(nn.Module):
    """Synthesizes the views without explicit geometry."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.views, width = config.views, config.width
        self.first = nn.Conv2d(1, width, 1, bias=False)
        self.unet = UNet(width, dimensions=3)
        self.unet_out = create_convolution(2 * width, 2 * width)
        self.blocks = nn.Sequential(*(SAEBlock(width) for _ in range(config.sae_blocks)))
        self.merge = create_convolution(3 * width, 2 * width)
        self.upsampler = TransposedUpsampler(width) if config.views == 7 else ShuffleUpsampler(width)
        self.last = nn.Conv2d(width, 1, 1, bias=False)

    def forward(self, luma: Tensor) -> Tensor:
        features = leaky_relu(apply_along_axes("hw", self.first, luma.unsqueeze(1)))
        unet_features = self.unet(features.flatten(2, 3)).unflatten(2, (2, 2))
        unet_features = apply_along_axes("hw", self.unet_out, torch.cat([unet_features, features], 1))
        merged = apply_along_axes("hw", self.merge, torch.cat([unet_features, self.blocks(features)], 1))
        bicubic = apply_along_axes("uv", partial(F.interpolate, size=self.views, mode="bicubic"), luma.unsqueeze(1))
        return (apply_along_axes("hw", self.last, self.upsampler(merged)) + bicubic).squeeze(1)


class SAEBlock(nn.Module):
    """Spatial then angular convolutions, in parallel with convolutions over both epipolar-plane images (EPIs)."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def create_sequence(*kernels: tuple[int, int]) -> nn.Sequential:
            layers = ((create_convolution(width, width, kernel), nn.LeakyReLU(0.1)) for kernel in kernels)
            return nn.Sequential(*(layer for pair in layers for layer in pair))

        self.spatial, self.angular = create_sequence((3, 3), (3, 3)), create_sequence((3, 3))
        self.epi_uh, self.epi_vw = create_sequence((3, 3), (1, 3)), create_sequence((3, 3), (1, 3))

    def forward(self, x: Tensor) -> Tensor:
        views = apply_along_axes("uv", self.angular, apply_along_axes("hw", self.spatial, x))
        return views + apply_along_axes("vw", self.epi_vw, apply_along_axes("uh", self.epi_uh, x))


class TransposedUpsampler(nn.Module):
    """Upsamples to 7x7 views, over (pixel, u, v). Pixels are flattened, so the kernel wraps from row to row."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv3d(2 * width, 2 * width, 3, padding=1)
        self.spread = nn.ConvTranspose3d(2 * width, width, 3, (1, 5, 5), 1, (0, 1, 1), bias=False)
        self.smooth = nn.Conv3d(width, width, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        grids = leaky_relu(self.smooth(leaky_relu(self.spread(leaky_relu(self.mix(x.flatten(4).movedim(4, 2)))))))
        return grids.movedim(2, 4).unflatten(4, x.shape[4:])


class ShuffleUpsampler(nn.Module):
    """Upsamples to 8x8 views, independently for each pixel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(2 * width, 2 * width, 2)
        self.spread = nn.Conv2d(2 * width, 64 * width, 1)
        self.smooth = create_convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        def upsample_grid(grid: Tensor) -> Tensor:
            return leaky_relu(self.smooth(F.pixel_shuffle(self.spread(leaky_relu(self.mix(grid))), 8)))

        return apply_along_axes("uv", upsample_grid, x)


class GSPNet(nn.Module):
    """Predicts the disparity, [batch, H, W], and a logit for each corner, [batch, 4, H, W]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = create_convolution(4, width)
        self.unet = UNet(width, dimensions=2)
        self.last = create_convolution(2 * width, 5)

    def forward(self, luma: Tensor) -> tuple[Tensor, Tensor]:
        features = leaky_relu(self.first(luma.flatten(1, 2)))
        maps = self.last(torch.cat([self.unet(features), features], 1))
        return maps[:, 0], maps[:, 1:]


class AFNet(nn.Module):
    """Predicts two residuals and two logits for every pixel of every view, [4, batch, u, v, h, w]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        features = config.features
        self.first = create_convolution(5, features)
        self.blocks = nn.Sequential(*(AttentionBlock(features) for _ in range(config.attention_blocks)))
        depths, strides = ((5, 3), (4, 3)) if config.views == 7 else ((4, 4), (4, 4))
        self.head_hidden = nn.Conv3d(features, features, (depths[0], 3, 3), (strides[0], 1, 1), (0, 1, 1))
        self.head_out = nn.Conv3d(features, config.views**2, (depths[1], 3, 3), (strides[1], 1, 1), (0, 1, 1))

    @property
    def attention_blocks(self) -> list["AttentionBlock"]:
        return [block for block in self.blocks if isinstance(block, AttentionBlock)]

    def forward(self, candidates: Tensor) -> Tensor:
        x = self.blocks(apply_along_axes("hw", self.first, candidates).relu())
        return self.head_out(self.head_hidden(x.flatten(2, 3)).relu()).movedim(2, 0).unflatten(2, x.shape[2:4])


class AttentionBlock(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.column_1, self.row_1 = (create_convolution(features, features, kernel) for kernel in ((3, 1), (1, 3)))
        self.column_2, self.row_2 = (create_convolution(features, features, kernel) for kernel in ((3, 1), (1, 3)))
        self.depthwise = nn.Conv2d(features, features, 3, padding=1, groups=features)
        self.channel_squeeze = nn.Conv2d(features, GATE_CHANNELS, 1, bias=False)
        self.channel_gate = nn.Conv2d(GATE_CHANNELS, features, 1, bias=False)
        self.spatial_squeeze = nn.Conv2d(features, GATE_CHANNELS, 1, bias=False)
        self.spatial_1 = nn.Conv2d(GATE_CHANNELS, GATE_CHANNELS, 3, padding=2, dilation=2)
        self.spatial_2 = nn.Conv2d(GATE_CHANNELS, GATE_CHANNELS, 3, padding=2, dilation=2)
        self.spatial_gate = nn.Conv2d(GATE_CHANNELS, 1, 1, bias=False)
        self.merge = nn.Conv2d(2 * features, features, 1, bias=False)
        self.angular_1 = nn.Conv2d(features, features, 3, padding=1, bias=False)
        self.angular_2 = nn.Conv2d(features, features, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + apply_along_axes("hw", self.apply_attention, x)
        return x + apply_along_axes("uv", lambda grid: self.angular_2(leaky_relu(self.angular_1(grid))), x)

    def apply_attention(self, views: Tensor) -> Tensor:
        t = leaky_relu(self.column_1(views) + self.row_1(views))
        t = self.column_2(t) + self.row_2(t)
        t = t + self.depthwise(t)
        channel = self.channel_gate(leaky_relu(self.channel_squeeze(t.mean((2, 3), keepdim=True)))).sigmoid()
        spatial = leaky_relu(self.spatial_2(leaky_relu(self.spatial_1(leaky_relu(self.spatial_squeeze(t))))))
        return self.merge(torch.cat([t * channel, t * self.spatial_gate(spatial).sigmoid()], 1))


class UNet(nn.Module):
    """A U-Net over (h, w), or over (corner, h, w). Only h and w are downsampled."""

    def __init__(self, width: int, dimensions: int) -> None:
        super().__init__()
        conv, transposed = (nn.Conv2d, nn.ConvTranspose2d) if dimensions == 2 else (nn.Conv3d, nn.ConvTranspose3d)
        downsample: dict[str, Any] = {"kernel_size": 3, "stride": (1, 2, 2)[-dimensions:], "padding": 1, "bias": False}
        upsample: dict[str, Any] = downsample | {"output_padding": (0, 1, 1)[-dimensions:]}
        self.down_1, self.down_2, self.bridge, self.up_1, self.up_2 = (
            Residual(*(conv(level * width, level * width, 3, padding=1, bias=False) for _ in range(2)))
            for level in (1, 2, 3, 2, 1)
        )
        self.pool_1, self.pool_2 = (conv(level * width, (level + 1) * width, **downsample) for level in (1, 2))
        self.unpool_1, self.unpool_2 = (transposed((level + 1) * width, level * width, **upsample) for level in (2, 1))

    def forward(self, x: Tensor) -> Tensor:
        full = self.down_1(x)
        half = self.down_2(leaky_relu(self.pool_1(full)))
        quarter = self.bridge(leaky_relu(self.pool_2(half)))
        return self.up_2(leaky_relu(self.unpool_2(self.up_1(leaky_relu(self.unpool_1(quarter)) + half))) + full)


class Residual(nn.Module):
    def __init__(self, inner: nn.Module, outer: nn.Module) -> None:
        super().__init__()
        self.inner, self.outer = inner, outer

    def forward(self, x: Tensor) -> Tensor:
        return x + self.outer(leaky_relu(self.inner(x)))


def blend_warped_corners(luma: Tensor, disparity: Tensor, logits: Tensor, views: int) -> tuple[Tensor, Tensor]:
    """Return the views blended by `logits`, and the warped corners of `luma`, [batch, corner, u, v, H, W]."""
    warped = warp_corners(luma.unsqueeze(3), disparity, views, "zeros").squeeze(4)
    return (warped * logits.softmax(1)[:, :, None, None]).sum(1), warped


def warp_corners(corners: Tensor, disparity: Tensor, views: int, padding: str) -> Tensor:
    """Warp `corners`, [batch, 2, 2, channel, H, W], by `disparity` to [batch, corner, u, v, channel, H, W]."""
    batch, _, _, channels, height, width = corners.shape
    view, corner = torch.arange(views, device=corners.device), torch.arange(4, device=corners.device)[:, None]
    shift = disparity.float()[:, None, None, None]
    offset_y = (view - corner // 2 * (views - 1))[:, :, None, None, None] * shift
    offset_x = (view - corner % 2 * (views - 1))[:, None, :, None, None] * shift
    y = (2 * (offset_y + torch.arange(height, device=corners.device)[:, None]) + 1) / height - 1
    x = (2 * (offset_x + torch.arange(width, device=corners.device)) + 1) / width - 1
    grid = torch.stack(torch.broadcast_tensors(x, y), -1).reshape(batch * 4, -1, width, 2)
    warped = F.grid_sample(corners.flatten(0, 2).float(), grid, padding_mode=padding, align_corners=False)
    return warped.reshape(batch, 4, channels, views, views, height, width).movedim(2, 4).to(corners.dtype)


def apply_along_axes(axes: str, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply the 2-D `layer` to `x` along `axes`, two letters of "uvhw". The other two join the batch axis."""
    layer_axes = (1, *(2 + "uvhw".index(axis) for axis in axes))
    x = x.movedim(layer_axes, (3, 4, 5))
    return layer(x.flatten(0, 2)).unflatten(0, x.shape[:3]).movedim((3, 4, 5), layer_axes)


def leaky_relu(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.1)


def create_convolution(in_channels: int, out_channels: int, kernel: tuple[int, int] = (3, 3)) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel, padding=(kernel[0] // 2, kernel[1] // 2))
