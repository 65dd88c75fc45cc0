"""Validation, from the parallax, that the views form a rectified grid with the same orientation as the pixels.

In such a grid, a tile's displacement in each view is the view's position times one disparity. Each candidate layout
assigns positions to the views, and the tiles vote by their residuals. Reversing both axes changes nothing.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..exposure import IntensityRange
from ..image import Array, ToHost
from .cache import ValidationCache
from .filters import extract_gray, sample_views
from .similarity import ViewSimilarity
from .tracking import is_periodic, track_tiles

# The RMS distance of the views from a rectified grid, in pixels, and the measurement's error in pixels of its level.
MAX_RESIDUAL, TRACKING_ERROR = 0.2, 0.2
RESIDUAL_QUANTILE = 0.25  # of the tiles; the others may span several depths
VOTE_RATIO, VOTE_MARGIN = 200, 1.6  # between squared residuals, before division by the squared view count
MIN_VOTES, MIN_MAJORITY = 3, 4  # tiles, and votes for per vote against
# A layout that is fitted to the tracks has lower squared residuals by chance, by up to these factors.
LINE_PENALTY, SORT_PENALTY, RELATIVE_SORT_PENALTY = 4, 16, 2
GRID_HINT = "these networks need evenly spaced views with parallax along both axes"
SHUFFLED_ERROR = (
    "the views are shuffled: neighbors are no more alike than distant views; "
    "number them row by row, or by row and column"
)
RECTIFY_HINT = (
    "calibrate it with `lftrt rectify INPUT -o rig.json`, then pass `--rig rig.json` or Engine(rig='rig.json')"
)


def _reverse_odd_rows(lightfield: np.ndarray) -> np.ndarray:
    reordered = lightfield.copy()
    reordered[1::2] = lightfield[1::2, ::-1]
    return reordered


def _reverse_odd_columns(lightfield: np.ndarray) -> np.ndarray:
    return _reverse_odd_rows(lightfield.swapaxes(0, 1)).swapaxes(0, 1)


@dataclass(frozen=True)
class ViewTransform:
    """A permutation of the views that is its own inverse."""

    corrected_error: str
    apply: Callable[[np.ndarray], np.ndarray]


VIEW_TRANSFORMS = {
    "unsnake-rows": ViewTransform("every second row of views runs backwards", _reverse_odd_rows),
    "unsnake-columns": ViewTransform("every second column of views runs backwards", _reverse_odd_columns),
    "swap-axes": ViewTransform("the view axes are swapped", lambda views: views.swapaxes(0, 1)),
    "reverse-rows": ViewTransform("one view axis runs backwards", lambda views: views[::-1]),
}


def reorder_views(lightfield: np.ndarray, steps: Iterable[str]) -> np.ndarray:
    """Apply `steps`, keys of `VIEW_TRANSFORMS`, to `lightfield` in order. The same steps in reverse order undo it."""
    for name in steps:
        if name not in VIEW_TRANSFORMS:
            raise InputError(f"'{name}' in `steps` is not a view transform; choose from {', '.join(VIEW_TRANSFORMS)}")
        lightfield = VIEW_TRANSFORMS[name].apply(lightfield)
    return lightfield


@dataclass(frozen=True)
class GridDiagnosis:
    """At most one field is set. None is set if the views are inconclusive."""

    layout_error: str | None = None  # why no transform can make these views a grid
    camera_error: str | None = None  # a dead camera, or an unrectified rig
    transforms: list[str] | None = None  # that correct the view order; [] if it is right

    @property
    def error(self) -> str | None:
        return self.layout_error or self.camera_error


class ViewOrderValidator:
    """Validates the first frame, and later ones when `ValidationCache` finds that the result is out of date."""

    def __init__(self, to_host: ToHost, enabled: bool, cache_result: bool) -> None:
        self._to_host, self._enabled, self._cache = to_host, enabled, ValidationCache(cache_result)

    def validate_order(self, frame: Array, intensity_range: IntensityRange) -> None:
        if self._enabled:
            samples, channel = sample_views(frame, self._to_host)
            self._cache.run_check(samples, lambda: check_view_order(self._to_host(frame[..., channel])))


def check_view_order(frame: np.ndarray) -> bool:
    """Raise unless `frame` may be a rectified grid in order. Return True if it is, and False if inconclusive."""
    diagnosis = diagnose_grid(frame)
    if diagnosis.error:
        raise InputError(diagnosis.error)
    if transforms := diagnosis.transforms:
        errors = describe_order_errors(transforms)
        raise InputError(f"{errors}, which lowers quality; pass reorder_views(frame, {transforms}) instead")
    return transforms is not None


def describe_order_errors(transforms: Iterable[str]) -> str:
    return "by the parallax, " + " and ".join(VIEW_TRANSFORMS[name].corrected_error for name in transforms)


def find_grid_error(lightfield: np.ndarray) -> str | None:
    """Return why no transform can make `lightfield` a grid, or None without strong evidence of that."""
    return diagnose_grid(lightfield).layout_error


def detect_order_corrections(lightfield: np.ndarray) -> list[str] | None:
    """Return the transforms that correct the view order of `lightfield`: [] if it is right, or else None."""
    return diagnose_grid(lightfield).transforms


def diagnose_grid(lightfield: np.ndarray) -> GridDiagnosis:
    """Diagnose `lightfield`, (U, V, H, W[, C]). Transforms are returned only if the reordered views pass."""
    if min(lightfield.shape[:2]) < 2:
        return GridDiagnosis()
    gray = extract_gray(lightfield)
    similarity = ViewSimilarity(gray)
    if dead_views := similarity.find_dead_views():
        cameras = " and ".join(f"row {row + 1}, column {column + 1}" for row, column in dead_views)
        return GridDiagnosis(
            camera_error=f"the camera in {cameras} shows no image, but the others do; check its lens cap and its cable"
        )
    if similarity.has_wrapped_rows():
        reason = "each row of views continues in the next, as on a rail or in a grid of another width"
        return GridDiagnosis(layout_error=f"{reason}; {GRID_HINT}")
    if similarity.has_periodic_jumps():
        reason = "the views jump back within each row or column, as in a grid of another width"
        return GridDiagnosis(layout_error=f"{reason}; {GRID_HINT}")
    diagnosis = _diagnose_parallax(gray)
    if diagnosis == GridDiagnosis() and similarity.are_shuffled():
        diagnosis = GridDiagnosis(layout_error=SHUFFLED_ERROR)
    if (diagnosis.error or diagnosis.transforms) and is_periodic(gray[len(gray) // 2, gray.shape[1] // 2]):
        return GridDiagnosis()
    if diagnosis.transforms and (reordered := _diagnose_parallax(reorder_views(gray, diagnosis.transforms))).error:
        return reordered
    return diagnosis


def _diagnose_parallax(gray: np.ndarray) -> GridDiagnosis:
    # A lenslet's outer views are dark, so keep 5 to 8 per axis. Even offsets preserve serpentine order.
    top, left = (max(0, view_count - 5) // 4 * 2 for view_count in gray.shape[:2])
    views = gray[top : gray.shape[0] - top, left : gray.shape[1] - left]
    if (tracks := track_tiles(views)) is None:
        return GridDiagnosis()
    indices = np.arange(views.shape[0] * views.shape[1]).reshape(views.shape[:2])
    choices = itertools.product(("", "unsnake-rows", "unsnake-columns"), ("", "swap-axes"), ("", "reverse-rows"))
    candidates = [tuple(filter(None, steps)) for steps in choices]
    layouts = {steps: tracks.fit_grid(reorder_views(indices, steps)) for steps in candidates}
    tolerance = MAX_RESIDUAL + TRACKING_ERROR * tracks.pixel_size
    best = min(layouts, key=lambda steps: np.minimum(layouts[steps], 2 * tolerance).sum())
    best_indices, sorted_indices = reorder_views(indices, best), tracks.sort_views(indices.shape)

    def is_preferred(residuals: np.ndarray, alternative: np.ndarray, penalty: float = 1) -> bool:
        """Return whether the tiles vote for `residuals`. With fewer views, a vote needs a larger difference."""
        ratio, margin = 1 + VOTE_RATIO / indices.size**2, VOTE_MARGIN * tracks.pixel_size / indices.size**2
        votes_for = (penalty * ratio * residuals**2 + margin < alternative**2).sum()
        votes_against = (ratio * alternative**2 + margin < residuals**2).sum()
        return bool(votes_for >= max(MIN_VOTES, MIN_MAJORITY * votes_against))

    # Pointing errors can imitate another layout, but not in the differences between near and far tiles.
    relative = tracks.subtract_median()
    relative_identity, relative_best = relative.fit_grid(indices), relative.fit_grid(best_indices)
    is_collinear = is_preferred(tracks.fit_line(), layouts[best], LINE_PENALTY)
    if is_collinear and not is_preferred(relative_identity, relative.fit_line()):
        return GridDiagnosis(layout_error=f"by the parallax, the views lie along one line; {GRID_HINT}")
    is_shuffled = is_preferred(tracks.fit_grid(sorted_indices), layouts[best], SORT_PENALTY)
    is_shuffled |= is_preferred(relative.fit_grid(sorted_indices), relative_best, RELATIVE_SORT_PENALTY)
    if is_shuffled and indices.size > 4:  # every order of four views is a candidate
        return GridDiagnosis(layout_error=SHUFFLED_ERROR)
    error, best_error = np.quantile([layouts[()], layouts[best]], RESIDUAL_QUANTILE, axis=1)
    is_reordered = is_preferred(layouts[best], layouts[()]) and not is_preferred(relative_identity, relative_best)
    if is_reordered and best_error <= tolerance:
        return GridDiagnosis(transforms=list(best))
    if error > tolerance:
        return GridDiagnosis(
            camera_error=f"the rig is not rectified: its views are {error:.1f} px RMS from an evenly spaced grid "
            f"(maximum {tolerance:.1f}), which causes ghosting; {RECTIFY_HINT}"
        )
    is_conclusive = all(is_preferred(layouts[()], layouts[steps]) for steps in candidates[1:])
    return GridDiagnosis(transforms=[] if is_conclusive else None)
