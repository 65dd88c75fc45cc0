"""Validates the view order of an unrectified rig, from the camera positions that the parallax shows."""

import itertools
from collections.abc import Sequence

import numpy as np

from runtime.errors import InputError
from runtime.validation.view_order import describe_order_errors, reorder_views

from .adjustment import GridModel, adjust_model
from .tracking import format_cameras

MIN_POINT_COUNT = 20  # that every camera sees
MAX_SPACING_ERROR, MAX_ORDER_ERROR = 0.08, 0.25  # in views; beyond the second, a camera is in another position
MAX_ERROR_RATIO = 0.6  # the worst camera's residual at the measured positions, over that on the grid
MAX_CORRECTED_ERROR_RATIO = 1 / 3  # the position errors after a correction of the order, over those before it
MIN_SIGNIFICANT_ERROR = 0.03  # pixels
CORRECTIONS = [
    [name for name in names if name]
    for names in itertools.product(("", "unsnake-rows", "unsnake-columns"), ("", "swap-axes"), ("", "reverse-rows"))
]


def compute_grid_offsets(grid: Sequence[int]) -> np.ndarray:
    """Return the position of each camera relative to the center of `grid`: [camera, xy], in views."""
    return (np.indices(grid).reshape(2, -1).T - (np.array(grid) - 1) / 2)[:, ::-1]


def validate_grid(model: GridModel, grid: tuple[int, int], transforms: Sequence[str], with_distortion: bool) -> bool:
    """Raise if the cameras of `model` are not on `grid`, in order. Return False if the parallax is inconclusive.

    `transforms` are those that were already applied to the files' view order.
    """
    if (measured := _measure_offsets(model.observations)) is None:
        return False
    position_errors = _compute_position_errors(measured, model.offsets)
    if position_errors.max() < MAX_SPACING_ERROR:
        return True
    is_in_order = bool(position_errors.max() < MAX_ORDER_ERROR)
    measured *= np.linalg.norm(model.offsets)
    alternative = GridModel.from_observations(model.observations, measured, model.pixel_size)
    alternative = adjust_model(alternative, with_distortion=with_distortion)
    grid_error, measured_error = (np.nanmedian(fit.compute_errors(), 1).max() for fit in (model, alternative))
    if max(measured_error, MIN_SIGNIFICANT_ERROR) > MAX_ERROR_RATIO * grid_error:
        return is_in_order

    in_file_order = reorder_views(measured.reshape(*grid, 2), reversed(transforms))
    for correction in CORRECTIONS:
        ordered = reorder_views(in_file_order, correction)
        errors = _compute_position_errors(ordered.reshape(-1, 2), compute_grid_offsets(ordered.shape[:2]))
        if np.linalg.norm(errors) > MAX_CORRECTED_ERROR_RATIO * np.linalg.norm(position_errors):
            continue
        if not correction:
            raise InputError("by the parallax, the views were already in order; omit --view-order")
        raise InputError(f"{describe_order_errors(correction)}; use --view-order {','.join(correction)}")
    misplaced = np.flatnonzero(position_errors >= position_errors.max() / 2)
    raise InputError(
        f"by the parallax, the views are not an evenly spaced {grid[0]}x{grid[1]} grid: the position of "
        f"{format_cameras(misplaced, grid)} is off by up to {position_errors.max():.2f} views; "
        "check for swapped or duplicated cameras, and for equal spacing along rows and columns"
    )


def _measure_offsets(observations: np.ndarray) -> np.ndarray | None:
    """Return the camera positions, [camera, xy], up to a common factor.

    Pointing errors move the points by a field that is nearly quadratic. What remains is the product of each camera's
    position and each point's disparity, a matrix of rank 1.
    """
    complete = observations[:, np.isfinite(observations).all((0, 2))]
    if complete.shape[1] < MIN_POINT_COUNT:
        return None
    x, y = (centers := complete.mean(0)).T
    basis = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], 1)
    shifts = (complete - centers).swapaxes(0, 1).reshape(len(x), -1)
    weights = np.ones((len(x), 1))
    for _ in range(3):  # limits the influence of each point, which may be an outlier
        parallax = shifts - basis @ np.linalg.lstsq(basis * weights, shifts * weights, rcond=None)[0]
        lengths = np.linalg.norm(parallax, axis=1, keepdims=True) + 1e-12
        weights = np.minimum(1, np.quantile(lengths, 0.75) / lengths)
    return np.linalg.svd(parallax * weights, full_matrices=False)[2][0].reshape(-1, 2)


def _compute_position_errors(measured: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each camera's distance from its `expected` position in views, with `measured` scaled to the same size."""
    scale = np.copysign(np.linalg.norm(expected) / np.linalg.norm(measured), np.vdot(measured, expected))
    return np.linalg.norm(measured * scale - expected, axis=1)
