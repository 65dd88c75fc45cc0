"""The layout of a frame's inference: spatial tiles, windows of views, and the disparity shift."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..geometry import Geometry
from ..image import Array
from ..manifest import Manifest

Progress = Callable[[range], Iterable[int]]
View = tuple[int, int]  # (row, column)


@dataclass(frozen=True, eq=False)
class AxisTiling:
    """The tiles along one axis of a frame."""

    starts: np.ndarray  # [tile], in input pixels; negative within the margin
    source_indices: np.ndarray  # [tile, input pixel]: the pixel's index in the frame, with symmetric padding
    blend_weights: np.ndarray  # [tile, output pixel]; they sum to 1 over the tiles that cover a pixel


@functools.lru_cache(64)
def compute_axis_tiling(length: int, tile: int, overlap: int, margin: int, scale: int) -> AxisTiling:
    """Cover `length` pixels and both margins with the fewest evenly spaced tiles that overlap by `overlap` or more."""
    padded_length = max(length + 2 * margin, tile)
    tile_count = max(1, math.ceil((padded_length - overlap) / (tile - overlap)))
    starts = np.linspace(0, padded_length - tile, tile_count).round().astype(np.int32)
    indices = np.pad(np.arange(length, dtype=np.int32), (margin, padded_length - length - margin), "symmetric")

    # The weight falls toward the tile's edge, where the network lacks context.
    position = (np.arange(tile * scale) + 0.5) / scale
    weights = np.minimum(position, tile - position) ** 2
    output_indices = starts[:, None] * scale + np.arange(tile * scale)
    weight_sums = np.bincount(output_indices.ravel(), np.tile(weights, tile_count))
    return AxisTiling(
        starts=starts - margin,
        source_indices=indices[starts[:, None] + np.arange(tile)],
        blend_weights=(weights / weight_sums[output_indices]).astype(np.float32),
    )


@dataclass(frozen=True)
class Tiling:
    """Sizes are in input pixels. `margin` is symmetric padding, so that a warp at the frame's edge samples no zeros."""

    tile: Sequence[int]
    scale: int
    overlap: int
    margin: int = 0

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "Tiling":
        return cls(manifest.recipe.tile, manifest.graph.geometry.scale, manifest.overlap, manifest.margin)

    def compute_axes(self, size: Sequence[int]) -> tuple[AxisTiling, AxisTiling]:
        """Return the tile rows and columns for views of `size`, (H, W). Tiles are numbered in row-major order."""
        rows, columns = (
            compute_axis_tiling(length, tile, self.overlap, self.margin, self.scale)
            for length, tile in zip(size, self.tile, strict=True)
        )
        return rows, columns

    def count_tiles(self, size: Sequence[int]) -> int:
        return math.prod(len(axis.starts) for axis in self.compute_axes(size))

    def iter_tiles(self, planes: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        """Yield each tile of `planes`, whose values have shape (..., H, W)."""
        rows, columns = self.compute_axes(planes["luma"].shape[-2:])
        for y, x in itertools.product(rows.source_indices, columns.source_indices):
            yield {name: plane[..., y[:, None], x] for name, plane in planes.items()}


class ViewMapping(NamedTuple):
    """A view of the network's output, and its index in the result's grid."""

    view: View
    output_index: View


@dataclass(frozen=True)
class ViewWindow:
    """A square of the frame's views that is one input of the network."""

    rows: slice
    columns: slice
    mappings: tuple[ViewMapping, ...]


def get_output_grid(geometry: Geometry, grid: Sequence[int], model_name: str, label: str = "the frame") -> View:
    size = geometry.views_in
    if min(grid) < size or (geometry.is_angular and max(grid) > size):
        raise InputError(
            f"{label} has {grid[0]}x{grid[1]} views, and {model_name} takes {size}x{size}"
            f"{'' if geometry.is_angular else ' or more'}; the axes are (view row, view column, height, width)"
        )
    return (geometry.views_out, geometry.views_out) if geometry.is_angular else (grid[0], grid[1])


def validate_views(views: Sequence[View], grid: Sequence[int]) -> list[View]:
    """Return `views` as pairs of integers, or raise unless there is at least one and all are within `grid`."""
    try:
        selected = [(int(row), int(column)) for row, column in views if row == int(row) and column == int(column)]
    except (TypeError, ValueError):
        selected = []
    if not selected or len(selected) != len(views) or not set(selected) <= set(np.ndindex(*grid)):
        last_view = grid[0] - 1, grid[1] - 1
        raise InputError(f"`views` must list (row, column) pairs from (0, 0) to {last_view}, got {views!r}")
    return selected


def plan_view_windows(geometry: Geometry, grid: Sequence[int], views: Sequence[View] | None) -> list[ViewWindow]:
    """Return the windows needed for the whole output `grid`, or for a result of one row with the selected `views`."""
    if views is None:
        outputs = [(view, view) for view in itertools.product(range(grid[0]), range(grid[1]))]
    else:
        outputs = [(view, (0, index)) for index, view in enumerate(validate_views(views, grid))]
    tops, lefts = (_compute_window_starts(view_count, geometry.views_out) for view_count in grid)
    mappings_by_origin = defaultdict(list)
    for (row, column), output_index in outputs:
        top, left = tops[row], lefts[column]
        mappings_by_origin[top, left].append(ViewMapping((row - top, column - left), output_index))
    return [
        ViewWindow(slice(top, top + geometry.views_in), slice(left, left + geometry.views_in), tuple(mappings))
        for (top, left), mappings in mappings_by_origin.items()
    ]


def _compute_window_starts(view_count: int, size: int) -> list[int]:
    """Cover an axis with the fewest windows of `size`. Return, for each view, the start of the best-centered one."""
    starts = np.linspace(0, view_count - size, math.ceil(view_count / size)).round().astype(int).tolist()
    return [min(starts, key=lambda start: abs(start + (size - 1) / 2 - view)) for view in range(view_count)]


@dataclass(frozen=True)
class DisparityShift:
    """A translation of each view within a padded image that maps `disparity` to 0, where networks are most accurate."""

    disparity: int  # pixels per view
    max_view_offset: int  # the difference in view index between two corners

    @property
    def padding(self) -> int:
        """The number of pixels that the shift adds to the height, and to the width."""
        return abs(self.disparity) * self.max_view_offset

    def get_offset(self, view_index: float) -> int:
        """Return the pixel of the padded image at which the views of row, or column, `view_index` start."""
        return round(self.disparity * view_index) - min(0, self.disparity * self.max_view_offset)

    def shift_corners(self, xp: ModuleType, corners: Array) -> Array:
        """Shift `corners`, (2, 2, H, W, C). Each corner's padding is filled from the other corners."""
        if not self.disparity:
            return corners
        height, width, channel_count = corners.shape[2:]
        padded = xp.empty((2, 2, height + self.padding, width + self.padding, channel_count), corners.dtype)
        regions = {}
        for row, column in itertools.product((0, 1), repeat=2):
            top, left = self.get_offset(row * self.max_view_offset), self.get_offset(column * self.max_view_offset)
            regions[row, column] = slice(top, top + height), slice(left, left + width)
        for corner, (y, x) in regions.items():
            padded[:, :, y, x] = corners[corner]
        for corner, region in regions.items():
            padded[corner + region] = corners[corner]
        return padded


NO_SHIFT = DisparityShift(0, 0)
