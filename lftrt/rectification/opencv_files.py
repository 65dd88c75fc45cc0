"""Imports OpenCV's calibration files, and rectifies a rig from the poses in them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.transform import Rotation

from runtime.errors import InputError
from runtime.io.common import format_shape, wrap_decoder_errors
from runtime.rig import Camera, Lens

from .grid_check import compute_grid_offsets
from .tracking import format_cameras

MAX_FILE_BYTES = 2**26
# OpenCV defines no keys. These are those of its samples and tutorials and of ROS, in lower case without punctuation.
FIELD_KEYS = {
    "camera_matrix": ("cameramatrix", "intrinsicmatrix", "k", "m", "mtx"),
    "distortion": ("distortioncoefficients", "distcoeffs", "distortion", "dist", "d"),
    "rotation": ("r", "rvec", "rotation", "rotationmatrix"),
    "translation": ("t", "tvec", "translation", "translationvector"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "size": ("imagesize",),
    "is_fisheye": ("fisheyemodel",),
}
KEY_PATTERN = re.compile(r"([a-z]+)(\d*)")
MAX_POSITION_ERROR = 0.05  # in views

Fields = dict[str, np.ndarray]


@dataclass(frozen=True)
class CalibratedCamera:
    label: str
    lens: Lens
    size: tuple[int, int] | None  # (H, W)
    rotation: np.ndarray | None  # a point X is at `rotation` @ X + `translation` in the camera's coordinates
    translation: np.ndarray | None


def read_cameras(paths: Sequence[Path]) -> list[CalibratedCamera]:
    """Read the cameras in `paths`, in order. Keys that end in a number, as M1 and M2 do, are of separate cameras."""
    cameras = []
    for path in paths:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} has over {MAX_FILE_BYTES} bytes; pass calibration files to --opencv")
        with wrap_decoder_errors(path):
            arrays = _read_arrays(path)
        fields_by_number: dict[int, Fields] = defaultdict(dict)
        for key, array in arrays.items():
            if parsed := _parse_key(key):
                fields_by_number[parsed[1]][parsed[0]] = array
        numbered = {number: fields for number, fields in fields_by_number.items() if "camera_matrix" in fields}
        if not any(fields["camera_matrix"].size == 9 for fields in numbered.values()):
            raise InputError(
                f"{path} has no 3x3 camera matrix among its keys ({', '.join(arrays) or 'none'}); "
                "name it camera_matrix, and the coefficients distortion_coefficients"
            )
        shared = {
            field: array for field, array in fields_by_number[-1].items() if field not in ("rotation", "translation")
        }
        for number, fields in sorted(numbered.items()):
            cameras.append(_parse_camera(shared | fields, str(path) if number < 0 else f"camera {number} of {path}"))
    return cameras


def _read_arrays(path: Path) -> Fields:
    """Return the numbers and matrices at the top level of a FileStorage or .npz file."""
    if path.suffix.lower() == ".npz":
        with np.load(path) as archive:
            return {key: archive[key].astype(float) for key in archive if _parse_key(key)}
    text = path.read_text("utf-8-sig").lstrip()
    if not text.startswith(("%YAML", "<", "{")):  # plain YAML, as ROS writes it
        text = f"%YAML:1.0\n{text}"
    storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    nodes = {key: storage.getNode(key) for key in storage.root().keys()}  # noqa: SIM118
    arrays = {key: np.array(numbers) for key, node in nodes.items() if (numbers := _read_numbers(node))}
    if "distortion_model" in nodes and nodes["distortion_model"].string() in ("equidistant", "fisheye"):
        arrays["fisheye_model"] = np.ones(1)
    return arrays


def _parse_key(key: str) -> tuple[str, int] | None:
    """Return the field that `key` names, and its camera's number or -1."""
    if not (match := KEY_PATTERN.fullmatch(re.sub(r"[\W_]", "", key.lower()))):
        return None
    return next(((field, int(match[2] or -1)) for field, keys in FIELD_KEYS.items() if match[1] in keys), None)


def _read_numbers(node: cv2.FileNode) -> list[float]:
    """Flatten a scalar, a nested list, or a matrix with `data`."""
    if node.isMap():
        return _read_numbers(node.getNode("data"))
    if node.isSeq():
        return [number for index in range(node.size()) for number in _read_numbers(node.at(index))]
    return [node.real()] if node.isInt() or node.isReal() else []


