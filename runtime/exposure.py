"""Exposure normalization: the gain that brings a dim frame to the level at which the networks were trained."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .errors import InputError
from .image import Array, get_full_scale

MAX_GAIN = 2**16
WELL_EXPOSED_LEVEL = 0.4  # of the full range; from this level on, the gain is exactly 1
GAIN_EXPONENT = 3  # below that, the gain grows with this power of the level, until it maps the level to white
DEFECT_SIZE = 3  # pixels; demosaicing spreads a hot pixel over its neighbors
SAMPLED_ROW_COUNT = 128


@dataclass(frozen=True)
class IntensityRange:
    """A frame's normalization, in the frame's own units."""

    white_level: float  # the value that the network receives as 1
    max_value: float  # the value at which the result is clipped

    @classmethod
    def from_frame(cls, frame: Array, bits: int | None) -> IntensityRange:
        """Choose a gain that is continuous in the level of `frame`: the networks are not invariant to exposure."""
        limit = get_full_scale(frame.dtype)
        if bits is not None:
            if frame.dtype.kind == "f" or 2**bits - 1 > limit:
                raise InputError(f"bits={bits} needs integers of at least {bits} bits, but the frame is {frame.dtype}")
            if (peak := float(frame.max())) > (limit := 2**bits - 1):
                raise InputError(f"the frame's maximum is {peak:.0f}, but bits={bits} allows {limit}; correct `bits`")
        level = measure_level(frame) / limit
        if not 0 < level < WELL_EXPOSED_LEVEL:
            return cls(limit, limit)
        return cls(limit * max(level, (level / WELL_EXPOSED_LEVEL) ** GAIN_EXPONENT, 1 / MAX_GAIN), limit)


def measure_level(frame: Array) -> float:
    """Return the brightest value in `frame`, (U, V, H, W[, C]), ignoring hot pixels and glints in a few views."""
    levels = sorted(measure_view_levels(frame))
    return levels[(len(levels) - 1) * 3 // 4]


def measure_view_levels(frame: Array) -> list[float]:
    """Return the brightest value in each view that is also reached `DEFECT_SIZE` rows away."""
    height = frame.shape[2]
    distance, stride = min(DEFECT_SIZE, height - 1), math.ceil(height / SAMPLED_ROW_COUNT)
    eroded = np.minimum(frame[:, :, : height - distance : stride], frame[:, :, distance::stride])
    return eroded.reshape(math.prod(frame.shape[:2]), -1).max(1).tolist()
