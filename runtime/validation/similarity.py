"""Validation of an assumed grid structure, from the similarity of its views.

Each check reports only on strong evidence. Constant views, noise and scenes without parallax pass them all.
"""

import math

import numpy as np

from .filters import compute_block_means, extract_gray

THUMBNAIL_SIZE, MIN_THUMBNAIL_SIZE = 48, 16  # pixels on the longer side, and the minimum on the shorter
# The distance between two thumbnails is 0 if they are identical, and about 2 if they are unrelated.
DISTANCE_EPSILON, MAX_SIMILAR_DISTANCE, MIN_DISSIMILAR_DISTANCE = 2e-4, 0.5, 1.0
MIN_CONTRAST = 0.08  # standard deviation over mean
MIN_AUTOCORRELATION = 0.6  # between adjacent pixels; noise has none
LENSLET_RADIUS = 0.6  # of the views inside the rim, where the grid spans [-1, 1]
MIN_SHUFFLED_GRID_SIZE = 4
QUANTIZATION_NOISE = 2  # code values
MAX_DEAD_CONTRAST, MAX_DEAD_AUTOCORRELATION = 0.08, 0.15  # the contrast is relative to the best view's

View = tuple[int, int]


class ViewSimilarity:
    """Thumbnails of a grid's views, normalized to zero mean and unit variance."""

    def __init__(self, lightfield: np.ndarray) -> None:
        size = lightfield.shape[2:4]
        factor = max(1, min(math.ceil(max(size) / THUMBNAIL_SIZE), min(size) // MIN_THUMBNAIL_SIZE))
        gray = compute_block_means(extract_gray(lightfield), factor)
        self._noise_floor = 0 if lightfield.dtype.kind == "f" else QUANTIZATION_NOISE
        mean, std = np.mean(gray, (2, 3), keepdims=True), np.std(gray, (2, 3), keepdims=True)
        self._thumbnails = (gray - mean) / np.maximum(std, 1e-7)
        self._is_bright = (mean > 0.5 * np.median(mean))[..., 0, 0]  # false on a lenslet's rim
        self._shorter_side, self._std = min(size), std[..., 0, 0]
        has_contrast = (std > MIN_CONTRAST * np.abs(mean))[..., 0, 0]
        roughness = compute_distances(self._thumbnails, np.roll(self._thumbnails, 1, axis=-1))
        self._has_structure = has_contrast & (roughness < 2 * (1 - MIN_AUTOCORRELATION))  # neither constant nor noise

    def find_dead_views(self) -> list[View]:
        """Return the views that are constant or noise, while the center of another view shows a scene."""
        rows, columns, height, width = self._thumbnails.shape
        center = self._thumbnails[..., height // 4 : height - height // 4, width // 4 : width - width // 4]
        is_live = self._has_structure & (center.std((2, 3)) > 0.5) & (self._std > self._noise_floor)
        if not is_live.any() or self._shorter_side < MIN_THUMBNAIL_SIZE:
            return []
        autocorrelation = (self._thumbnails[..., 1:] * self._thumbnails[..., :-1]).mean((2, 3))
        is_dead = self._std < MAX_DEAD_CONTRAST * self._std[is_live].max()
        is_dead |= autocorrelation < MAX_DEAD_AUTOCORRELATION
        if min(rows, columns) > 2 and self._is_bright[:: rows - 1, :: columns - 1].sum() <= 1:  # a lenslet's rim
            is_dead &= np.hypot(np.linspace(-1, 1, rows)[:, None], np.linspace(-1, 1, columns)) < LENSLET_RADIUS
        return [(int(row), int(column)) for row, column in np.argwhere(is_dead)]

    def has_wrapped_rows(self) -> bool:
        """Return whether rows continue at the opposite end of the next row, as when a 1-D array is reshaped to 2-D."""
        views = self._thumbnails
        if views.shape[0] < 2 or views.shape[1] < 3:
            return False
        step = np.median(compute_distances(views[:, :-1], views[:, 1:]))
        # Compare each row with the next one reversed. In a true grid both ends are far; in serpentine order, none is.
        distances = compute_distances(views[:-1], views[1:, ::-1])
        ends = distances[:, [0, -1]]
        is_adjacent = (ends < 1.5 * step) & (ends < 0.4 * distances.max(1, keepdims=True))
        is_adjacent &= (self._is_bright[:-1] & self._is_bright[1:, ::-1])[:, [0, -1]]
        has_ordered_rows = step < min(MIN_DISSIMILAR_DISTANCE, 0.4 * np.median(distances))  # unlike shuffled views
        return bool(has_ordered_rows and is_adjacent.mean(0).max() >= 0.5)

    def has_periodic_jumps(self) -> bool:
        """Return whether each row, or column, concatenates shorter ones: its large steps occur at a fixed period."""
        for views in (self._thumbnails, self._thumbnails.swapaxes(0, 1)):
            length = views.shape[1]
            for period in (period for period in range(2, length) if length % period == 0):
                steps = np.median(compute_distances(views[:, :-1], views[:, 1:]), axis=0)
                is_boundary = np.arange(1, length) % period == 0
                if steps[is_boundary].min() > 1.6 * steps[~is_boundary].max():
                    return True
        return False

    def are_shuffled(self) -> bool:
        """Return whether the views are evenly spaced, but neighbors are no more alike than distant views.

        This needs no measurable parallax. The spacing excludes a flat scene's views, which differ by random jitter.
        """
        rows, columns = self._thumbnails.shape[:2]
        if min(rows, columns) < MIN_SHUFFLED_GRID_SIZE:
            return False
        views = self._thumbnails.reshape(rows * columns, -1).astype(np.float64)
        distances = 2 - 2 * views @ views.T / views.shape[1] + DISTANCE_EPSILON
        np.fill_diagonal(distances, np.inf)
        positions = np.indices((rows, columns)).reshape(2, -1).T
        is_adjacent = np.abs(positions[:, None] - positions).sum(2) == 1
        adjacent, distant = np.median(distances[is_adjacent]), np.median(distances[~is_adjacent])
        shortest, step, longest = np.quantile(distances.min(1), [0.1, 0.5, 0.9])
        return bool(adjacent > max(0.6 * distant, 5 * step) and longest < 1.2 * shortest)


def compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.square(first - second).mean((-2, -1)) + DISTANCE_EPSILON
