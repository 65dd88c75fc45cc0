"""Tracks tiles through the views by coarse-to-fine phase correlation. A 2-D vector is the complex number y + ix."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from .filters import compute_block_means, smooth_images

WORKING_SIZE, COARSEST_SIZE = 512, 64  # the maximum pixels on the longer side of the first and last pyramid level
TILE_SIZE, MIN_TILE_SIZE = 32, 16
MIN_VIEW_SIZE = MIN_TILE_SIZE + 2
TILE_BUDGET = 400  # per level, over all views
BANDWIDTH = 0.16  # cycles per pixel: the standard deviation of the Gaussian that weights the phases
MIN_PEAK = 0.5  # 1 for a pure translation; lower for noise, for a straight edge, and for several depths
MAX_COHERENCE = 0.9  # of a tile's gradient directions; at 1, its displacement along the edges is unknown
MAX_SMOOTH_CURVATURE = 0.65  # of a tile: its RMS second difference over its first
MAX_FLOW = 2  # pixels; beyond it, even a smooth tile is not linear
MIN_PERIODIC_PEAK = 0.7  # of the autocorrelation of a view's gradients
MIN_TRACKED_FRACTION = 0.8  # of the views, for a tile to count
MIN_TILE_COUNT = 3


@dataclass(frozen=True)
class Tracks:
    displacements: np.ndarray  # [tile, view], in the frame's pixels
    is_tracked: np.ndarray  # [tile, view]
    pixel_size: int  # of the pyramid level, in the frame's pixels

    def subtract_median(self) -> "Tracks":
        """Return the displacements relative to the median tile, which a camera's pointing error does not affect."""
        y, x = np.median(_split(self.displacements), axis=1)
        return replace(self, displacements=self.displacements - (y + 1j * x))

    def fit_grid(self, view_indices: np.ndarray) -> np.ndarray:
        """Return each tile's RMS residual at its best disparity, if the views are arranged as `view_indices`."""
        rows, columns = np.divmod(view_indices.argsort(None), view_indices.shape[1])
        positions, displacements = self._subtract_mean(rows + 1j * columns), self._subtract_mean(self.displacements)
        disparities = (displacements * positions.conj()).real.sum(1) / (np.abs(positions) ** 2).sum(1)
        return self._compute_rms(displacements - disparities[:, None] * positions)

    def fit_line(self) -> np.ndarray:
        """Return each tile's RMS residual, if it moves only horizontally, or only vertically."""
        return min(map(self._compute_rms, _split(self._subtract_mean(self.displacements))), key=np.sum)

    def sort_views(self, grid: tuple[int, ...]) -> np.ndarray:
        """Return the view indices, arranged in `grid` by the direction in which the tiles move in each view."""
        displacements = self._subtract_mean(self.displacements)
        disparities = np.linalg.eigh((displacements @ displacements.conj().T).real)[1][:, -1]
        positions = disparities @ displacements / (disparities**2 @ self.is_tracked + 1e-12)
        rows = positions.real.argsort().reshape(grid)
        return np.take_along_axis(rows, positions.imag[rows].argsort(1), 1)

    def _subtract_mean(self, vectors: np.ndarray) -> np.ndarray:
        """Subtract from `vectors` their mean over each tile's tracked views, and zero those of the other views."""
        means = (vectors * self.is_tracked).sum(1) / self.is_tracked.sum(1)
        return (vectors - means[:, None]) * self.is_tracked

    def _compute_rms(self, vectors: np.ndarray) -> np.ndarray:
        return np.sqrt((np.abs(vectors) ** 2).sum(1) / self.is_tracked.sum(1))


