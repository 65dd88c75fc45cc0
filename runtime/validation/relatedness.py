"""Detects image files that were taken for a grid of views, but do not all show one scene."""

import itertools

import numpy as np

from .similarity import MAX_SIMILAR_DISTANCE, MIN_DISSIMILAR_DISTANCE, View, ViewSimilarity, compute_distances

MIN_SIZE_FOR_UNRELATED = 64  # in smaller views, parallax alone may leave no overlap
MIN_CORRELATION_PEAK = 5.0  # in standard deviations, for two views of the same scene
MIN_LENSLET_GRID_SIZE = 10  # from this size on, the outer views may be a lenslet's rim, which is dark and blurred


class ViewRelatedness(ViewSimilarity):
    """Compares each view with its neighbors."""

    def find_outlier_view(self) -> View | None:
        """Return a view that differs from all its neighbors, in a grid whose other neighbors are similar."""
        pairs = self._compute_neighbor_distances()
        for view in sorted(set(itertools.chain(*pairs))):
            own = [distance for pair, distance in pairs.items() if view in pair]
            others = [distance for pair, distance in pairs.items() if view not in pair]
            is_dissimilar = min(len(own), len(others)) > 1 and min(own) > MIN_DISSIMILAR_DISTANCE
            if is_dissimilar and np.median(others) < min(MAX_SIMILAR_DISTANCE, min(own) / 4):
                return view
        return None

    def are_unrelated(self) -> bool:
        """Return whether no two neighbors show the same scene, at any shift."""
        pairs = self._compute_neighbor_distances()
        if self._shorter_side < MIN_SIZE_FOR_UNRELATED or not pairs or min(pairs.values()) < MIN_DISSIMILAR_DISTANCE:
            return False
        peaks = [_compute_correlation_peak(self._thumbnails[a], self._thumbnails[b]) for a, b in pairs]
        return bool(np.median(peaks) < MIN_CORRELATION_PEAK)

    def _compute_neighbor_distances(self) -> dict[tuple[View, View], float]:
        """Return the distance for each pair of adjacent views that both have structure."""
        rows, columns = self._has_structure.shape
        border = min(rows, columns) // 4 if min(rows, columns) >= MIN_LENSLET_GRID_SIZE else 0
        inner = itertools.product(range(border, rows - border), range(border, columns - border))
        views = {view for view in inner if self._has_structure[view]}
        pairs = [((u, v), neighbor) for u, v in views for neighbor in ((u + 1, v), (u, v + 1)) if neighbor in views]
        return {(a, b): float(compute_distances(self._thumbnails[a], self._thumbnails[b])) for a, b in pairs}


def _compute_correlation_peak(first: np.ndarray, second: np.ndarray) -> float:
    """Return the phase correlation peak, in standard deviations. Parallax lowers it, but leaves one peak per depth."""
    cross_spectrum = np.fft.rfft2(_apply_high_pass(first)) * np.fft.rfft2(_apply_high_pass(second)).conj()
    correlation = np.fft.irfft2(cross_spectrum / (np.abs(cross_spectrum) + 1e-12))
    return float(correlation.max() / (correlation.std() + 1e-12))


def _apply_high_pass(image: np.ndarray) -> np.ndarray:
    """Return the Laplacian of `image`, which has no step at the FFT's wraparound. tanh stops any edge dominating."""
    neighbor_sum = image[:-2, 1:-1] + image[2:, 1:-1] + image[1:-1, :-2] + image[1:-1, 2:]
    return np.tanh(4 * image[1:-1, 1:-1] - neighbor_sum)
