"""An exact rewrite of LFAMF with the custom ops.

Features are [batch, channel, view, h, w] throughout. Every convolution, over any axes, is a 3-D convolution on a
reshape of that, so channels-last data is never transposed between them. Submodule and buffer names are stored in
calibration.json and name the ONNX nodes.
"""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plugins import attention, narrow_conv, warp
from plugins.depthwise import BIAS_ROW, CENTER_ROW, TAP_COUNT
from plugins.device_math import LEAKY_SLOPE
from runtime.errors import InputError

from ...target import Target
from ..fusing import Convolution, pack_depthwise_taps, pad_weight, round_up
from .cpu_convolutions import CrossConvolution, GridConvolution
from .reference import (
    LFAMF,
    OUTSIDE_WEIGHT,
    AttentionBlock,
    GSPNet,
    MFNet,
    Residual,
    SAEBlock,
    ShuffleUpsampler,
    TransposedUpsampler,
    UNet,
    leaky_relu,
)

SUPPORTED_FEATURE_COUNTS = (16, 32, 64, 128)
CHANNEL_MULTIPLE = 8  # required by tensor cores


class FusedLFAMF(nn.Module):
    def __init__(self, network: LFAMF, target: Target) -> None:
        super().__init__()
        self.views = network.config.views
        self.target = target
        afnet = network.afnet
        dtype = target.dtype
        if network.config.features not in SUPPORTED_FEATURE_COUNTS:
            raise InputError(
                f"the AFNet channel count must be one of {SUPPORTED_FEATURE_COUNTS}, got {network.config.features}"
            )
        self.mfnet = FusedMFNet(network.mfnet, target)
        self.gspnet = FusedGSPNet(network.gspnet, dtype)
        self.first = NarrowConvolution(afnet.first, target, slope=0)
        self.blocks = nn.ModuleList(FusedAttention(block, target) for block in afnet.blocks)  # type: ignore[arg-type]
        self.head_hidden = _convert_convolution(afnet.head_hidden, dtype)
        head = afnet.head_out
        assert head.bias is not None
        out_channels = round_up(self.views**2, CHANNEL_MULTIPLE)
        weight, bias = pad_weight(head.weight, out_channels), pad_weight(head.bias, out_channels)
        self.head_out = Convolution(weight, dtype, bias, stride=head.stride, padding=(0, 1, 1))
        blocks = [f"blocks.{index}" for index in range(len(self.blocks))]
        self.parts = ["mfnet", "gspnet", "first", *blocks, "head_hidden", "head_out"]

    def forward(self, luma: Tensor, chroma: Tensor) -> tuple[Tensor, ...]:
        lower = self.target.lower
        views = self.views
        learned = self.mfnet(luma)
        maps = self.gspnet(luma)
        disparity = maps[:, :1]
        logits = maps[:, None, 1:]
        geometric, warped = lower(warp.warp_blend, luma.unsqueeze(3), disparity, logits, views=views)
        (chroma,) = lower(
            warp.warp_blend_by_coverage, chroma, disparity, logits, views=views, outside_weight=OUTSIDE_WEIGHT
        )

        candidates = torch.cat([warped.flatten(1, 3), learned.unsqueeze(-1)], -1)
        candidates = F.pad(candidates, (0, CHANNEL_MULTIPLE - candidates.shape[-1]))
        x = self.first(candidates).movedim(-1, 1)
        for block in self.blocks:
            x = block(x)
        head = self.head_out(self.head_hidden(x).relu())[:, : views**2].float()
        learned_residual, geometric_residual, geometric_logit, learned_logit = head.unbind(2)

        learned = learned + learned_residual
        geometric = geometric.flatten(1, 3) + geometric_residual
        geometric_weight = (geometric_logit - learned_logit).sigmoid()
        luma = learned + geometric_weight * (geometric - learned)
        return luma.unflatten(1, (views, views)), chroma, disparity.squeeze(1)


