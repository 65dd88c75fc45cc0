"""The schema of rig.json: the geometry and gain of each camera in a rig. The conventions are OpenCV's.

Dataclass field names are the JSON keys, so renaming a field changes the file format.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError
from .manifest import VersionedJson
from .validation.view_order import VIEW_TRANSFORMS, reorder_views

MAX_FILE_BYTES = 2**24
MAX_CAMERA_COUNT = 1024
MAX_VIEW_LENGTH = 2**15  # FP32 coordinates resolve 1/500 pixel up to here
MAX_GAIN = 16
MIN_COVERAGE = 0.5  # the fraction of the rectified view that each camera must see
COVERAGE_SAMPLE_COUNT = 16  # along each axis
RECTIFY_HINT = "create it with `lftrt rectify INPUT -o rig.json`"

Matrix = Sequence[Sequence[float]]


@dataclass(frozen=True, kw_only=True)
class Lens:
    camera_matrix: Matrix  # [[fx, skew, cx], [0, fy, cy], [0, 0, 1]]
    distortion: Sequence[float]  # k1, k2, p1, p2[, k3[, k4, k5, k6]]

    def __post_init__(self) -> None:
        matrix = _freeze_field(self, "camera_matrix", [(3, 3)])
        _freeze_field(self, "distortion", [(4,), (5,), (8,)])
        if min(matrix[0, 0], matrix[1, 1]) <= 0 or matrix[1, 0] or matrix[2].tolist() != [0, 0, 1]:
            raise InputError(f"`camera_matrix` is {matrix.tolist()}, expected [[fx, s, cx], [0, fy, cy], [0, 0, 1]]")


@dataclass(frozen=True, kw_only=True)
class Camera:
    """No field has a default, so that a misspelled key in a file is an error."""

    homography: Matrix  # from undistorted to rectified (x, y, 1); pixel centers have integer coordinates
    gain: Sequence[float]  # multiplies the stored R, G and B
    lens: Lens | None

    def __post_init__(self) -> None:
        homography, gain = _freeze_field(self, "homography", [(3, 3)]), _freeze_field(self, "gain", [(3,)])
        if np.linalg.matrix_rank(homography) < 3:
            raise InputError(f"`homography` is {homography.tolist()}, expected an invertible matrix")
        if not 1 / MAX_GAIN <= gain.min() <= gain.max() <= MAX_GAIN:
            raise InputError(f"`gain` is {gain.tolist()}, expected values from 1/{MAX_GAIN} to {MAX_GAIN}")

    @cached_property
    def coefficients(self) -> list[float]:
        """The 3x3 matrix from rectified pixels to rays, 8 distortion coefficients, and 2 rows of the camera matrix."""
        matrix = np.array(self.lens.camera_matrix) if self.lens else np.eye(3)
        distortion = [*(self.lens.distortion if self.lens else ()), *[0.0] * 8][:8]
        to_ray = np.linalg.inv(self.homography @ matrix)
        return [*(to_ray / np.abs(to_ray).max()).ravel().tolist(), *distortion, *matrix[:2].ravel().tolist()]

    def project(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (x, y) in this camera's raw image of the rectified coordinates `x` and `y`."""
        *m, k1, k2, p1, p2, k3, k4, k5, k6, fx, skew, cx, _, fy, cy = self.coefficients
        w = m[6] * x + m[7] * y + m[8]
        x, y = (m[0] * x + m[1] * y + m[2]) / w, (m[3] * x + m[4] * y + m[5]) / w
        if not self.lens:
            return x, y
        r2 = x * x + y * y
        radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
        x, y = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y
        return fx * x + skew * y + cx, fy * y + cy


