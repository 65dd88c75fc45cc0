"""Inference from NV12 to NV12, without RGB. The luma plane goes to the network, and chroma is only resampled."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.base import Runner
from ..image import NEUTRAL_CHROMA, Array, evaluate_cubic_kernel
from ..nv12 import COLOR_RANGES, NEUTRAL_VALUE, Nv12Format
from .inference import ChromaAdapter, TiledInference
from .plan import ViewWindow
from .processor import Crop, Levels, TileProcessor

MAX_GAIN = 16  # a limited-range frame can be darker than black


@dataclass(frozen=True, eq=False)
class ChromaTaps:
    """A separable filter. Each array is [target sample, 4 taps]."""

    rows: np.ndarray
    row_weights: np.ndarray
    columns: np.ndarray
    column_weights: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Nv12Inference(TiledInference):
    nv12: Nv12Format

    @property
    def _has_color(self) -> bool:
        return True

    @property
    def _ycbcr_levels(self) -> Levels:
        """Map the frame's range to the limited range of the networks, with the exposure gain applied about black."""
        black, luma_span, chroma_span = self.nv12.levels
        network_black, network_luma_span, network_chroma_span = (level / 255 for level in COLOR_RANGES["limited"])
        exposure = min(max((self.intensity_range.white_level - black) / luma_span, 1 / MAX_GAIN), 1)
        luma_unit, chroma_unit = exposure * luma_span / network_luma_span, exposure * chroma_span / network_chroma_span
        return Levels(
            luma_unit, network_black - black / luma_unit, chroma_unit, NEUTRAL_CHROMA - NEUTRAL_VALUE / chroma_unit
        )

    def _get_pixels(self, network: Runner | ChromaAdapter) -> Array:
        luma, chroma = self.nv12.split_planes(self.frame)
        if "chroma" not in network.inputs:
            return luma
        pixels = network.device.xp.empty((*luma.shape[:4], 3), np.uint8)
        pixels[..., :1] = luma
        crops = [Crop(u, v, 0, 0, u, v) for u, v in np.ndindex(luma.shape[:2])]
        taps = compute_chroma_taps(chroma.planes.shape[2:4], chroma.origin, source_spacing=2, target_spacing=1, scale=1)
        resample_chroma(chroma.planes, pixels[..., 1:], crops, taps)
        return pixels

    def _write_views(self, processor: TileProcessor, window: ViewWindow, result: Array, overflow_flag: Array) -> None:
        luma, (target, origin, _) = self.nv12.split_planes(result)
        super()._write_views(processor, window, luma, overflow_flag)
        crops, scale = self._list_crops(window), self.geometry.scale
        if "chroma_out" in processor.planes:
            source = processor.planes["chroma_out"].transpose(0, 1, 3, 4, 2)
            taps = compute_chroma_taps(luma.shape[2:4], origin, source_spacing=1, target_spacing=2, scale=1)
            resample_chroma(source, target, crops, taps, processor.levels.chroma_unit, processor.levels.chroma_offset)
            crops = self._list_input_crops(window)
        if not crops:
            return
        if self.rectified:
            source, spacing = processor.frame[..., 1:], 1
        else:
            source, spacing = self.nv12.split_planes(self.frame)[1].planes[window.rows, window.columns], 2
            crops = [crop._replace(top=0, left=0) for crop in crops]
        size = luma.shape[2] // scale // spacing, luma.shape[3] // scale // spacing
        resample_chroma(source, target, crops, compute_chroma_taps(size, origin, spacing, 2, scale))


@functools.lru_cache(64)
def compute_chroma_taps(
    source_size: tuple[int, int], origin: tuple[float, float], source_spacing: int, target_spacing: int, scale: int
) -> ChromaTaps:
    """Return the filter from chroma of `source_size` to that of an image with `scale` times as many luma pixels.

    A spacing of 2 is 4:2:0, whose first sample is at the luma coordinates `origin`, and 1 is a sample per luma pixel.
    The filter is bicubic. All chroma here was 4:2:0 in the frame, so subsampling it again needs no low-pass.
    """
    tables = []
    for length, offset in zip(source_size, origin, strict=True):
        luma_positions = np.arange(0, length * source_spacing * scale, target_spacing) + offset * (target_spacing - 1)
        positions = ((luma_positions + 0.5) / scale - 0.5 - offset * (source_spacing - 1)) / source_spacing
        indices = np.floor(positions)[:, None] + np.arange(-1, 3)
        weights = evaluate_cubic_kernel(indices - positions[:, None], -0.75)
        tables += [indices.clip(0, length - 1).astype(np.int32), weights.astype(np.float32)]
    return ChromaTaps(*tables)


def resample_chroma(
    source: Array, target: Array, crops: Sequence[Crop], taps: ChromaTaps, unit: float = 1, offset: float = 0
) -> None:
    """Filter `crops` of `source`, and write (value - `offset`) * `unit` to uint8 `target`. Both are (U, V, H, W, 2)."""
    if not isinstance(target, np.ndarray):
        from . import cuda

        cuda.resample_chroma(source, target, crops, taps, unit, offset)
        return
    for crop in crops:
        planes = source[crop.row, crop.column, crop.top :, crop.left :].transpose(2, 1, 0)
        for indices, weights in ((taps.columns, taps.column_weights), (taps.rows, taps.row_weights)):
            # Each pass filters the second-last axis, so that the inner loops run over whole rows.
            planes = np.einsum("cytx,yt->cyx", np.ascontiguousarray(planes, np.float32).take(indices, 1), weights)
            planes = planes.swapaxes(1, 2)
        values = np.rint(np.fmin(np.fmax((planes.swapaxes(1, 2) - offset) * unit, 0), 255))
        for channel, plane in enumerate(values):
            target[crop.output_row, crop.output_column, ..., channel] = plane
