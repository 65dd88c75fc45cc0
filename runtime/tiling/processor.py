"""The interface for preprocessing and postprocessing, which the host and the GPU each implement."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..exposure import IntensityRange
from ..image import Array
from .plan import AxisTiling, Tiling


class Crop(NamedTuple):
    """One view of the result: the blended view to crop, the crop's origin, and the index in the result's grid."""

    row: int
    column: int
    top: int
    left: int
    output_row: int
    output_column: int


class Levels(NamedTuple):
    """The map from a frame's values to the network's: value / unit + offset."""

    luma_unit: float
    luma_offset: float
    chroma_unit: float
    chroma_offset: float


class TileProcessor(abc.ABC):
    """Splits one window of views, (U, V, H, W, C), into tiles, and blends the outputs into full-size FP32 planes."""

    def __init__(
        self,
        frame: Array,
        intensity_range: IntensityRange,
        tiling: Tiling,
        planes: Mapping[str, Array],
        ycbcr_levels: Levels | None = None,
    ) -> None:
        """Prepare to accumulate in `planes`, which has zeros of shape (..., H, W) for each requested output.

        With `ycbcr_levels`, the channels of `frame` are Y, or Y, Cb and Cr. Otherwise they are gray, or R, G and B.
        """
        self.frame, self.intensity_range, self.planes = frame, intensity_range, planes
        self.levels = ycbcr_levels or Levels(intensity_range.white_level, 0, intensity_range.white_level, 0)
        self.is_rgb = frame.shape[4] == 3 and not ycbcr_levels
        self.scale = tiling.scale
        self.rows, self.columns = tiling.compute_axes(frame.shape[2:4])

    @abc.abstractmethod
    def extract_tiles(self, tiles: range, inputs: Mapping[str, Array]) -> None:
        """Fill the first batch items of `inputs` with the luma of `tiles`, and their chroma if the network takes it."""

    @abc.abstractmethod
    def blend_tiles(self, tiles: range, outputs: Mapping[str, Array]) -> None:
        """Add the network's `outputs` for `tiles` to `planes`, multiplied by the blend weights."""

    @abc.abstractmethod
    def write_output(self, crops: Sequence[Crop], result: Array, overflow_flag: Array) -> None:
        """Convert `crops` to `result`, which is luma or RGB. Set `overflow_flag[0]` if any luma is not finite."""

    def get_bounding_box(self, tiles: range) -> tuple[slice, slice]:
        """Return the y and x slices of `planes` that contain `tiles`."""

        def get_bounds(axis: AxisTiling, indices: Sequence[int], length: int) -> slice:
            start = max(0, int(axis.starts[min(indices)]))
            stop = min(length, int(axis.starts[max(indices)]) + axis.source_indices.shape[1])
            return slice(start * self.scale, stop * self.scale)

        rows, columns = zip(*(divmod(tile, len(self.columns.starts)) for tile in tiles), strict=True)
        return get_bounds(self.rows, rows, self.frame.shape[2]), get_bounds(self.columns, columns, self.frame.shape[3])
