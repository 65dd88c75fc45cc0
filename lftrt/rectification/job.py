"""`lftrt rectify`, from its inputs to the rig file, the drawing and the summary."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.io.atomic_write import OutputWriter
from runtime.io.axes import infer_grid
from runtime.io.common import format_shape
from runtime.rig import Rig
from runtime.tiling.warp import rectify_views
from runtime.validation.view_order import reorder_views

from ..inputs import ReadOptions
from .drawing import describe_residuals, draw_residuals
from .estimation import create_rig, estimate_rig
from .frames import FrameSelection, validate_grid_size
from .opencv_files import CalibratedCamera, read_cameras, rectify_poses, validate_view_size

log = logging.getLogger("lftrt")

Summary = dict[str, str]


def calibrate_from_frames(
    paths: Sequence[Path],
    output: Path,
    options: ReadOptions,
    *,
    frame_count: int,
    color_matrix: str | None = None,
    opencv_files: Sequence[Path] = (),
    overwrite: bool = False,
) -> Summary:
    """Write the rig of up to `frame_count` frames of each of `paths`. `opencv_files` supply only the lenses."""
    drawing_path = output.with_name(f"{output.stem}_residuals.png")
    selection = FrameSelection(paths, options, frame_count, color_matrix)
    writer = OutputWriter([*selection.list_files(), *opencv_files], overwrite=overwrite)
    for path in (output, drawing_path):
        writer.check_file(path)
    calibrated = read_cameras(opencv_files)

    frames = selection.track_frames()
    shape, lenses = frames.example.shape, None
    if calibrated:
        validate_view_size(calibrated, shape[2:4])
        file_grid = reorder_views(np.empty(shape[:2]), reversed(options.transforms)).shape
        calibrated *= shape[0] * shape[1] if len(calibrated) == 1 else 1
        lenses = [camera.lens for camera in _reorder_cameras(calibrated, file_grid, options.transforms).flat]
    estimate = estimate_rig(frames.tracks, shape, lenses, options.transforms, check_order=options.validate_grid)
    if not estimate.is_order_settled:  # block matching resolves less parallax, but needs rectified views
        rectified = reorder_views(rectify_views(frames.example, estimate.rig), reversed(options.transforms))
        if not options.validate_order(rectified, next(iter(frames.tracks))):
            log.warning("The parallax is too small to verify the view order; add a frame with near and far objects")

    with writer.stage_output(output) as staged_rig, writer.stage_output(drawing_path) as staged_drawing:
        estimate.rig.write(staged_rig)
        draw_residuals(estimate, frames.example).save(staged_drawing, compress_level=1)

    gains = np.array([[camera.gain for camera in row] for row in estimate.rig.cameras])
    lens, used_count = estimate.rig.cameras[0][0].lens, len(frames.tracks)
    distortion = "radial, k1 = {:.4f}, k2 = {:.4f}".format(*lens.distortion) if lens else "none that the frames show"
    return {
        **_describe_rig(estimate.rig, output),
        "points": f"{estimate.tracks.positions.shape[1]}, from {used_count} frame{'s' * (used_count > 1)}",
        "before": describe_residuals(estimate.residuals_before),
        "after": describe_residuals(estimate.residuals_after),
        "uncertainty": f"{estimate.uncertainty:.2f} px over the whole frame",
        "distortion": "from the OpenCV files" if lenses else distortion,
        "gain": f"{gains.min():.2f} to {gains.max():.2f}",
        "disparity": "{:.1f} to {:.1f} px per view".format(*estimate.disparity_range),
        "drawing": str(drawing_path),
    }


def convert_opencv_files(paths: Sequence[Path], output: Path, options: ReadOptions, *, overwrite: bool) -> Summary:
    """Write the rig that the lenses and poses in `paths` describe."""
    writer = OutputWriter(paths, overwrite=overwrite)
    writer.check_file(output)
    calibrated = read_cameras(paths)
    ordered = _reorder_cameras(calibrated, infer_grid(len(calibrated), "--opencv", options), options.transforms)
    validate_grid_size(ordered.shape, "--opencv")
    cameras, position_error = rectify_poses(list(ordered.flat), ordered.shape)
    if not (size := calibrated[0].size):
        raise InputError(
            f"{calibrated[0].label} has no image_width and image_height; add them, or pass frames as INPUT"
        )
    validate_view_size(calibrated, size)
    rig = create_rig(cameras, ordered.shape, size, options.transforms)
    with writer.stage_output(output) as staged_rig:
        rig.write(staged_rig)
    return {
        **_describe_rig(rig, output),
        "positions": f"within {position_error:.3f} views of an evenly spaced grid",
        "residual": "not measured; pass frames as INPUT to measure it, match the gains and center the disparity",
    }


def _reorder_cameras(cameras: Sequence[CalibratedCamera], grid: Sequence[int], transforms: Sequence[str]) -> np.ndarray:
    if len(cameras) != grid[0] * grid[1]:
        raise InputError(
            f"the --opencv files have {len(cameras)} cameras, but the rig has {format_shape(tuple(grid))}; "
            "pass one for each camera, in the order of the views"
        )
    return reorder_views(np.array(cameras, object).reshape(grid), transforms)


def _describe_rig(rig: Rig, path: Path) -> Summary:
    return {"rig": f"{path}: {format_shape(rig.grid)} cameras of {format_shape(rig.size)} pixels"}
