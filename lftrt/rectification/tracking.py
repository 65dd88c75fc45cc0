"""Finds the same scene points in every view of one frame.

SIFT aligns each view coarsely with a reference view, whatever the pointing error. Lucas-Kanade then tracks the
reference's corners to a fraction of a pixel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from runtime.errors import InputError
from runtime.image import to_float

SIFT_IMAGE_SIZE, SIFT_FEATURE_COUNT = 640, 1000  # pixels on the longer side; features per view
MAX_DISTANCE_RATIO = 0.8  # of a descriptor's nearest neighbor to its second nearest
RANSAC_THRESHOLD = 0.02  # of the longer side, which allows for parallax
MIN_MATCH_COUNT = 8
MAX_ROLL_DEGREES, MAX_SCALE_RATIO = 20, 1.25  # between two cameras
TRACKING_IMAGE_SIZE = 2048  # pixels on the longer side; larger views are downsampled
MAX_ROUND_TRIP_ERROR = 0.3  # pixels
MIN_CORRELATION = 0.85  # between a point's patches in two views; sensor noise has less
MIN_CAMERA_COUNT = 3  # that see a point; two would constrain only one of its coordinates
CLIPPED_LEVEL = 0.99  # of a channel's maximum in the view
TEXTURE_HINT = "capture a sharp, well-lit, static scene with irregular detail across the whole frame"


@dataclass(frozen=True)
class Tracks:
    """Scene points as the cameras see them. Cameras are in row-major order."""

    positions: np.ndarray  # [camera, point, xy], in pixels; NaN where the camera does not see the point
    colors: np.ndarray  # [camera, point, channel], the mean of the point's patch; NaN where unseen or clipped

    @classmethod
    def concatenate(cls, parts: Sequence[Tracks]) -> Tracks:
        return cls(np.hstack([part.positions for part in parts]), np.hstack([part.colors for part in parts]))


@dataclass(frozen=True)
class _Features:
    positions: np.ndarray  # [feature, xy], in the full-size view
    descriptors: Any


def format_cameras(indices: Sequence[int] | np.ndarray, grid: Sequence[int]) -> str:
    names = [f"row {index // grid[1] + 1}, column {index % grid[1] + 1}" for index in indices]
    listed = "; ".join(names[:3]) + (f"; and {len(names) - 3} more" if len(names) > 3 else "")
    return f"the camera{'s' if len(names) > 1 else ''} in {listed}"


def track_points(lightfield: np.ndarray, max_point_count: int) -> Tracks:
    """Track up to `max_point_count` points through `lightfield`. Raise if a camera cannot be matched."""
    grid, (height, width) = lightfield.shape[:2], lightfield.shape[2:4]
    views = [_downsample_image(view, TRACKING_IMAGE_SIZE) for row in lightfield for view in row]
    images = [_convert_to_gray(view) for view in views]
    reference, transforms = _align_views(images, grid)

    size = np.array(images[0].shape[::-1])
    window = int(np.clip(size.max() // 40, 9, 25)) | 1
    spacing = max(3, math.sqrt(size.prod() / max_point_count) / 2)
    corners = cv2.goodFeaturesToTrack(images[reference], max_point_count, 0.002, spacing, blockSize=window // 2 | 1)
    points = corners.reshape(-1, 2)
    positions = np.stack(
        [
            _track_view(images[reference], image, transform, points, window)
            for image, transform in zip(images, transforms, strict=True)
        ]
    )
    positions = positions[:, np.isfinite(positions[..., 0]).sum(0) >= MIN_CAMERA_COUNT]
    if not positions.size:
        raise InputError(f"the scene has too little texture: no point can be tracked; {TEXTURE_HINT}")
    colors = np.stack([_measure_colors(view, points, window) for view, points in zip(views, positions, strict=True)])
    return Tracks((positions + 0.5) * (width, height) / size - 0.5, colors)


def _downsample_image(image: np.ndarray, max_size: int) -> np.ndarray:
    image = image.astype(np.float32, copy=False) if image.dtype.kind == "f" else image
    factor = min(1, max_size / max(image.shape[:2]))
    return cv2.resize(image, [round(length * factor) for length in image.shape[1::-1]], interpolation=cv2.INTER_AREA)


def _convert_to_gray(view: np.ndarray) -> np.ndarray:
    """Return `view` as uint8 gray at full contrast, whatever its exposure and bit depth."""
    gray = to_float(view if view.ndim == 2 else cv2.cvtColor(view, cv2.COLOR_RGB2GRAY))
    low, high = np.quantile(gray[::2, ::2], [0.001, 0.999])
    return _round_to_uint8((gray - low) * (255 / max(high - low, 1e-6)))


def _round_to_uint8(image: np.ndarray) -> np.ndarray:
    return (image + 0.5).clip(0, 255).astype(np.uint8)


def _align_views(images: list[np.ndarray], grid: tuple[int, ...]) -> tuple[int, list[np.ndarray]]:
    """Return the index of the reference view, and the 2x3 similarity transform from it to each view."""
    features = [_detect_features(image) for image in images]
    threshold = RANSAC_THRESHOLD * max(images[0].shape)
    distances = np.hypot(*(np.indices(grid).reshape(2, -1).T - (np.array(grid) - 1) / 2).T)
    attempts = {}
    for reference in np.argsort(distances, kind="stable")[:2].tolist():  # the most central camera may be the dead one
        matches = [_match_features(features[reference], other, threshold) for other in features]
        transforms = [transform for transform in matches if transform is not None]
        if len(transforms) == len(images):
            _validate_transforms(transforms, reference, grid)
            return reference, transforms
        attempts[reference] = [index for index, transform in enumerate(matches) if transform is None]
    unmatched = min(attempts.values(), key=len)
    if len(unmatched) > len(images) / 2:
        raise InputError(
            f"the scene has too little texture, or the views do not overlap: {len(unmatched)} of {len(images)} views "
            f"have fewer than {MIN_MATCH_COUNT} matching features; {TEXTURE_HINT}"
        )
    raise InputError(
        f"fewer than {MIN_MATCH_COUNT} features of the other views are in {format_cameras(unmatched, grid)}; "
        f"check for a dead, covered, mirrored or defocused camera, or {TEXTURE_HINT}"
    )


def _detect_features(image: np.ndarray) -> _Features:
    thumbnail = _downsample_image(image, SIFT_IMAGE_SIZE)
    detector = cv2.SIFT.create(SIFT_FEATURE_COUNT, contrastThreshold=0.01)
    keypoints, descriptors = detector.detectAndCompute(thumbnail, None)
    positions = np.array([keypoint.pt for keypoint in keypoints]).reshape(-1, 2)
    return _Features(positions * max(image.shape) / max(thumbnail.shape), descriptors)


def _match_features(source: _Features, target: _Features, threshold: float) -> np.ndarray | None:
    """Return the similarity transform from `source` to `target`, or None if too few features agree on one."""
    if min(len(source.positions), len(target.positions)) < MIN_MATCH_COUNT:
        return None
    pairs = {  # keyed by the target, since many matches to one feature would all agree on a scale of 0
        best.trainIdx: best.queryIdx
        for best, second in cv2.BFMatcher().knnMatch(source.descriptors, target.descriptors, 2)
        if best.distance < MAX_DISTANCE_RATIO * second.distance
    }
    if len(pairs) < MIN_MATCH_COUNT:
        return None
    transform, is_inlier = cv2.estimateAffinePartial2D(
        source.positions[list(pairs.values())], target.positions[list(pairs)], ransacReprojThreshold=threshold
    )
    return transform if transform is not None and is_inlier.sum() >= max(MIN_MATCH_COUNT, len(pairs) / 4) else None


def _validate_transforms(transforms: list[np.ndarray], reference: int, grid: tuple[int, ...]) -> None:
    for index, transform in enumerate(transforms):
        roll, scale = math.degrees(math.atan2(transform[1, 0], transform[0, 0])), math.hypot(*transform[:, 0])
        if abs(roll) > MAX_ROLL_DEGREES or not 1 / MAX_SCALE_RATIO <= scale <= MAX_SCALE_RATIO:
            raise InputError(
                f"{format_cameras([index], grid)} is rotated by {abs(roll):.0f} degrees and scaled by {scale:.2f} "
                f"against {format_cameras([reference], grid)} (maximum {MAX_ROLL_DEGREES} degrees and "
                f"{MAX_SCALE_RATIO}); mount the cameras alike, or rotate and scale the images first"
            )


def _track_view(
    reference: np.ndarray, image: np.ndarray, transform: np.ndarray, points: np.ndarray, window: int
) -> np.ndarray:
    """Return the positions in `image` of the `points` of `reference`, or NaN for those that are lost."""
    size = reference.shape[::-1]
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    aligned = cv2.warpAffine(image, transform, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    aligned = _match_brightness(aligned, reference, 8 * window + 1)

    options: dict[str, Any] = {"winSize": (window, window), "maxLevel": 4}
    no_guess: Any = None
    forward, _, _ = cv2.calcOpticalFlowPyrLK(reference, aligned, points, no_guess, **options)
    backward, _, _ = cv2.calcOpticalFlowPyrLK(aligned, reference, forward, no_guess, **options)
    positions = forward @ transform[:, :2].T + transform[:, 2]

    first, second = _sample_patches(reference, points, window), _sample_patches(aligned, forward, window)
    first, second = first - first.mean(1, keepdims=True), second - second.mean(1, keepdims=True)
    is_tracked = (first * second).sum(1) > MIN_CORRELATION * np.sqrt((first**2).sum(1) * (second**2).sum(1))
    is_tracked &= np.linalg.norm(backward - points, axis=1) < MAX_ROUND_TRIP_ERROR
    for coordinates in (points, forward, positions):
        is_tracked &= ((coordinates > window / 2) & (coordinates < np.array(size) - 1 - window / 2)).all(1)
    return np.where(is_tracked[:, None], positions, np.nan)


def _match_brightness(image: np.ndarray, reference: np.ndarray, window: int) -> np.ndarray:
    """Give `image` the local mean of `reference`: Lucas-Kanade takes any difference in brightness for motion."""
    image_mean, reference_mean = (cv2.boxFilter(pixels, cv2.CV_32F, (window, window)) for pixels in (image, reference))
    return _round_to_uint8(image + reference_mean - image_mean)


def _sample_patches(image: np.ndarray, points: np.ndarray, window: int) -> np.ndarray:
    """Return [point, pixel] or [point, pixel, channel]: the `window` x `window` pixels around each of `points`."""
    offsets = np.indices((window, window)).reshape(2, -1).T - window // 2
    coordinates = (points[:, None] + offsets).astype(np.float32)
    return cv2.remap(image, coordinates[..., 0], coordinates[..., 1], cv2.INTER_LINEAR).astype(np.float32)


def _measure_colors(view: np.ndarray, points: np.ndarray, window: int) -> np.ndarray:
    patches = np.atleast_3d(_sample_patches(view, np.nan_to_num(points), window))
    is_usable = np.isfinite(points[:, :1]) & (patches.max(1) < CLIPPED_LEVEL * patches.max((0, 1)))
    means = patches.mean(1)
    return np.where(is_usable & (means > 0), means, np.nan)
