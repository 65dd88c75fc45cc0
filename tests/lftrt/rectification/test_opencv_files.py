"""`lftrt rectify --opencv`, on files that OpenCV wrote."""

import json

import cv2
import numpy as np
import pytest

from lftrt.cli.main import main
from lftrt.rectification.opencv_files import read_cameras
from runtime import InputError
from runtime.rig import Rig
from tests.support.camera_array import CameraArray

ARRAY = CameraArray(focal_length=250, max_degrees=2, distortion=(-0.2, 0.05, 0.003, -0.002, 0.01))
LENS = {"camera_matrix": ARRAY.matrix, "distortion_coefficients": np.array([ARRAY.distortion])}
SIZE = {"image_width": 200, "image_height": 160}
ROS_CAMERA_INFO = f"""image_width: 200
image_height: 160
camera_name: left
camera_matrix:
  rows: 3
  cols: 3
  data: {ARRAY.matrix.ravel().tolist()}
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: {list(ARRAY.distortion)}
"""


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_storage(name, **values):
    storage = cv2.FileStorage(name, cv2.FILE_STORAGE_WRITE)
    for key, value in values.items():
        storage.write(key, value)
    storage.release()
    return name


def write_posed_cameras():
    """Write a file for each camera, with its pose relative to the first, as cv2.stereoCalibrate returns it."""
    first_rotation, first_translation = ARRAY.get_pose(0)
    names = [write_storage("cam0.yml", **LENS, **SIZE)]
    for index in (1, 2, 3):
        rotation, translation = ARRAY.get_pose(index)
        rotation = rotation @ first_rotation.T
        translation = translation - rotation @ first_translation
        names.append(write_storage(f"cam{index}.yml", **LENS, **SIZE, R=rotation, T=translation[:, None]))
    return names


def test_reads_each_file_format(tmp_path):
    for suffix in ("yml", "xml", "json"):
        write_storage(f"storage.{suffix}", calibration_time="today", **LENS, **SIZE)
    np.savez("tutorial.npz", mtx=ARRAY.matrix, dist=ARRAY.distortion, rvecs=np.zeros((9, 3)))
    (tmp_path / "ros.yaml").write_text(ROS_CAMERA_INFO)
    (tmp_path / "windows.yaml").write_text((tmp_path / "storage.yml").read_text(), "utf-8-sig", newline="\r\n")
    (tmp_path / "lists.json").write_text(json.dumps({"K": ARRAY.matrix.tolist(), "distCoeffs": [ARRAY.distortion]}))
    cameras = read_cameras(sorted(tmp_path.iterdir()))
    assert len(cameras) == 7
    for camera in cameras:
        assert np.allclose(camera.lens.camera_matrix, ARRAY.matrix) and camera.lens.distortion == ARRAY.distortion
        assert camera.size == (None if camera.label.endswith(("npz", "lists.json")) else (160, 200))


def test_poses_rectify_exactly():
    assert main(["rectify", "--opencv", *write_posed_cameras(), "-o", "rig.json"]) == 0
    error, disparities = ARRAY.measure_rig(Rig.read("rig.json"))
    assert error < 0.001 and sorted(set(disparities.round(2))) == [-12, -10, -8]


def test_one_file_holds_numbered_cameras():
    values = {}
    for index in range(4):
        pose = {"rvec": ARRAY.rotation_vectors[index], "tvec": ARRAY.get_pose(index)[1]}
        values |= {f"{key}_{index + 8}": np.atleast_2d(value) for key, value in (LENS | pose).items()}
    assert main(["rectify", "--opencv", write_storage("all.xml", **SIZE, **values), "-o", "rig.json"]) == 0
    assert ARRAY.measure_rig(Rig.read("rig.json"))[0] < 0.001


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 3, 0, 1), (0, 1, 3, 2)])
def test_rejects_poses_in_wrong_order(order, capsys):
    names = write_posed_cameras()
    assert main(["rectify", "--opencv", *(names[index] for index in order), "-o", "rig.json"]) == 1
    assert "not an evenly spaced 2x2 grid" in capsys.readouterr().err


def test_frames_keep_imported_lens(capsys):
    np.save("frame.npy", ARRAY.render_frame())
    write_storage("vga.yml", **LENS, image_width=640, image_height=480)
    assert main(["rectify", "frame.npy", "--opencv", "vga.yml", "-o", "rig.json"]) == 1
    assert "vga.yml is for images of 480x640 pixels, expected 160x200" in capsys.readouterr().err

    assert main(["rectify", "frame.npy", "--opencv", write_storage("lens.yml", **LENS), "-o", "rig.json"]) == 0
    rig = Rig.read("rig.json")
    assert rig.cameras[1][1].lens.distortion == ARRAY.distortion and ARRAY.measure_rig(rig)[0] < 0.08


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ROS_CAMERA_INFO.replace("plumb_bob", "equidistant"), "fisheye"),
        (ROS_CAMERA_INFO.replace(", 0.01]", "]"), "4 distortion coefficients"),
        (ROS_CAMERA_INFO.replace("-0.2,", ".nan,"), "finite numbers"),
        (ROS_CAMERA_INFO.replace("camera_matrix", "intrinsics"), "no 3x3 camera matrix among its keys"),
        (ROS_CAMERA_INFO.partition("distortion_model")[0], "no distortion_coefficients"),
        (ROS_CAMERA_INFO.partition(", 99.5")[0], "corrupt"),
    ],
    ids=["fisheye", "ambiguous", "nan", "unknown-key", "no-distortion", "truncated"],
)
def test_rejects_invalid_file(tmp_path, text, expected):
    (tmp_path / "camera.yaml").write_text(text)
    with pytest.raises(InputError, match=expected):
        read_cameras([tmp_path / "camera.yaml"])
