"""Estimates a rig from tracked points, and rejects one that the points do not determine or do not fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from runtime.errors import InputError
from runtime.rig import Camera, Lens, Rig

from .adjustment import GridModel, adjust_model, estimate_uncertainty
from .grid_check import compute_grid_offsets, validate_grid
from .tracking import TEXTURE_HINT, TRACKING_IMAGE_SIZE, Tracks, format_cameras

MIN_POINT_COUNT = 25  # in each camera
MAX_MEDIAN_ERROR, MAX_UNCERTAINTY = 0.5, 0.25  # pixels of the tracked images
# Distortion is kept if it lowers the median residual to this fraction, and by this many pixels.
MAX_DISTORTION_ERROR_RATIO, MIN_DISTORTION_IMPROVEMENT = 0.85, 0.01
DISPARITY_OUTLIER_FRACTION = 0.05  # of the points, at each end of the range
INLIER_THRESHOLD = 3.0  # in median residuals
UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-4)


@dataclass(frozen=True)
class RigEstimate:
    rig: Rig
    tracks: Tracks
    residuals_before: np.ndarray  # [camera, point, xy] in pixels, against a perfect grid; NaN where unseen
    residuals_after: np.ndarray
    uncertainty: float  # pixels, RMS over the frame
    disparity_range: tuple[float, float]  # pixels per view, after rectification
    is_order_settled: bool  # false if the points have too little parallax to show the view order


def estimate_rig(
    frames: Mapping[str, Tracks],
    shape: Sequence[int],
    lenses: Sequence[Lens] | None = None,
    transforms: Sequence[str] = (),
    check_order: bool = True,
) -> RigEstimate:
    """Fit a rig to the tracks of the named `frames`, which have `shape` after the view `transforms`.

    Without `lenses`, one for each camera, a shared radial distortion is estimated if it explains the points better.
    """
    grid, (height, width) = (shape[0], shape[1]), shape[2:4]
    tracks = Tracks.concatenate(list(frames.values()))
    point_counts = np.isfinite(tracks.positions[..., 0]).sum(1)
    if len(sparse := np.flatnonzero(point_counts < MIN_POINT_COUNT)):
        raise InputError(
            f"too little texture: {point_counts.min()} points were tracked in {format_cameras(sparse, grid)}, expected "
            f"at least {MIN_POINT_COUNT}; check the focus, and {TEXTURE_HINT}"
        )

    center, pixel_size = (np.array([width, height]) - 1) / 2, 2 / max(height, width)

    def create_model(positions: np.ndarray) -> GridModel:
        return GridModel.from_observations((positions - center) * pixel_size, compute_grid_offsets(grid), pixel_size)

    positions = _undistort_positions(tracks.positions, lenses) if lenses else tracks.positions
    model, has_distortion = adjust_model(create_model(positions), with_distortion=False), False
    if not lenses:
        distorted = adjust_model(model, with_distortion=True)
        error = model.compute_median_error()
        if distorted.compute_median_error() < min(
            MAX_DISTORTION_ERROR_RATIO * error, error - MIN_DISTORTION_IMPROVEMENT
        ):
            model, has_distortion = distorted, True

    is_order_settled = not check_order or validate_grid(model, grid, transforms, has_distortion)
    tracking_scale = max(1, max(height, width) / TRACKING_IMAGE_SIZE)
    errors = model.compute_errors()
    _validate_errors(errors, frames, grid, MAX_MEDIAN_ERROR * tracking_scale)
    uncertainty = estimate_uncertainty(model, center * pixel_size, with_distortion=has_distortion)
    if uncertainty > (limit := MAX_UNCERTAINTY * tracking_scale):
        raise InputError(
            f"too little texture: the {len(model.points)} tracked points determine the alignment only to "
            f"{uncertainty:.2f} px over the frame (maximum {limit:.2f}); add frames, or {TEXTURE_HINT}"
        )

    is_inlier = np.nanmean(errors, 0) <= INLIER_THRESHOLD * np.nanmedian(errors)
    low, high = np.quantile(model.points[is_inlier, 2], [DISPARITY_OUTLIER_FRACTION, 1 - DISPARITY_OUTLIER_FRACTION])
    to_pixels = np.array([[1 / pixel_size, 0, center[0]], [0, 1 / pixel_size, center[1]], [0, 0, 1]])
    homographies = _compute_homographies(model, (low + high) / 2, to_pixels)
    lenses = _create_lenses(model, to_pixels) if has_distortion else lenses
    camera_lenses: Sequence[Lens | None] = lenses or [None for _ in homographies]
    cameras = [
        Camera(homography=homography.tolist(), gain=gain.tolist(), lens=lens)
        for homography, gain, lens in zip(homographies, _estimate_gains(tracks.colors), camera_lenses, strict=True)
    ]
    half_range = float(high - low) / 2 / pixel_size
    return RigEstimate(
        rig=create_rig(cameras, grid, (height, width), transforms),
        tracks=tracks,
        residuals_before=create_model(tracks.positions).compute_residuals(),
        residuals_after=model.compute_residuals(),
        uncertainty=uncertainty,
        disparity_range=(-half_range, half_range),
        is_order_settled=is_order_settled,
    )


def create_rig(cameras: Sequence[Camera], grid: Sequence[int], size: tuple[int, int], transforms: Sequence[str]) -> Rig:
    rows = [cameras[start : start + grid[1]] for start in range(0, len(cameras), grid[1])]
    try:
        return Rig(size=size, cameras=rows, view_order=transforms)
    except InputError as error:
        raise InputError(f"the views overlap too little: {error}; point the cameras in one direction") from error


def _undistort_positions(positions: np.ndarray, lenses: Sequence[Lens]) -> np.ndarray:
    undistorted = positions.copy()
    for points, lens in zip(undistorted, lenses, strict=True):
        is_seen, matrix = np.isfinite(points[:, 0]), np.array(lens.camera_matrix)
        # OpenCV 4 and 5 name the function with termination criteria differently.
        undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)
        points[is_seen] = undistort(
            points[is_seen, None], matrix, np.array(lens.distortion), R=np.eye(3), P=matrix, criteria=UNDISTORT_CRITERIA
        ).reshape(-1, 2)
    return undistorted


def _validate_errors(errors: np.ndarray, frames: Mapping[str, Tracks], grid: Sequence[int], limit: float) -> None:
    """Raise if the median of `errors`, [camera, point], exceeds `limit` for any camera in any of `frames`."""
    ends = np.cumsum([tracks.positions.shape[1] for tracks in frames.values()])
    blocks = np.split(np.ma.masked_invalid(errors), ends[:-1], axis=1)
    medians = np.array([np.ma.median(block, axis=1).filled(0) for block in blocks])
    frame, camera = np.unravel_index(medians.argmax(), medians.shape)
    if medians.max() > limit:
        raise InputError(
            f"no rectification fits {list(frames)[frame]}: {format_cameras([int(camera)], grid)} keeps a median "
            f"residual of {medians.max():.2f} px (maximum {limit:.2f}); check that the cameras are synchronized, "
            "equally spaced along rows and columns, and did not move between frames, or pass their lenses with --opencv"
        )


def _compute_homographies(model: GridModel, center_disparity: float, to_pixels: np.ndarray) -> np.ndarray:
    """Return the homographies from undistorted to rectified pixels that bring `center_disparity` to 0."""
    shifts = np.tile(np.eye(3), (len(model.offsets), 1, 1))
    shifts[:, :2, 2] = center_disparity * model.offsets
    homographies = to_pixels @ np.linalg.inv(to_pixels @ model.homographies @ shifts)
    return homographies / homographies[:, 2:, 2:]


def _create_lenses(model: GridModel, to_pixels: np.ndarray) -> list[Lens]:
    return [
        Lens(camera_matrix=(to_pixels @ [[1, 0, x], [0, 1, y], [0, 0, 1]]).tolist(), distortion=[k1, k2, 0, 0])
        for k1, k2, x, y in model.distortions.tolist()
    ]


def _estimate_gains(colors: np.ndarray) -> np.ndarray:
    """Return [camera, RGB] from `colors`, [camera, point, channel], by median polish of their logarithms.

    The smallest gain is 1, so that a highlight that any camera clips is white in every view.
    """
    levels = np.ma.log(np.ma.masked_invalid(colors))
    sensitivities = np.zeros((len(levels), 1, levels.shape[2]))
    for _ in range(3):
        radiances = (levels - sensitivities).mean(0)
        is_bright = radiances >= np.ma.median(radiances, axis=0)  # noise and black levels bias dark points
        differences = np.ma.masked_where(~np.broadcast_to(is_bright.filled(False), levels.shape), levels - radiances)
        sensitivities = np.ma.median(differences, axis=1).filled(0)[:, None]
    return np.broadcast_to(np.exp(sensitivities.max() - sensitivities[:, 0]), (len(levels), 3))