@dataclass(frozen=True, kw_only=True)
class Rig:
    size: tuple[int, int]  # (H, W) of the raw views, and of the rectified ones
    cameras: Sequence[Sequence[Camera]]  # [U][V], in the view order that `Engine` takes
    view_order: Sequence[str] = ()  # the `reorder_views` steps from the calibration files' order to that order

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", tuple(map(int, self.size)))
        object.__setattr__(self, "cameras", tuple(map(tuple, self.cameras)))
        object.__setattr__(self, "view_order", tuple(self.view_order))
        if len(self.size) != 2 or not 1 <= min(self.size) <= max(self.size) <= MAX_VIEW_LENGTH:
            raise InputError(f"`size` is {list(self.size)}, expected a height and a width of 1 to {MAX_VIEW_LENGTH}")
        lengths = [len(row) for row in self.cameras]
        if len(set(lengths)) != 1 or not 1 <= sum(lengths) <= MAX_CAMERA_COUNT:
            raise InputError(f"`cameras` has rows of {lengths}, expected equal rows, 1 to {MAX_CAMERA_COUNT} in all")
        if unknown := [name for name in self.view_order if name not in VIEW_TRANSFORMS]:
            raise InputError(f"`view_order` has '{unknown[0]}', expected any of {', '.join(VIEW_TRANSFORMS)}")
        y, x = np.meshgrid(*(np.linspace(0, length - 1, COVERAGE_SAMPLE_COUNT) for length in self.size))
        for row, column in np.ndindex(self.grid):
            with np.errstate(all="ignore"):
                coverage = self.contains_points(*self.cameras[row][column].project(x, y)).mean()
            if coverage < MIN_COVERAGE:
                raise InputError(
                    f"`cameras[{row}][{column}]` sees {coverage:.0%} of the rectified view, "
                    f"expected {MIN_COVERAGE:.0%} or more"
                )

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.cameras), len(self.cameras[0])

    @cached_property
    def median_gain(self) -> float:
        return float(np.median([camera.gain for row in self.cameras for camera in row]))

    @property
    def file_indices(self) -> np.ndarray:
        """The grid of views as the calibration files had it, with each one's row-major index in `cameras`."""
        return reorder_views(np.arange(np.prod(self.grid)).reshape(self.grid), self.view_order[::-1])

    def contains_points(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return whether each raw coordinate is on the sensor."""
        height, width = self.size
        return (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)

    def check_frame_shape(self, shape: Sequence[int], label: object = "the frame") -> None:
        """Raise unless `shape`, (U, V, H, W, ...), has this rig's grid and view size."""
        if tuple(shape[:4]) != (*self.grid, *self.size):
            template = "{}x{} views of {}x{} pixels"
            raise InputError(
                f"{label} has {template.format(*shape[:4])}, but the rig has {template.format(*self.grid, *self.size)}"
                "; pass uncropped frames from that rig, or run `lftrt rectify` on frames like this one"
            )

    def select_cameras(self, indices: np.ndarray) -> "Rig":
        """Return the rig whose grid is the 2-D array `indices`, which numbers this rig's cameras in row-major order."""
        cameras = [camera for row in self.cameras for camera in row]
        return replace(self, cameras=[[cameras[index] for index in row] for row in indices], view_order=())

    def write(self, path: str | os.PathLike[str]) -> None:
        _RIG_JSON.write(Path(path), self)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Rig":
        path = Path(path)
        try:
            if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
                raise InputError(f"{path} has {byte_count} bytes, too many for a rig file; {RECTIFY_HINT}")
            return _RIG_JSON.read(path, RECTIFY_HINT)
        except OSError as error:
            raise InputError(f"the rig file {path} cannot be read ({error.strerror}); {RECTIFY_HINT}") from error


def _freeze_field(record: Any, name: str, shapes: list[tuple[int, ...]]) -> np.ndarray:
    """Validate the numeric field `name`, store it as tuples so that `record` is hashable, and return it as an array."""
    values = np.array(getattr(record, name), object)
    if values.shape not in shapes or not np.isfinite(values := values.astype(float)).all():
        sizes = " or ".join("x".join(map(str, shape)) for shape in shapes)
        raise InputError(f"`{name}` is {values.tolist()}, expected {sizes} finite numbers")
    object.__setattr__(record, name, tuple(map(tuple, values.tolist()) if values.ndim == 2 else values.tolist()))
    return values


_RIG_JSON = VersionedJson(Rig, format=1, error_type=InputError)
