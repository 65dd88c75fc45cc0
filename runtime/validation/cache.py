"""Reuse of a check's result for later frames, while a fingerprint of sparse samples shows no change in the geometry."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .filters import measure_contrast, sample_views

FINGERPRINT_RTOL, FINGERPRINT_ATOL = 0.25, 0.02
MAX_AGE = 64  # frames; it bounds the delay for a change that the fingerprint misses
# In frames. A scene at infinity is never conclusive, and the retries must not lower its frame rate.
CONSECUTIVE_ATTEMPTS, RETRY_INTERVAL = 8, 16


@dataclass
class Fingerprint:
    """Mean absolute differences between views, relative to the frame's contrast."""

    values: np.ndarray
    remaining_frames: int = MAX_AGE

    def match_frame(self, values: np.ndarray) -> bool:
        """Count one more frame, and return whether its `values` allow reusing the result."""
        self.remaining_frames -= 1
        is_comparable = self.remaining_frames > 0 and values.shape == self.values.shape
        return is_comparable and np.allclose(values, self.values, FINGERPRINT_RTOL, FINGERPRINT_ATOL)


class ValidationCache:
    """Runs a check of the view grid on the frames of one rig. Unless `enabled`, it runs it on every frame."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._inconclusive_count = enabled, 0
        self._fingerprint: Fingerprint | None = None

    def run_check(self, views: np.ndarray, check: Callable[[], bool]) -> None:
        """Call `check`, which raises or returns whether it was conclusive, unless its last result holds for `views`."""
        samples, _ = sample_views(views)
        values = np.concatenate([np.abs(np.diff(samples, axis=axis)).mean((2, 3)).ravel() for axis in (0, 1)])
        values /= measure_contrast(samples)
        if (cached := self._fingerprint) and cached.match_frame(values):
            return
        self._fingerprint = None
        self._inconclusive_count = 0 if check() else self._inconclusive_count + 1
        if self._enabled and not 0 < self._inconclusive_count < CONSECUTIVE_ATTEMPTS:
            self._fingerprint = Fingerprint(values, RETRY_INTERVAL if self._inconclusive_count else MAX_AGE)
