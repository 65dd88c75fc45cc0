"""Estimation and validation of a scene's disparity range from its four corner views, independently of the network.

A frame is measured, textureless, or unmatched. Only a measurement is cached, only a textureless frame runs without a
shift, and an unmatched frame is an error.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..exposure import IntensityRange
from ..image import Array, ToHost
from .cache import Fingerprint
from .filters import SAMPLE_COUNT, compute_block_means, extract_gray, measure_contrast, sample_views
from .similarity import QUANTIZATION_NOISE
from .view_order import RECTIFY_HINT, describe_order_errors, diagnose_grid

if TYPE_CHECKING:
    from .plane_sweep import CostVolume

MIN_VIEW_SIZE = 36  # pixels; smaller views hold too few patches
MAX_SHIFT_FRACTION = 0.55  # of a view's shorter side
TEXTURE_BLOCK_SIZES = 3, 12  # downsampled pixels
MIN_TEXTURE_CONTRAST = 2 / 255  # between the larger blocks
MIN_CONTRAST_RATIO = 0.65  # of the larger blocks over the smaller; averaging removes noise, but not a scene
MAX_CACHED_DIFFERENCE = 0.7  # a fingerprint with no lower value would match any frame whose corners differ
DISABLE_HINT = "check_disparity=False, or --no-disparity-check, skips this check"


class DisparityError(InputError):
    """Corner views that do not match, or a scene whose disparity range is too wide for the weights."""


@dataclass(frozen=True)
class DisparityEstimate:
    center_disparity: int
    shape: tuple[int, ...]
    channel: int = 0
    fingerprint: Fingerprint | None = None  # set if later frames may reuse this estimate
    # These are set until the network's disparity map has been validated.
    cost_volume: CostVolume | None = None
    gray_corners: np.ndarray | None = None


class DisparityEstimator:
    """Estimates the disparity of the first frame, and of later ones when the fingerprint no longer matches."""

    def __init__(self, to_host: ToHost, max_view_offset: int, raise_on_failure: bool, cache_result: bool) -> None:
        self._to_host, self._max_view_offset = to_host, max_view_offset
        self._raise_on_failure, self._cache_result = raise_on_failure, cache_result
        self._cached: DisparityEstimate | None = None

    def estimate_disparity(self, corners: Array, intensity_range: IntensityRange) -> DisparityEstimate:
        if min(corners.shape[2:4]) < MIN_VIEW_SIZE:
            return DisparityEstimate(0, corners.shape)
        if (cached := self._cached) and cached.fingerprint and cached.shape == corners.shape:
            values = self._compute_fingerprint(corners, cached.channel, cached.center_disparity)
            if cached.fingerprint.match_frame(values):
                return cached
        from .plane_sweep import downsample_corners, search_disparities  # spatial networks never need it

        self._cached, channel = None, sample_views(corners, self._to_host)[1]
        gray = extract_gray(self._to_host(corners[..., channel]))
        views, pixel_size = downsample_corners(gray)
        views /= np.float32(intensity_range.white_level)
        fine_contrast, coarse_contrast = (_measure_texture(views, size) for size in TEXTURE_BLOCK_SIZES)
        noise_floor = 0 if gray.dtype.kind == "f" else QUANTIZATION_NOISE / intensity_range.white_level
        has_contrast = coarse_contrast > max(noise_floor, MIN_TEXTURE_CONTRAST)
        if (volume := search_disparities(views, pixel_size, self._max_view_offset, can_widen=has_contrast)) is None:
            if self._raise_on_failure and has_contrast and coarse_contrast > MIN_CONTRAST_RATIO * fine_contrast:
                raise _create_error(
                    gray,
                    "the corner views are textured, but match at no disparity; check that they show one moment, and "
                    f"reduce the camera baseline if they barely overlap. If the rig is not rectified, {RECTIFY_HINT}",
                )
            return DisparityEstimate(0, corners.shape)
        center, fingerprint = round(sum(volume.disparity_range) / 2), None
        if self._raise_on_failure and abs(center) * self._max_view_offset > MAX_SHIFT_FRACTION * min(gray.shape[2:]):
            raise DisparityError(
                f"at {center} px/view, opposite corners are more than {MAX_SHIFT_FRACTION:.0%} of a view apart, so "
                f"they barely overlap; reduce the camera baseline ({DISABLE_HINT})"
            )
        if self._cache_result and volume.is_matched.any():
            values = self._compute_fingerprint(corners, channel, center)
            fingerprint = Fingerprint(values) if values[:-1].min() < MAX_CACHED_DIFFERENCE else None
        cost_volume = volume if self._raise_on_failure else None
        return DisparityEstimate(center, corners.shape, channel, fingerprint, cost_volume, gray)

    def commit_estimate(self, estimate: DisparityEstimate, disparity_map: Array = None) -> None:
        """Validate the network's `disparity_map` if `estimate` has a cost volume, then cache `estimate`."""
        if (volume := estimate.cost_volume) and estimate.gray_corners is not None:
            predicted = np.nan_to_num(self._to_host(volume.sample_patch_centers(disparity_map)))
            if reason := volume.find_network_error(estimate.center_disparity, predicted):
                raise _create_error(
                    estimate.gray_corners,
                    f"{reason}, which causes ghosting; downsample the views, reduce the camera baseline, or use "
                    "weights trained on such scenes",
                )
        if estimate.fingerprint:
            self._cached = replace(estimate, cost_volume=None, gray_corners=None)

    def _compute_fingerprint(self, corners: Array, channel: int, center: int) -> np.ndarray:
        """Compare opposite corners on sparse samples: at 0, at five disparities around `center`, and at the best."""
        indices = _compute_sample_indices(corners.shape[2:4], center, self._max_view_offset)
        samples = self._to_host(corners[(*indices, channel)]).astype(np.float32)
        differences = np.abs(samples[:, :2] - samples[:, :1:-1]).mean(1) / measure_contrast(samples)
        return np.append(differences.mean((1, 2)), differences.min(0).mean())


def _measure_texture(views: np.ndarray, block_size: int) -> float:
    """Return the standard deviation of the block means of `views`, from second differences, which remove vignetting."""
    means = compute_block_means(views, block_size)
    return float(np.sqrt(sum(np.square(np.diff(means, 2, axis)).mean() for axis in (2, 3)) / 12))


def _create_error(corners: np.ndarray, message: str) -> DisparityError:
    """Return an error with `message`, unless the cameras or their order are the cause."""
    diagnosis = diagnose_grid(corners)
    if diagnosis.transforms:
        message = f"{describe_order_errors(diagnosis.transforms)}; reorder them by {','.join(diagnosis.transforms)}"
    return DisparityError(f"{diagnosis.error or message} ({DISABLE_HINT})")


@functools.lru_cache(16)
def _compute_sample_indices(size: tuple[int, ...], center: int, max_view_offset: int) -> tuple[np.ndarray, ...]:
    """Return the indices into a (2, 2, H, W) array that select [disparity, corner, y, x]."""
    disparities = np.array([0, *range(center - 2, center + 3)])[:, None, None, None]
    u, v = np.array(list(itertools.product((0, 1), repeat=2))).T[..., None, None]
    y, x = (np.linspace(0, length - 1, SAMPLE_COUNT) for length in size)

    def project_to_corner(pixels: np.ndarray, corner: np.ndarray, length: int) -> np.ndarray:
        return np.floor(pixels + disparities * max_view_offset * (0.5 - corner)).clip(0, length - 1).astype(np.intp)

    return u, v, project_to_corner(y[:, None], u, size[0]), project_to_corner(x, v, size[1])
