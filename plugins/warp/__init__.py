"""Ops that warp the four corner views to every view by a disparity map and blend them, with no stored sampling grid.

Both ops use the same kernel. See its docstring for the formula and shapes.
"""

import triton

from ..adapter.op import Launch, LaunchConfig, TensorSpec, declare
from . import kernels, reference
from .kernels import CORNERS

PIXELS_PER_PROGRAM = 256


@declare(kernels.warp_blend, reference.warp_blend)
def warp_blend(corners: TensorSpec, disparity: TensorSpec, logits: TensorSpec, *, views: int) -> Launch:
    """Warp `corners` by `disparity` with zero padding, and blend by `logits`. The outputs are (blend, warped)."""
    blend = _create_blend_spec(corners, views)
    warped = TensorSpec((*blend.shape, CORNERS.value), corners.dtype)
    return _configure_launch(blend, warped, disparity, BY_COVERAGE=False, OUTSIDE_WEIGHT=0.0)


@declare(kernels.warp_blend, reference.warp_blend_by_coverage)
def warp_blend_by_coverage(
    corners: TensorSpec, disparity: TensorSpec, logits: TensorSpec, *, views: int, outside_weight: float
) -> Launch:
    """Warp `corners` with border padding, and weight each sample by its in-bounds fraction. The output is (blend,).

    A sample that is fully out of bounds keeps `outside_weight`, so the weights never sum to zero.
    """
    return _configure_launch(
        _create_blend_spec(corners, views), None, disparity, BY_COVERAGE=True, OUTSIDE_WEIGHT=outside_weight
    )


def _create_blend_spec(corners: TensorSpec, views: int) -> TensorSpec:
    batch, _, _, channels, height, width = corners.shape
    return TensorSpec((batch, views, views, channels, height, width), corners.dtype)


def _configure_launch(
    blend: TensorSpec, warped: TensorSpec | None, disparity: TensorSpec, **constants: float
) -> Launch:
    batch, views, _, channels, height, width = blend.shape
    sizes = {"U": views, "C": channels, "H": height, "W": width, "MAPS": disparity.shape[1]}
    return Launch(
        outputs=(blend, warped),
        grid=(triton.cdiv(height * width, PIXELS_PER_PROGRAM), views * views, batch),
        constants={**sizes, **constants, "BLOCK": PIXELS_PER_PROGRAM},
        alternative_configs={"2 warps": LaunchConfig(warps=2), "8 warps": LaunchConfig(warps=8)},
    )