def _parse_camera(fields: Fields, label: str) -> CalibratedCamera:
    def get_field(name: str, *sizes: int) -> np.ndarray | None:
        if name in fields and (fields[name].size not in sizes or not np.isfinite(fields[name]).all()):
            expected = " or ".join(map(str, sizes))
            raise InputError(f"the {name} in {label} is {fields[name].tolist()}, expected {expected} finite numbers")
        return fields[name].ravel() if name in fields else None

    matrix, distortion = get_field("camera_matrix", 9), get_field("distortion", 4, 5, 8, 12, 14)
    if matrix is None or distortion is None:
        raise InputError(f"{label} has no distortion_coefficients; add them, as five zeros for an ideal lens")
    if fields.get("is_fisheye", np.zeros(1)).any() or distortion[8:].any():
        raise InputError(
            f"{label} has a fisheye, thin-prism or tilted lens model; calibrate with k1 to k6, p1 and p2 only, or "
            "undistort the frames first"
        )
    if distortion.size == 4 and distortion.any():
        raise InputError(
            f"{label} has 4 distortion coefficients, as cv2.fisheye writes them, which is not supported; "
            "if they are k1, k2, p1 and p2, append a 0"
        )
    try:
        lens = Lens(camera_matrix=matrix.reshape(3, 3).tolist(), distortion=distortion[:8].tolist())
    except InputError as error:
        raise InputError(f"{label}: {error}") from error

    width, height, size = get_field("width", 1), get_field("height", 1), get_field("size", 2)
    if width is not None and height is not None:
        size = np.concatenate([width, height])
    rotation = get_field("rotation", 3, 9)
    if rotation is not None:
        rotation = Rotation.from_rotvec(rotation).as_matrix() if rotation.size == 3 else rotation.reshape(3, 3)
        if (
            not np.allclose(np.cross(rotation, np.roll(rotation, -1, 0)), np.roll(rotation, 1, 0), atol=1e-3)
            or not rotation.any()
        ):
            raise InputError(f"the rotation in {label} is {rotation.tolist()}, expected a rotation matrix or vector")
    view_size = None if size is None else (int(size[1]), int(size[0]))
    return CalibratedCamera(label, lens, view_size, rotation, get_field("translation", 3))


def validate_view_size(cameras: Sequence[CalibratedCamera], size: tuple[int, ...]) -> None:
    """Raise unless `cameras` were calibrated at `size`. If a file omits it, the principal point must be central."""
    for camera in cameras:
        principal_point = np.array(camera.lens.camera_matrix)[1::-1, 2]
        if camera.size not in (None, size) or (
            camera.size is None and np.abs(principal_point / size - 0.5).max() > 0.12
        ):
            actual = format_shape(camera.size or tuple((2 * principal_point).astype(int).tolist()))
            raise InputError(
                f"{camera.label} is for images of {'' if camera.size else 'about '}{actual} pixels, expected "
                f"{format_shape(size)}; calibrate at that resolution, and store image_width and image_height"
            )


def rectify_poses(cameras: Sequence[CalibratedCamera], grid: tuple[int, int]) -> tuple[list[Camera], float]:
    """Turn all `cameras` to face along the normal of their grid. Also return the largest position error, in views."""
    unposed = [camera.label for camera in cameras if camera.rotation is None or camera.translation is None]
    if len(unposed) > 1:  # the poses may be relative to one camera
        raise InputError(f"{unposed[1]} has no R and T; add them, or pass frames as INPUT to estimate the poses from")
    rotations = np.array([np.eye(3) if camera.rotation is None else camera.rotation for camera in cameras])
    translations = np.array([np.zeros(3) if camera.translation is None else camera.translation for camera in cameras])
    centers = -np.einsum("cji,cj->ci", rotations, translations)
    centers -= centers.mean(0)

    # Either sign of the baseline is a consistent grid. The right one has image axes like those of the cameras.
    expected = np.pad(compute_grid_offsets(grid), [(0, 0), (0, 1)])
    expected *= np.copysign(1, np.vdot(expected, centers @ rotations[0].T))
    baseline = np.linalg.norm(centers) / np.linalg.norm(expected)
    if not baseline:
        raise InputError("all cameras have the same position; check T, or pass frames as INPUT")
    to_rectified = orthogonal_procrustes(centers, expected)[0].T
    to_rectified[2] = np.cross(to_rectified[0], to_rectified[1])  # a plane leaves the sign of its normal open
    errors = np.linalg.norm(centers @ to_rectified.T / baseline - expected, axis=1)
    angles = np.degrees(Rotation.from_matrix(to_rectified @ rotations.swapaxes(1, 2)).magnitude())
    if errors.max() > MAX_POSITION_ERROR or angles.max() > 45:
        raise InputError(
            f"by R and T, the cameras are not an evenly spaced {format_shape(grid)} grid in row-major order: "
            f"{format_cameras([int(errors.argmax())], grid)} is {errors.max():.2f} views from its position (maximum "
            f"{MAX_POSITION_ERROR}), and the images are turned by {angles.max():.0f} degrees; check the order of the "
            "files, and that R and T map common coordinates to each camera's"
        )

    matrices = np.array([camera.lens.camera_matrix for camera in cameras])
    focal_length, (center_x, center_y) = matrices[:, [0, 1], [0, 1]].mean(), matrices[:, :2, 2].mean(0)
    common_matrix = np.array([[focal_length, 0, center_x], [0, focal_length, center_y], [0, 0, 1]])
    homographies = common_matrix @ to_rectified @ np.linalg.inv(matrices @ rotations)
    rectified = [
        Camera(homography=(homography / homography[2, 2]).tolist(), gain=(1, 1, 1), lens=camera.lens)
        for homography, camera in zip(homographies, cameras, strict=True)
    ]
    return rectified, float(errors.max())