class FusedGSPNet(nn.Module):
    """Returns the disparity and four logits as channels. The head is FP32: view offsets scale its error by up to 7."""

    def __init__(self, gspnet: GSPNet, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.unet = _convert_unet(gspnet.unet, dtype)
        self.first = _convert_convolution(gspnet.first, torch.float32)
        self.last = _convert_convolution(gspnet.last, torch.float32)

    def forward(self, luma: Tensor) -> Tensor:
        features = leaky_relu(self.first(luma.flatten(1, 2)))
        return self.last(torch.cat([self.unet(features.to(self.dtype)).float(), features], 1))


class FusedMFNet(nn.Module):
    """Maps [batch, 2, 2, H, W] to [batch, view, H, W], both FP32."""

    def __init__(self, mfnet: MFNet, target: Target) -> None:
        super().__init__()
        self.dtype = dtype = target.dtype
        self.first = nn.Buffer(mfnet.first.weight.flatten().clone())
        self.unet = _convert_unet(mfnet.unet, dtype)
        self.unet_out = _convert_to_3d("hw", mfnet.unet_out, target)
        self.merge = _convert_to_3d("hw", mfnet.merge, target)
        self.blocks = nn.Sequential(*(FusedSAEBlock(block, target) for block in mfnet.blocks))  # type: ignore[arg-type]
        upsampler = mfnet.upsampler
        self.upsampler = (
            SparseUpsampler(upsampler, target)
            if isinstance(upsampler, TransposedUpsampler)
            else ComposedUpsampler(upsampler, dtype)
        )
        self.last = nn.Buffer(mfnet.last.weight.flatten().to(dtype)[:, None].clone())
        # Bicubic upsampling of the 2x2 grid of views is linear, so it is a [view, corner] matrix.
        corners = torch.eye(4).reshape(4, 1, 2, 2)
        self.enlarge = nn.Buffer(F.interpolate(corners, mfnet.views, mode="bicubic").flatten(1).T.contiguous())

    def forward(self, luma: Tensor) -> Tensor:
        features = leaky_relu(luma.flatten(1, 2).unsqueeze(-1) * self.first).to(self.dtype).movedim(-1, 1)
        unet_features = self.unet_out(torch.cat([self.unet(features), features], 1))
        merged = self.merge(torch.cat([unet_features, self.blocks(features)], 1))
        residual = (self.upsampler(merged) @ self.last).squeeze(-1).float()
        bicubic = self.enlarge @ luma.flatten(1, 2).flatten(2)
        return (residual + bicubic).unflatten(2, luma.shape[-2:])


class FusedSAEBlock(nn.Module):
    def __init__(self, block: SAEBlock, target: Target) -> None:
        super().__init__()
        self.views = nn.Sequential(ConvSequence("hw", block.spatial, target), ConvSequence("uv", block.angular, target))
        self.epis = nn.Sequential(ConvSequence("uh", block.epi_uh, target), ConvSequence("vw", block.epi_vw, target))

    def forward(self, x: Tensor) -> Tensor:
        return self.views(x) + self.epis(x)


class SparseUpsampler(nn.Module):
    """Returns [batch, view, pixel, channel]. At stride 5 no taps overlap, so each is a convolution's output channel."""

    def __init__(self, upsampler: TransposedUpsampler, target: Target) -> None:
        super().__init__()
        dtype = target.dtype
        grid_class = _select_convolution_class(GridConvolution, target)
        self.mix = grid_class(upsampler.mix.weight.movedim(2, 4), dtype, upsampler.mix.bias)
        taps = upsampler.spread.weight.flip(2).permute(3, 4, 1, 0, 2).flatten(0, 2)
        self.spread = Convolution(taps[:, :, None, None], dtype)
        self.smooth = grid_class(upsampler.smooth.weight.movedim(2, 4), dtype)
        # Along each axis, the first corner's three taps write views -1 to 1, and the second's views 4 to 6.
        tap_indices = torch.tensor([1, 2, 0, 0, 3, 4, 5])
        mask = torch.tensor([1, 1, 0, 0, 1, 1, 1])
        self.source = nn.Buffer((6 * tap_indices[:, None] + tap_indices).flatten())
        self.reached = nn.Buffer(mask.outer(mask).reshape(49, 1, 1).to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        corners = x.flatten(3).unflatten(2, (2, 2))  # [batch, channel, u, v, pixel]
        taps = leaky_relu(self.spread(leaky_relu(self.mix(corners))))
        # To [batch, (u, tap along u, v, tap along v), pixel, channel].
        taps = taps.unflatten(1, (3, 3, -1)).permute(0, 4, 1, 5, 2, 6, 3).flatten(1, 4)
        views = (taps.index_select(1, self.source) * self.reached).unflatten(1, (7, 7))
        return leaky_relu(self.smooth(views.movedim(-1, 1))).movedim(1, -1).flatten(1, 2)


class ComposedUpsampler(nn.Module):
    """Returns [batch, view, pixel, channel]. Only a pixel shuffle separates the last two layers, so they are merged."""

    def __init__(self, upsampler: ShuffleUpsampler, dtype: torch.dtype) -> None:
        super().__init__()
        spread = upsampler.spread
        smooth = upsampler.smooth
        self.mix = Convolution(
            upsampler.mix.weight.flatten(2)[..., None, None], dtype, upsampler.mix.bias, padding=(0, 0, 0)
        )
        assert spread.bias is not None
        weight = F.conv2d(F.pixel_shuffle(spread.weight.transpose(0, 1), 8), smooth.weight, padding=1)
        bias = smooth(F.pixel_shuffle(spread.bias[:, None, None], 8)).movedim(0, -1).flatten()
        self.spread = Convolution(weight.movedim(1, -1).flatten(1).T[..., None, None, None], dtype, bias)

    def forward(self, x: Tensor) -> Tensor:
        views = leaky_relu(self.spread(leaky_relu(self.mix(x)))).flatten(2).mT.unflatten(2, (64, -1))
        return views.transpose(1, 2)


class FusedAttention(nn.Module):
    def __init__(self, block: AttentionBlock, target: Target) -> None:
        super().__init__()
        self.target = target
        dtype = target.dtype
        cross_class = _select_convolution_class(CrossConvolution, target)
        weight, bias = _merge_cross(block.column_1, block.row_1)
        self.cross_1 = cross_class(weight, dtype, bias)
        weight, bias = _merge_cross(block.column_2, block.row_2)
        self.cross_2 = cross_class(weight, dtype)
        taps = pack_depthwise_taps(block.depthwise)
        taps[CENTER_ROW] += 1  # folds in the skip connection
        # Adding cross_2's bias would take a separate pass. The depthwise layer absorbs it, by padding with -bias.
        taps[BIAS_ROW.value] += bias * taps[:TAP_COUNT].sum(0)
        self.taps = nn.Buffer(torch.cat([taps, -bias[None]]).to(dtype))
        self.channel_squeeze = nn.Buffer(_get_weight_matrix(block.channel_squeeze))
        self.channel_gate = nn.Buffer(_get_weight_matrix(block.channel_gate))
        self.spatial_squeeze = nn.Buffer(_get_weight_matrix(block.spatial_squeeze).to(dtype))
        self.spatial = nn.Sequential(
            NarrowConvolution(block.spatial_1, target, slope=LEAKY_SLOPE.value),
            NarrowConvolution(block.spatial_2, target, slope=LEAKY_SLOPE.value),
        )
        self.spatial_gate = nn.Buffer(_get_weight_matrix(block.spatial_gate).flatten())
        self.merge = nn.Buffer(_get_weight_matrix(block.merge).to(dtype))
        self.angular = ConvSequence("uv", (block.angular_1, block.angular_2), target, residual=True)

    def forward(self, x: Tensor) -> Tensor:
        lower = self.target.lower
        x = x.to(self.target.dtype)
        t = self.cross_2(leaky_relu(self.cross_1(x))).movedim(1, -1)
        squeezed, sums = lower(attention.gate_inputs, t, self.taps, self.spatial_squeeze)
        means = sums.sum(2) / (x.shape[-2] * x.shape[-1])
        channel_gate = (leaky_relu(means @ self.channel_squeeze) @ self.channel_gate).sigmoid()
        spatial = self.spatial(squeezed)
        skip = self.cross_1.shared_input(x).movedim(1, -1)
        (x,) = lower(attention.gated_merge, t, skip, self.taps, channel_gate, spatial, self.spatial_gate, self.merge)
        return self.angular(x.movedim(-1, 1))


class NarrowConvolution(nn.Module):
    """A per-view 3x3 convolution with few input channels, and its activation, on [batch, view, h, w, channel]."""

    def __init__(self, convolution: nn.Conv2d, target: Target, slope: float) -> None:
        super().__init__()
        self.target = target
        self.dilation = convolution.dilation[0]
        self.slope = float(slope)
        assert convolution.bias is not None
        in_channels = 4 if convolution.in_channels <= 4 else 8
        self.weight = nn.Buffer(pad_weight(convolution.weight.permute(2, 3, 1, 0), 3, 3, in_channels).to(target.dtype))
        self.bias = nn.Buffer(convolution.bias.clone())

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.target.dtype)
        (x,) = self.target.lower(
            narrow_conv.narrow_conv, x, self.weight, self.bias, dilation=self.dilation, slope=self.slope
        )
        return x


class ConvSequence(nn.Module):
    """2-D convolutions over two of (u, v, h, w), each followed by a leaky ReLU.

    With `residual`, a skip connection replaces the last activation.
    """

    def __init__(self, axes: str, layers: Iterable[nn.Module], target: Target, residual: bool = False) -> None:
        super().__init__()
        self.axes = axes
        self.residual = residual
        self.convolutions = nn.ModuleList(
            _convert_to_3d(axes, layer, target) for layer in layers if isinstance(layer, nn.Conv2d)
        )

    def forward(self, x: Tensor) -> Tensor:
        views = math.isqrt(x.shape[2])
        height, width = x.shape[3:]
        # If an axis is the outer one of two flattened axes, a dilation steps along it.
        shape, dilation = {
            "hw": ((-1, height, width), (1, 1, 1)),
            "uv": ((views, views, -1), (1, 1, 1)),
            "uh": ((views, views, -1), (1, 1, width)),
            "vw": ((views, -1, width), (1, height, 1)),
        }[self.axes]
        reshaped = x.reshape(*x.shape[:2], *shape)
        convolutions: list[Convolution] = list(self.convolutions)  # type: ignore[arg-type]
        *inner, last = convolutions
        y = reshaped
        for convolution in inner:
            y = leaky_relu(convolution(y, dilation))
        y = last(y, dilation)
        y = y + convolutions[0].shared_input(reshaped) if self.residual else leaky_relu(y)
        return y.reshape(x.shape)


class FusedResidual(nn.Module):
    def __init__(self, inner: Convolution, outer: Convolution) -> None:
        super().__init__()
        self.inner = inner
        self.outer = outer

    def forward(self, x: Tensor) -> Tensor:
        return self.outer(leaky_relu(self.inner(x))) + self.inner.shared_input(x)


def _convert_to_3d(axes: str, layer: nn.Conv2d, target: Target) -> Convolution:
    unused_axis = {"hw": 2, "uv": 4, "uh": 3, "vw": 2}[axes]
    convolution_class = _select_convolution_class(GridConvolution, target) if axes == "uv" else Convolution
    return convolution_class(layer.weight.unsqueeze(unused_axis), target.dtype, layer.bias)


def _select_convolution_class(cpu_class: type[Convolution], target: Target) -> type[Convolution]:
    """Return `cpu_class` for an FP32 CPU `target`, or else Convolution. In FP16, its rounding error is too large."""
    return cpu_class if target.for_cpu and target.dtype == torch.float32 else Convolution


def _convert_convolution(layer: nn.modules.conv._ConvNd, dtype: torch.dtype) -> Convolution:
    assert not isinstance(layer.padding, str)
    return Convolution(
        layer.weight, dtype, bias=layer.bias, stride=layer.stride, padding=layer.padding, transposed=layer.transposed
    )


def _convert_unet(unet: UNet, dtype: torch.dtype) -> UNet:
    unet = copy.deepcopy(unet)
    for name, layer in list(unet.named_modules()):
        if isinstance(layer, nn.modules.conv._ConvNd):
            unet.set_submodule(name, _convert_convolution(layer, dtype))
    for name, block in list(unet.named_children()):
        if isinstance(block, Residual):
            unet.set_submodule(name, FusedResidual(block.inner, block.outer))  # type: ignore[arg-type]
    return unet


def _merge_cross(column: nn.Conv2d, row: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """Merge a 3x1 `column` and a 1x3 `row` into one 3x3: 50% more multiplications, but a third less memory traffic."""
    assert column.bias is not None and row.bias is not None
    weight = F.pad(column.weight, (1, 1)) + F.pad(row.weight, (0, 0, 1, 1))
    return weight.unsqueeze(2), column.bias + row.bias


def _get_weight_matrix(layer: nn.Conv2d) -> Tensor:
    return layer.weight.flatten(1).T.contiguous()