def track_tiles(views: np.ndarray) -> Tracks | None:
    """Track tiles through `views`, (U, V, H, W). Return the finest level that has enough tracks, if any does."""
    size, reference = views.shape[2:], len(views) // 2 * views.shape[1] + views.shape[1] // 2
    if min(size) < MIN_VIEW_SIZE:
        return None
    factor = _choose_factor(size)
    pyramid = {factor: compute_block_means(views, factor).reshape(-1, size[0] // factor, size[1] // factor)}
    while max(size) > COARSEST_SIZE * factor and min(size) >= 2 * MIN_VIEW_SIZE * factor:
        pyramid[2 * factor] = compute_block_means(pyramid[factor], 2)
        factor *= 2

    # Zero padding extends the range of the whole views' displacements to three quarters of their size.
    gradients = np.add(*_split(_compute_gradients(pyramid[factor])))
    offsets, _ = _correlate_phases(gradients, reference, tuple(-(-length // 16) * 24 for length in gradients.shape[1:]))
    centers, displacements, tracks = np.zeros(1), factor * offsets[None], None
    for factor, images in reversed(pyramid.items()):
        tile_size = min(TILE_SIZE, max(MIN_TILE_SIZE, min(images.shape[1:]) // 16 * 8))
        windows = np.lib.stride_tricks.sliding_window_view(images, (tile_size, tile_size), (1, 2))
        origins = _compute_tile_origins(windows.shape[1:3], np.median(displacements, 0) / factor, tile_size)
        new_centers = factor * (origins + (1 + 1j) * tile_size / 2)
        targets = origins[:, None] + displacements[np.abs(new_centers[:, None] - centers).argmin(1)] / factor
        y, x = (
            np.rint(part).clip(0, count - 1) for part, count in zip(_split(targets), windows.shape[1:3], strict=True)
        )
        tiles = windows[np.arange(len(images)), y.astype(int), x.astype(int)]
        edges = _compute_gradients(smooth_images(tiles[:, reference])) ** 2
        is_2d = np.abs(edges.sum((1, 2))) < MAX_COHERENCE * np.abs(edges).sum((1, 2))
        taper = np.hanning(tile_size + 2)[1:-1].astype(np.float32)
        tiles = tiles - tiles.mean((2, 3), keepdims=True)
        residuals, peaks = _correlate_phases(tiles * np.outer(taper, taper), reference, (tile_size, tile_size))
        # The taper biases a smooth tile's phase correlation toward zero, but such a tile is nearly linear.
        if (is_smooth := is_2d & _is_smooth(tiles[:, reference])).any():
            residuals[is_smooth] = _solve_optical_flow(tiles[is_smooth], reference)
        is_tracked = (peaks > MIN_PEAK) & ~(is_smooth[:, None] & (np.abs(residuals) > MAX_FLOW))
        is_usable = is_2d & (is_tracked.mean(1) >= MIN_TRACKED_FRACTION)
        if is_usable.any():
            centers = new_centers[is_usable]
            displacements = factor * np.where(is_tracked, y + 1j * x + residuals, targets)[is_usable]
            displacements -= displacements[:, reference, None]
        if is_usable.sum() >= MIN_TILE_COUNT:
            tracks = Tracks(displacements, is_tracked[is_usable], factor)
    return tracks


def is_periodic(view: np.ndarray) -> bool:
    """Return whether `view` repeats, as a checkerboard does, so that its tracks may be wrong by a period."""
    gradients = _compute_gradients(smooth_images(compute_block_means(view, _choose_factor(view.shape))))
    autocorrelation = np.fft.ifft2(np.abs(np.fft.fft2(gradients, [2 * length for length in gradients.shape])) ** 2).real
    lags = [np.arange(-(length // 3), length // 3 + 1) for length in gradients.shape]
    overlap = np.outer(*(1 - np.abs(lag) / length for lag, length in zip(lags, gradients.shape, strict=True)))
    windows = np.lib.stride_tricks.sliding_window_view(autocorrelation[np.ix_(*lags)] / overlap, (5, 5))
    return bool(
        (windows[..., 2, 2] >= np.maximum(windows.max((2, 3)), MIN_PERIODIC_PEAK * autocorrelation[0, 0])).sum() > 1
    )


def _is_smooth(tiles: np.ndarray) -> np.ndarray:
    first, second = (sum((np.diff(tiles, order, axis) ** 2).mean((1, 2)) for axis in (1, 2)) for order in (1, 2))
    return np.less(second, MAX_SMOOTH_CURVATURE**2 * first)


def _solve_optical_flow(tiles: np.ndarray, reference: int) -> np.ndarray:
    """Return the Lucas-Kanade displacement of `tiles`, [tile, view, y, x], from `reference`, at any gain and offset."""
    means, differences = (tiles + tiles[:, reference, None]) / 2, tiles[:, reference, None] - tiles
    gradients = _compute_gradients(means) / 2
    basis = np.stack([*_split(gradients), means[..., 1:-1, 1:-1]], 2).reshape(*tiles.shape[:2], 3, -1)
    basis -= basis.mean(3, keepdims=True)
    projections = basis @ differences[..., 1:-1, 1:-1].reshape(*tiles.shape[:2], -1, 1)
    solution = np.linalg.pinv(basis @ basis.swapaxes(2, 3), hermitian=True) @ projections
    return solution[..., 0, 0] + 1j * solution[..., 1, 0]


def _choose_factor(size: tuple[int, ...]) -> int:
    return max(1, min(math.ceil(max(size) / WORKING_SIZE), min(size) // TILE_SIZE))


def _compute_gradients(images: np.ndarray) -> np.ndarray:
    return images[..., 2:, 1:-1] - images[..., :-2, 1:-1] + 1j * (images[..., 1:-1, 2:] - images[..., 1:-1, :-2])


def _split(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return vectors.real, vectors.imag


def _compute_tile_origins(origin_counts: tuple[int, ...], offsets: np.ndarray, tile_size: int) -> np.ndarray:
    """Return the origins of a grid of tiles over the region that all views see, given the views' `offsets`."""
    max_count = min(8, max(3, math.isqrt(TILE_BUDGET // len(offsets))))
    axes = []
    for origin_count, offset in zip(origin_counts, _split(offsets), strict=True):
        first, last = np.clip([-offset.min(), origin_count - 1 - offset.max()], 0, origin_count - 1)
        axes.append(np.linspace(first, last, min(max_count, 1 + math.ceil(2 * abs(last - first) / tile_size))).round())
    return (axes[0][:, None] + 1j * axes[1]).ravel()


def _correlate_phases(images: np.ndarray, reference: int, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the subpixel displacement of `images`, [..., view, y, x], from the view `reference`, and its peak."""
    spectra = np.fft.rfft2(images, size, norm="ortho")  # the default norm computes in FP64
    magnitudes = np.abs(spectra)
    spectra *= 1 / (magnitudes + 1e-4 * magnitudes.max((-2, -1), keepdims=True) + 1e-20)
    spectra *= spectra[..., reference, None, :, :].conj() * _compute_frequency_weights(size)
    shape, surfaces = images.shape[:-2], np.fft.irfft2(spectra, size).reshape(-1, *size)
    y, x = np.divmod(surfaces.reshape(len(surfaces), -1).argmax(1), size[1])
    index, steps = np.arange(len(surfaces)), np.arange(-1, 2)[:, None]

    def refine_peak(position: np.ndarray, length: int, samples: np.ndarray) -> np.ndarray:
        """Fit a Gaussian to the three `samples` around `position`."""
        before, peak, after = np.log(np.maximum(samples, 1e-3))
        fraction = (after - before) / (4 * peak - 2 * (before + after) + 1e-6)
        return (position + length // 2) % length - length // 2 + fraction

    displacements = refine_peak(y, size[0], surfaces[index, (y + steps) % size[0], x])
    displacements = displacements + 1j * refine_peak(x, size[1], surfaces[index, y, (x + steps) % size[1]])
    return displacements.reshape(shape), surfaces[index, y, x].reshape(shape)


@functools.lru_cache(16)
def _compute_frequency_weights(size: tuple[int, ...]) -> np.ndarray:
    weights = np.exp(-(np.fft.fftfreq(size[0])[:, None] ** 2 + np.fft.rfftfreq(size[1]) ** 2) / (2 * BANDWIDTH**2))
    return (weights / np.fft.irfft2(weights, size)[0, 0]).astype(np.float32)
