"""PyTorch references for the attention ops. See the kernels' docstrings for the operand shapes."""

from torch import Tensor
from torch.nn import functional as F

from ..depthwise import PADDING_ROW, PATCH_WIDTH, TAP_COUNT, apply_depthwise_reference
from ..device_math import LEAKY_SLOPE


def gate_inputs(t: Tensor, taps: Tensor, squeeze_weight: Tensor) -> tuple[Tensor, Tensor]:
    t = _apply_padded_depthwise(t, taps)
    square_size = PATCH_WIDTH.value
    sums = t.float()
    for axis in (2, 3):  # H, then W
        if pad_size := -sums.shape[axis] % square_size:
            trailing_axis_count = sums.ndim - 1 - axis
            sums = F.pad(sums, (0, 0) * trailing_axis_count + (0, pad_size))
        sums = sums.unflatten(axis, (-1, square_size)).sum(axis + 1)
    return F.leaky_relu(t @ squeeze_weight, LEAKY_SLOPE.value), sums.flatten(2, 3)


def gated_merge(
    t: Tensor,
    x: Tensor,
    taps: Tensor,
    channel_gate: Tensor,
    spatial: Tensor,
    spatial_weight: Tensor,
    merge_weight: Tensor,
) -> tuple[Tensor]:
    t = _apply_padded_depthwise(t, taps)
    channel_merge, spatial_merge = merge_weight.chunk(2)
    spatial_gate = (spatial.float() @ spatial_weight[:, None]).sigmoid().to(t.dtype)
    channel_gated = (t * channel_gate[:, :, None, None].to(t.dtype)) @ channel_merge
    spatially_gated = (t * spatial_gate) @ spatial_merge
    return (x + channel_gated + spatially_gated,)


def _apply_padded_depthwise(t: Tensor, taps: Tensor) -> Tensor:
    padding = taps[PADDING_ROW.value]
    return apply_depthwise_reference(t - padding, taps) + padding * taps[:TAP_COUNT].sum(0)
