"""A plane sweep, which shifts diagonally opposite corner views against each other, and scores the central view."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..image import Array
from .filters import compute_block_means, smooth_images

WORKING_SIZE, PATCH_SIZE, PATCH_STRIDE = 480, 12, 6  # pixels of the downsampled views
MIN_WORKING_SIZE = 3 * PATCH_SIZE
MAX_SHIFT, MIN_OVERLAP = 96, 24  # downsampled pixels, between opposite corners
NOISE_VARIANCE = (0.6 / 255) ** 2
# The matching cost is var(a - b) / (var(a) + var(b)): 0 for equal views, and 1 for unrelated views.
MAX_MATCHED_COST = 0.15
PEAK_RADIUS, UNIQUENESS_RATIO = 3, 1.6  # beyond this many shifts from the minimum, costs must be this much higher
MIN_EXPLAINED_FRACTION = 0.25  # of the texture's variance; chance matches explain up to 0.1
MIN_PATCH_COUNT, MIN_VISIBLE_COUNT = 6, 4  # with a unique match, and inside all corners
OUTLIER_FRACTION = 0.08  # of the patches, excluded at each end of the range
SEARCH_MARGIN = 4  # pixels per view that the search must extend beyond the dominant disparity
MAX_WRONG_FRACTION = 0.3  # of the matched patches
# In pixels per view from the center disparity: what any weights handle, and beyond which a missed object is an error.
MAX_TRIVIAL_DISPARITY, MAX_TRAINED_DISPARITY = 1.0, 4.0
MAX_OBJECT_COST = 0.08


@dataclass(frozen=True)
class CostVolume:
    """The matching costs of patches that overlap by half."""

    disparities: np.ndarray  # [shift], in pixels per view
    costs: np.ndarray  # [shift, row, column]; infinite where the patch is outside a corner view
    variances: np.ndarray  # [shift, row, column]
    pixel_size: int  # in the frame's pixels

    @cached_property
    def dominant_index(self) -> int:
        """The shift with the most significant support; large shifts leave fewer patches inside the views."""
        support = np.maximum(MAX_MATCHED_COST - self.costs, 0).sum((1, 2))
        return int((support / np.sqrt(np.isfinite(self.costs).sum((1, 2)) + 1)).argmax())

    @cached_property
    def best_indices(self) -> np.ndarray:
        return self.costs.argmin(0)

    @cached_property
    def is_matched(self) -> np.ndarray:
        """Whether each patch has a unique best disparity. Outside the views' overlap, a match would be by chance."""
        best = self.costs.min(0)
        is_far = np.abs(np.arange(len(self.disparities))[:, None, None] - self.best_indices) > PEAK_RADIUS
        second_best = np.where(is_far, self.costs, np.inf).min(0)
        is_unique = (second_best > UNIQUENESS_RATIO * best) & np.isfinite(second_best)
        return (best < MAX_MATCHED_COST) & is_unique & np.isfinite(self.costs[self.dominant_index])

    @cached_property
    def is_explained(self) -> bool:
        """Whether much of the texture in the overlap matches at some disparity. The flattest patches are noise."""
        is_visible = np.isfinite(self.costs[self.dominant_index])
        variances, best = self.variances[self.dominant_index][is_visible], self.costs.min(0)[is_visible]
        if len(variances) < MIN_VISIBLE_COUNT:
            return False
        weights = np.maximum(variances - 0.9 * np.quantile(variances, 0.25), 0)
        return bool(weights[best < MAX_MATCHED_COST].sum() > MIN_EXPLAINED_FRACTION * weights.sum())

    @property
    def is_shift_invariant(self) -> bool:
        """Whether the typical shift matches about as well as the dominant one, as on a gradient."""
        is_visible = np.isfinite(self.costs[self.dominant_index])
        costs = np.median(self.costs[:, is_visible], axis=1)
        return bool(
            np.median(costs[np.isfinite(costs)]) < UNIQUENESS_RATIO * costs[self.dominant_index] < 2 * MAX_MATCHED_COST
        )

    @cached_property
    def disparity_range(self) -> tuple[float, float]:
        """The lowest and highest disparity of disjoint patches, or the dominant one if too few are unique."""
        indices = self.best_indices[::2, ::2][self.is_matched[::2, ::2]]
        disparities = self.disparities[indices if len(indices) >= MIN_PATCH_COUNT else [self.dominant_index]]
        low, high = np.quantile(disparities, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION]).tolist()
        return low, high

    def get_patch_center(self, index: int) -> int:
        """Return the frame's pixel at the center of the patch row, or column, `index`."""
        return (index * PATCH_STRIDE + PATCH_SIZE // 2 + 1) * self.pixel_size

    def sample_patch_centers(self, image: Array) -> Array:
        y, x = (
            slice(self.get_patch_center(0), self.get_patch_center(count), PATCH_STRIDE * self.pixel_size)
            for count in self.costs.shape[1:]
        )
        return image[y, x]

    def find_network_error(self, center: int, predicted: np.ndarray) -> str | None:
        """Describe where the `predicted` disparity of each patch has a high cost, if that is much or a whole object."""
        disparities, best = self.disparities, self.best_indices
        indices = np.abs(disparities[:, None, None] - predicted).argmin(0)
        costs = np.take_along_axis(self.costs, indices[None], 0)[0]
        is_wrong = self.is_matched & (costs > 2 * MAX_MATCHED_COST) & (np.abs(indices - best) > 1)
        is_nontrivial = np.abs(disparities[best] - center) > MAX_TRIVIAL_DISPARITY
        wrong_fraction = (is_wrong & is_nontrivial).sum() / max(self.is_matched.sum(), 1)
        if wrong_fraction > MAX_WRONG_FRACTION:
            low, high = self.disparity_range
            return (
                f"disparity range [{low:.1f}, {high:.1f}] px/view is too wide for these weights: the network's "
                f"estimate is wrong on {wrong_fraction:.0%} of matched patches (maximum {MAX_WRONG_FRACTION:.0%})"
            )
        for shift, row, column in self._find_missed_objects(center, indices, costs)[:1]:
            return (
                f"an object at x={self.get_patch_center(column)}, y={self.get_patch_center(row)} has a disparity of "
                f"{disparities[shift]:.1f} px/view, too far from the scene's {center} for these weights: the "
                f"network's estimate is {predicted[row, column]:.1f}"
            )
        return None

    def _find_missed_objects(self, center: int, indices: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return (shift, row, column) for 2x2 patches that match far from the network's shift `indices` and `costs`.

        The corners see around a small object, so the network's shift matches there too, as on a periodic texture.
        Unlike such a texture, an object occludes the network's match at the four positions where the corners see it.
        """
        is_far = np.abs(self.disparities - center) > MAX_TRAINED_DISPARITY
        is_object = (self.costs < MAX_OBJECT_COST) & is_far[:, None, None]
        is_object = is_object[:, 1:] & is_object[:, :-1]
        candidates = np.argwhere(is_object[..., 1:] & is_object[..., :-1])
        shifts, rows, columns = candidates.T
        predicted = indices[rows, columns]
        is_missed = np.abs(self.disparities[shifts] - self.disparities[predicted]) > MAX_TRIVIAL_DISPARITY
        offsets = np.rint((shifts - predicted) / (2 * PATCH_STRIDE)).astype(int)
        is_occluded = np.pad(np.isfinite(costs) & (costs > MAX_MATCHED_COST), 1)
        for y, x in itertools.product((rows - offsets, rows + offsets), (columns - offsets, columns + offsets)):
            is_missed &= is_occluded[y.clip(-1, costs.shape[0]) + 1, x.clip(-1, costs.shape[1]) + 1]
        return candidates[is_missed]


def downsample_corners(corners: np.ndarray) -> tuple[np.ndarray, int]:
    """Return `corners`, (2, 2, H, W), at the sweep's resolution, and the downsampling factor."""
    size = corners.shape[2:]
    factor = max(1, min(math.ceil(max(size) / WORKING_SIZE), min(size) // MIN_WORKING_SIZE))
    return compute_block_means(corners, factor), factor


def search_disparities(
    views: np.ndarray, pixel_size: int, max_view_offset: int, can_widen: bool = True
) -> CostVolume | None:
    """Sweep ever wider and coarser, until a cost volume explains `views`, which are gray in [0, 1]."""
    side, explained = min(views.shape[2:]) - 2, None
    max_shift = min(MAX_SHIFT, side // 2)
    while True:
        volume = compute_cost_volume(views, max_shift, pixel_size, max_view_offset)
        if volume.is_explained and (can_widen or not volume.is_shift_invariant):
            explained = volume
            if abs(volume.disparities[volume.dominant_index]) + SEARCH_MARGIN <= volume.disparities[-1]:
                return volume
        if not can_widen:
            return explained
        if max_shift >= min(MAX_SHIFT, side - MIN_OVERLAP):
            if side < 2 * MIN_WORKING_SIZE or (explained and max_shift < MAX_SHIFT):
                return explained
            views, pixel_size, side = compute_block_means(views, 2), 2 * pixel_size, side // 2 - 1
        max_shift = min(MAX_SHIFT, side - MIN_OVERLAP)


def compute_cost_volume(views: np.ndarray, max_shift: int, pixel_size: int, max_view_offset: int) -> CostVolume:
    views = smooth_images(views)  # since shifts are integers, and disparities are not
    views -= views.mean()
    height, width = (length - length % PATCH_STRIDE for length in views.shape[2:])
    shifts, border = np.arange(-max_shift, max_shift + 1), max_shift // 2 + 1
    padding = [(0, 0), (0, 0), (border, border), (border, border)]
    means, squares = _compute_patch_means(views), _compute_patch_means(views * views)
    means, variances = (np.pad(values, padding, constant_values=np.nan) for values in (means, squares - means**2))
    views = np.pad(views, padding)

    def warp_corner(images: np.ndarray, corner: tuple[int, int], stride: int = PATCH_STRIDE) -> list[np.ndarray]:
        """Return, for each shift, the `corner` of `images` translated to the central view, at every `stride`."""
        origins = zip(*((border + shifts // 2 - shifts * index).tolist() for index in corner), strict=True)
        y, x = (length - stride // PATCH_STRIDE * stride for length in (height, width))
        return [images[corner][top : top + y : stride, left : left + x : stride] for top, left in origins]

    weights = np.full(PATCH_STRIDE, PATCH_SIZE**-2, np.float32)

    def sum_products(*pair: np.ndarray) -> np.ndarray:
        """Return each quarter patch's contribution to the mean of a * b."""
        row_sums = np.einsum("ijk,ijk->ik", *(view.reshape(-1, PATCH_STRIDE, width) for view in pair))
        return row_sums.reshape(-1, PATCH_STRIDE) @ weights

    # var(a - b) = var(a) + var(b) - 2 cov(a, b), so each shift needs only the sums of a * b.
    products, mean_products, variance_sums = [], [], []
    for first, second in (((0, 0), (1, 1)), ((0, 1), (1, 0))):
        products.append(list(map(sum_products, warp_corner(views, first, 1), warp_corner(views, second, 1))))
        mean_products.append(np.multiply(warp_corner(means, first), warp_corner(means, second)))
        variance_sums.append(np.add(warp_corner(variances, first), warp_corner(variances, second)))
    cells = np.add(products[0], products[1]).reshape(len(shifts), -1, width // PATCH_STRIDE)
    cells = cells[:, 1:] + cells[:, :-1]
    covariance, variance = cells[..., 1:] + cells[..., :-1] - np.add(*mean_products), np.add(*variance_sums)
    costs = np.fmin(1 - 2 * covariance / (variance + NOISE_VARIANCE), np.inf)  # fmin replaces NaN
    return CostVolume(shifts * pixel_size / max_view_offset, costs, variance / 4, pixel_size)


def _compute_patch_means(images: np.ndarray) -> np.ndarray:
    """Return the mean of the patch that starts at each pixel of `images`."""
    for _ in range(2):
        images = np.lib.stride_tricks.sliding_window_view(images, PATCH_SIZE, -2).sum(-1).swapaxes(-1, -2).copy()
    return images / PATCH_SIZE**2
