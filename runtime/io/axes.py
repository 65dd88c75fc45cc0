"""Converts an array with named axes to a light field.

U and V are the view's row and column, N is a row-major view index, H and W are the pixels, and C is the color channel.
"""

import math
from pathlib import Path

import numpy as np

from ..errors import InputError
from .common import Grid, LayoutHints, ReadResult, drop_alpha, format_shape
from .mosaic import unpack_mosaic

STANDARD_AXES = "UVHWC"
# Recognized without --axes. Exactly one must match the shape, unless STANDARD_AXES does.
RECOGNIZED_AXES = ("UVHW", "UVCHW", "CUVHW", "CWHVU", "NHW", "NHWC", "NCHW", "HW", "HWC")
SMALL_GRID_SIZE = 9  # a larger grid matches only if max(U, V) <= min(H, W)
MAX_CHANNELS = 4


def convert_array(array: np.ndarray, source: Path, hints: LayoutHints, variable: str = "") -> ReadResult:
    """Transpose `array` to (U, V, H, W[, 3]), inferring its axes unless `hints` names them."""
    while array.ndim > len(hints.axis_names or STANDARD_AXES) and len(array) == 1:
        array = array[0]  # a batch axis of size 1
    axes = hints.axis_names or _infer_axes(array.shape, source, hints)
    _check_axes(axes, array.shape, source)
    array = array.transpose([axes.index(name) for name in "N" + STANDARD_AXES if name in axes])
    if "C" in axes:
        array = drop_alpha(array)

    description = f"from the array {variable}".strip() + f" with axes {axes}"
    if "N" in axes:
        grid = infer_grid(len(array), source, hints)
        return ReadResult(array.reshape(*grid, *array.shape[1:]), f"{description}, row by row", is_grid_inferred=True)
    if "U" in axes:
        check_grid(array.shape[:2], source, hints)
        return ReadResult(array, description)
    return unpack_mosaic(array, source, hints)


def infer_grid(view_count: int, source: object, hints: LayoutHints) -> Grid:
    """Return the grid of a flat list of `view_count` views: `hints.views`, or else a square."""
    size = math.isqrt(view_count)
    if hints.views and math.prod(hints.views) != view_count:
        raise InputError(f"{source} has {view_count} views, but --views says {format_shape(hints.views)}; correct it")
    if not hints.views and size * size != view_count:
        raise InputError(
            f"{source} has {view_count} views, not a square number; add the missing views, or pass --views UxV"
        )
    return hints.views or (size, size)


def check_grid(grid: tuple[int, ...], source: object, hints: LayoutHints) -> None:
    """Raise if `hints.views` contradicts the `grid` that `source` specifies."""
    if hints.views not in (None, grid):
        raise InputError(
            f"{source} has {format_shape(grid)} views, but --views says {format_shape(hints.views)}; omit --views"
        )


def _infer_axes(shape: tuple[int, ...], source: Path, hints: LayoutHints) -> str:
    if _matches_shape(STANDARD_AXES, shape, hints):
        return STANDARD_AXES
    candidates = [axes for axes in RECOGNIZED_AXES if _matches_shape(axes, shape, hints)]
    if hints.views and hints.views == shape[:2] and "UVHW" in candidates:
        return "UVHW"
    if len(candidates) == 1:
        return candidates[0]
    reason = f"could be {' or '.join(candidates)}" if candidates else "is not (U, V, H, W) or (U, V, H, W, 3)"
    example = "HWUVC"[: len(shape)] if not candidates and len(shape) in (4, 5) else next(iter(candidates), "NHW")
    raise InputError(
        f"{source} has shape {shape}, which {reason}; name its axes, as in --axes {example} (in Python, axes=), where "
        "U and V are the view's row and column, N is a row-major view index, H and W are the pixels and C is the color"
    )


def _matches_shape(axes: str, shape: tuple[int, ...], hints: LayoutHints) -> bool:
    if len(axes) != len(shape):
        return False
    size = dict(zip(axes, shape, strict=True))
    view_size = min(size["H"], size["W"])
    if size.get("C", 1) not in ((1, 3, 4) if axes.endswith("C") else (1, 3)):
        return False
    if "U" in axes:
        grid = size["U"], size["V"]
        return grid == hints.views or max(grid) <= max(SMALL_GRID_SIZE, view_size)
    if "N" in axes and size["N"] != math.prod(hints.views or [max(2, math.isqrt(size["N"]))] * 2):
        return False
    return view_size > MAX_CHANNELS


def _check_axes(axes: str, shape: tuple[int, ...], source: Path) -> None:
    if sorted(axes.replace("C", "", 1)) not in map(sorted, ("UVHW", "NHW", "HW")):
        raise InputError(f"--axes of an array must have H, W, either U and V or N, and optionally C; got {axes}")
    if len(axes) != len(shape) or ("C" in axes and not 0 < shape[axes.index("C")] <= MAX_CHANNELS):
        raise InputError(f"{source} has shape {shape}, which does not match the axes {axes}; check --axes")
