"""Rectification of a rig's raw views: each camera's warp and gain, evaluated only for the pixels that are requested."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..exposure import IntensityRange
from ..image import (
    RGB_TO_YCBCR,
    Array,
    ColorSpace,
    SubsampledChroma,
    get_full_scale,
    squeeze_gray_channel,
    validate_frame,
)
from ..rig import Rig
from .host import HostTileProcessor
from .plan import NO_SHIFT, DisparityShift, Tiling, ViewWindow
from .processor import Levels, TileProcessor

TAP_COUNT, PHASE_COUNT = 8, 1024  # of the Lanczos filter along each axis
CHUNK_PIXEL_COUNT = 2**13  # keeps the host's intermediate arrays in the CPU cache


@dataclass(frozen=True, eq=False)
class CameraTables:
    """What the host and the GPU need of each camera, indexed in row-major order."""

    coefficients: np.ndarray  # [camera, 23]: `Camera.coefficients`
    offsets: np.ndarray  # [camera, 2]: the (y, x) at which the disparity shift puts the view's origin
    gains: np.ndarray  # [camera, 3, 4]: the gain as an affine map of stored values
    neighbors: np.ndarray  # [camera, rank]: this camera, then any to borrow from, by their distance in the grid
    taps: np.ndarray  # `compute_lanczos_taps`


@dataclass(frozen=True)
class RectifiedViews:
    """The rectified views of the raw `pixels`, (U, V, H, W, C), in the same dtype. Indexing computes them.

    A pixel that a camera does not see comes from the nearest camera that does, or else from the camera's own edge.
    With `shift`, the views are shifted and padded, so that such a pixel is right for the scene's center disparity.
    """

    rig: Rig
    pixels: Array
    max_value: float
    chroma: SubsampledChroma | None = None  # with it, the views are computed as full-resolution Y, Cb and Cr
    shift: DisparityShift = NO_SHIFT
    borrow_pixels: bool = True  # False for the checks, since a border from another camera can hide a dead one

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape for indexing, which has the channels of `pixels`."""
        return (*self.rig.grid, *(length + self.shift.padding for length in self.rig.size), self.pixels.shape[4])

    @property
    def dtype(self) -> np.dtype:
        return self.pixels.dtype

    @property
    def channel_count(self) -> int:
        return 3 if self.chroma else self.pixels.shape[4]

    @functools.cached_property
    def tables(self) -> CameraTables:
        color_space = self.chroma.color_space if self.chroma else ColorSpace()
        return compute_camera_tables(self.rig, color_space, self.shift, self.channel_count == 1, self.borrow_pixels)

    def __getitem__(self, key: Any) -> Array:
        indices = (np.broadcast_to(index, self.shape)[key] for index in np.indices(self.shape, np.int32, sparse=True))
        # Undo the broadcasting, so that slices never expand into a coordinate for each value.
        return self.gather_values(*(x[tuple(slice(None if stride else 1) for stride in x.strides)] for x in indices))

    def gather_values(self, u: Array, v: Array, y: Array, x: Array, channel: Array) -> Array:
        """Return the values at these indices, which are host arrays that broadcast against each other."""
        cameras = u * self.rig.grid[1] + v
        all_cameras, y, x = np.broadcast_arrays(cameras, y.astype(np.float32), x.astype(np.float32))
        pixels = np.empty((*y.shape, self.channel_count), self.dtype)
        for camera in np.unique(cameras).tolist():
            is_selected = all_cameras == camera
            pixels[is_selected] = self._sample_camera(camera, y[is_selected], x[is_selected])
        return np.take_along_axis(pixels, channel[..., None], -1)[..., 0]

    def create_processor(
        self,
        window: ViewWindow,
        intensity_range: IntensityRange,
        tiling: Tiling,
        planes: Mapping[str, Array],
        ycbcr_levels: Levels | None,
    ) -> TileProcessor:
        """Return a processor whose `frame` has the rectified views of `window`, once all tiles are extracted."""
        views = self.compute_views(window.rows, window.columns)
        return HostTileProcessor(views, intensity_range, tiling, planes, ycbcr_levels)

    def compute_views(self, rows: slice = slice(None), columns: slice = slice(None)) -> np.ndarray:
        """Return the views in `rows` and `columns` of the grid."""
        cameras = np.arange(len(self.tables.gains)).reshape(self.rig.grid)[rows, columns]
        views = np.empty((*cameras.shape, *self.shape[2:4], self.channel_count), self.dtype)
        y, x = np.indices(self.shape[2:4], np.float32).reshape(2, -1)
        for index, camera in np.ndenumerate(cameras):
            views[index] = self._sample_camera(int(camera), y, x).reshape(views.shape[2:])
        return views

    def _sample_camera(self, camera: int, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return [point, channel] at the coordinates `y` and `x` of the view with the row-major index `camera`."""
        tables, values = self.tables, np.empty((len(y), self.channel_count), np.float32)
        remaining = np.arange(len(y))
        for attempt, source in enumerate([*tables.neighbors[camera], camera]):
            row, column = divmod(source, self.rig.grid[1])
            top, left = tables.offsets[source]
            raw_x, raw_y = self.rig.cameras[row][column].project(x[remaining] - left, y[remaining] - top)
            is_seen = self.rig.contains_points(raw_x, raw_y) | (attempt == tables.neighbors.shape[1])
            if is_seen.any():
                raw = self._interpolate_raw_view(row, column, raw_y[is_seen], raw_x[is_seen])
                gain = tables.gains[source, : raw.shape[1]]
                values[remaining[is_seen]] = raw @ gain[:, : raw.shape[1]].T + gain[:, 3]
            if not len(remaining := remaining[~is_seen]):
                break
        np.clip(values, 0, self.max_value, values)
        return (values if self.dtype.kind == "f" else np.rint(values)).astype(self.dtype)

    def _interpolate_raw_view(self, row: int, column: int, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        values = _interpolate_lanczos(self.pixels[row, column], y, x)
        if not self.chroma:
            return values
        top, left = self.chroma.origin
        chroma = _interpolate_lanczos(self.chroma.planes[row, column], (y - top) / 2, (x - left) / 2)
        return np.concatenate([values, chroma], 1)


def rectify_views(frame: np.ndarray, rig: Rig, borrow_pixels: bool = True) -> np.ndarray:
    """Return the rectified views of `frame`, a host array of (U, V, H, W) luma or (U, V, H, W, 3) RGB."""
    pixels = validate_frame(frame, "rgb")
    rig.check_frame_shape(pixels.shape)
    views = RectifiedViews(rig, pixels, get_full_scale(frame.dtype), borrow_pixels=borrow_pixels).compute_views()
    return squeeze_gray_channel(views) if frame.ndim == 4 else views


@functools.lru_cache(16)
def compute_camera_tables(
    rig: Rig, color_space: ColorSpace, shift: DisparityShift, is_gray: bool, borrow_pixels: bool
) -> CameraTables:
    cameras = list(itertools.chain(*rig.cameras))
    gains = np.array([camera.gain for camera in cameras])
    if is_gray:
        gains[:] = np.average(gains, 1, RGB_TO_YCBCR[0])[:, None]
    matrices = color_space.matrix @ (gains[:, :, None] * np.linalg.inv(color_space.matrix))
    biases = color_space.black - matrices @ color_space.black
    positions = np.array(list(np.ndindex(rig.grid)))
    neighbors = np.square(positions[:, None] - positions).sum(2).argsort(1, kind="stable")
    return CameraTables(
        coefficients=np.array([camera.coefficients for camera in cameras], np.float32),
        offsets=np.vectorize(shift.get_offset)(positions * shift.max_view_offset).astype(np.float32),
        gains=np.concatenate([matrices, biases[..., None]], 2).astype(np.float32),
        neighbors=neighbors[:, : None if borrow_pixels else 1].astype(np.int32),
        taps=compute_lanczos_taps(),
    )


@functools.cache
def compute_lanczos_taps() -> np.ndarray:
    """Return [phase, tap]: the weights of the pixels around a position whose fraction is phase / `PHASE_COUNT`."""
    radius = TAP_COUNT // 2
    distances = np.arange(PHASE_COUNT + 1)[:, None] / PHASE_COUNT - np.arange(1 - radius, radius + 1)
    weights = np.sinc(distances) * np.sinc(distances / radius)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _interpolate_lanczos(image: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return [point, channel] of `image`, (H, W, C), at `y` and `x`. The image's edges are replicated."""
    radius = TAP_COUNT // 2
    padded = np.pad(image, [(radius - 1, radius)] * 2 + [(0, 0)], "edge")
    # Each window is [row, column and channel], so that the gather copies runs of adjacent values.
    rows = padded.reshape(len(padded), -1)
    channel_count = image.shape[2]
    windows = np.lib.stride_tricks.sliding_window_view(rows, (TAP_COUNT, TAP_COUNT * channel_count))[:, ::channel_count]
    values = np.empty((len(y), channel_count), np.float32)
    for start in range(0, len(y), CHUNK_PIXEL_COUNT):
        chunk = slice(start, start + CHUNK_PIXEL_COUNT)
        (top, y_weights), (left, x_weights) = map(_split_coordinates, (y[chunk], x[chunk]), image.shape)
        row = y_weights[:, None] @ windows[top, left].astype(np.float32)
        values[chunk] = (x_weights[:, None] @ row.reshape(-1, TAP_COUNT, channel_count))[:, 0]
    return values


def _split_coordinates(coordinates: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel at or before each of `coordinates`, and the weights [point, tap] for its fraction."""
    clamped = np.fmin(np.fmax(coordinates, 0), length - 1)
    indices = clamped.astype(np.intp)
    return indices, compute_lanczos_taps().take(np.rint((clamped - indices) * PHASE_COUNT).astype(np.intp), 0)
