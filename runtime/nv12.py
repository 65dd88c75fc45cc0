"""The NV12 pixel format: each view is H rows of luma, then H / 2 rows of interleaved Cb and Cr at half resolution."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .errors import InputError
from .image import Array, ColorSpace, SubsampledChroma, ToHost

# The weights of R and B in luma.
COLOR_MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
# Black, and the spans of luma and chroma.
COLOR_RANGES = {"limited": (16, 219, 224), "full": (0, 255, 255)}
# The luma coordinates (y, x) of the first chroma sample.
CHROMA_LOCATIONS = {"left": (0.5, 0.0), "center": (0.5, 0.5), "topleft": (0.0, 0.0)}
NEUTRAL_VALUE = 128  # the chroma of gray

SAMPLED_ROW_COUNT = 8  # of each plane, and from their boundary on
MIN_DETECTED_LENGTH = 16  # pixels; smaller views are too little evidence
MIN_INTERLEAVING_RATIO = 2  # the difference between adjacent columns, over that between every second one
MIN_STEP_RATIO = 4  # the difference across the boundary between the planes, over that between the next rows
MAX_NEUTRAL_DEVIATION = 6  # the mean distance from `NEUTRAL_VALUE` of chroma that shows little interleaving


@dataclass(frozen=True)
class Nv12Format:
    color_matrix: str | None
    color_range: str | None
    chroma_location: str

    def __post_init__(self) -> None:
        tables: tuple[Collection[str], ...] = COLOR_MATRICES, COLOR_RANGES, CHROMA_LOCATIONS
        for (name, value), choices in zip(vars(self).items(), tables, strict=True):
            if value not in choices:
                raise InputError(f"channels='nv12' needs {name}= one of {', '.join(map(repr, choices))}, got {value!r}")

    @property
    def levels(self) -> tuple[int, int, int]:
        return COLOR_RANGES[str(self.color_range)]

    @cached_property
    def color_space(self) -> ColorSpace:
        (red, blue), (black, luma_span, chroma_span) = COLOR_MATRICES[str(self.color_matrix)], self.levels
        luma = np.array([red, 1 - red - blue, blue])
        cb, cr = ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)
        matrix = np.array([luma * luma_span, cb * chroma_span, cr * chroma_span])
        return ColorSpace(tuple(map(tuple, matrix.tolist())), (black, NEUTRAL_VALUE, NEUTRAL_VALUE))

    def split_planes(self, frame: Array) -> tuple[Array, SubsampledChroma]:
        """Return views of `frame`'s luma, (U, V, H, W, 1), and its chroma."""
        if frame.ndim != 4 or 0 in frame.shape or frame.shape[2] % 3 or frame.shape[3] % 2:
            raise InputError(
                f"the frame has shape {frame.shape}; expected NV12, (U, V, H * 3 / 2, W) with even H and W"
            )
        if frame.dtype != np.uint8:
            raise InputError(f"the frame has dtype {frame.dtype}; NV12 is uint8")
        height = frame.shape[2] // 3 * 2
        planes = frame[:, :, height:].reshape(*frame.shape[:2], height // 2, -1, 2)
        chroma = SubsampledChroma(planes, CHROMA_LOCATIONS[self.chroma_location], self.color_space)
        return frame[:, :, :height, :, None], chroma


def reject_undeclared_nv12(frame: Array, to_host: ToHost) -> None:
    """Raise if the bottom third of the uint8 `frame`, (U, V, 3 * n, 2 * m), is a chroma plane and not an image."""
    height, width = frame.shape[2] // 3 * 2, frame.shape[3]
    if min(height, width) < MIN_DETECTED_LENGTH:
        return
    ranges = (0, height - 1), (height, frame.shape[2] - 1), (height - 1, height + SAMPLED_ROW_COUNT - 2)
    rows = np.array([np.linspace(first, last, SAMPLED_ROW_COUNT) for first, last in ranges]).round().astype(int)
    luma, chroma, boundary = to_host(frame[len(frame) // 2, frame.shape[1] // 2][rows]).astype(np.float32)

    def is_interleaved(values: np.ndarray) -> bool:
        adjacent, alternate = (np.abs(values[:, lag:] - values[:, :-lag]).mean() for lag in (1, 2))
        return bool(adjacent > MIN_INTERLEAVING_RATIO * alternate + 1)

    boundary_step, *chroma_steps = np.abs(np.diff(boundary, axis=0)).mean(1)
    has_boundary = boundary_step > MIN_STEP_RATIO * max(chroma_steps[:3]) + 2
    is_neutral = np.abs(chroma - NEUTRAL_VALUE).mean() < MAX_NEUTRAL_DEVIATION
    if (is_interleaved(chroma) and not is_interleaved(luma)) or (is_neutral and has_boundary):
        raise InputError(
            f"the bottom third of these {frame.shape[2]}x{width} views looks like the chroma of {height}x{width} NV12; "
            "pass channels='nv12' with color_matrix and color_range, or if this is luma, pass frame[..., None]"
        )
