"""`lftrt rectify` on frames, against the known geometry of a ray-cast camera array."""

import re

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lftrt.cli.main import main
from lftrt.rectification.estimation import estimate_rig
from lftrt.rectification.tracking import track_points
from runtime import InputError, read_lightfield, reorder_views, write_lightfield
from runtime.rig import Rig
from runtime.tiling.warp import rectify_views
from runtime.validation.view_order import check_view_order
from tests.support.camera_array import CameraArray, write_video
from tests.support.fake_networks import create_averaging_engine, create_upsampling_engine

ARRAY = CameraArray()


@pytest.fixture(scope="module")
def frame():
    return ARRAY.render_frame()


@pytest.fixture
def run_rectify(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command on arrays or paths, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        names = [f"frame_{i}.npy" if isinstance(item, np.ndarray) else item for i, item in enumerate(arguments)]
        for name, item in zip(names, arguments, strict=True):
            if isinstance(item, np.ndarray):
                np.save(name, item)
        had_rig = (tmp_path / "rig.json").exists()
        actual_status = main(["rectify", "-o", "rig.json", *names])
        output = "".join(capsys.readouterr())
        assert actual_status == status, output
        assert (tmp_path / "rig.json").exists() == (had_rig or status == 0)
        return output

    return run_command


def calibrate_rig(frame):
    return estimate_rig({"frame": track_points(frame, 500)}, frame.shape).rig


def get_gains(rig):
    return np.array([camera.gain for row in rig.cameras for camera in row])


@settings(max_examples=3)
@given(st.sampled_from([(2, 2), (2, 3), (3, 3)]), st.floats(600, 2000), st.integers(0, 1000))
def test_recovers_geometry_and_gains(grid, focal_length, seed):
    array = CameraArray(grid, (192, 256), focal_length, seed=seed)
    rig = calibrate_rig(array.render_frame())
    error, disparities = array.measure_rig(rig)
    assert error < 0.08
    assert (disparities.min(), disparities.max()) == pytest.approx((-2, 2), abs=0.5)  # -12 to -8 before centering
    combined_gains = get_gains(rig) * array.gains
    assert np.allclose(combined_gains, combined_gains.mean(0), rtol=0.01) and get_gains(rig).min() == 1
    assert all(camera.lens is None for row in rig.cameras for camera in row)


def test_recovers_radial_distortion():
    array = CameraArray(size=(240, 320), focal_length=300, max_degrees=2, distortion=(-0.2, 0.05, 0, 0, 0))
    rig = calibrate_rig(array.render_frame())
    assert array.measure_rig(rig)[0] < 0.08
    lens = rig.cameras[0][0].lens
    assert lens.distortion[0] * (300 / lens.camera_matrix[0][0]) ** 2 == pytest.approx(-0.2, abs=0.04)


@pytest.mark.parametrize(
    ("grid", "max_disparity", "create_engine"),
    [((2, 2), 9, create_averaging_engine), ((5, 5), 2, create_upsampling_engine)],
)
def test_engine_accepts_only_rectified_frame(grid, max_disparity, create_engine):
    array = CameraArray(grid, (128, 160), max_disparity=max_disparity)
    rig, other_scene = calibrate_rig(array.render_frame()), array.render_frame(scene_seed=1)
    options = {"tile": (64, 64)} if grid == (5, 5) else {}
    with pytest.raises(InputError, match="lftrt rectify"):
        create_engine(**options)(other_scene)
    create_engine(rig=rig, **options)(other_scene)


@pytest.mark.scenes
@pytest.mark.parametrize("name", ["kalantari_corners", "stanford_knights"])
def test_rectifies_real_scene(scenes, name):
    lightfield = read_lightfield(scenes / name)
    aligned = lightfield[:: len(lightfield) - 1, :: len(lightfield) - 1]
    array, raw = CameraArray(size=aligned.shape[2:4], focal_length=1000), np.empty_like(aligned)
    errors = [array.matrix @ array.get_pose(index)[0] @ np.linalg.inv(array.matrix) for index in range(4)]
    for index, view in enumerate(np.ndindex(2, 2)):
        warped = cv2.warpPerspective(aligned[view], errors[index], array.size[::-1], flags=cv2.INTER_LANCZOS4)
        raw[view] = (warped * array.gains[index]).clip(0, 255)
    rig = calibrate_rig(raw)
    assert array.measure_rig(rig)[0] < 0.2
    assert check_view_order(rectify_views(raw, rig))


def test_command_writes_rig_summary_and_drawing(run_rectify, frame, tmp_path):
    write_lightfield(tmp_path / "still", frame)
    output = run_rectify("still")
    before, after = (float(re.search(rf"{name} +median (\S+) px", output)[1]) for name in ("before", "after"))
    assert before > 2 and after < 0.1
    assert ARRAY.measure_rig(Rig.read("rig.json"))[0] < 0.08
    left, right = np.array_split(np.array(Image.open("rig_residuals.png")), 2, axis=1)
    red_counts, green_counts = (
        [(half == color).all(-1).sum() for half in (left, right)] for color in np.eye(3)[:2] * 255
    )
    assert red_counts[0] > 10 * red_counts[1] and green_counts[1] > 10 * green_counts[0]

    (tmp_path / "rig.json").write_text("edited")
    assert "--overwrite" in run_rectify("still", status=1) and (tmp_path / "rig.json").read_text() == "edited"
    run_rectify("still", "--overwrite")
    assert Rig.read("rig.json").grid == (2, 2)


@pytest.mark.parametrize(
    "convert",
    [lambda frame: frame[..., 1], lambda frame: frame.astype(np.uint16) * 4, lambda frame: frame / 255],
    ids=["gray", "10-bit", "float64"],
)
def test_accepts_any_pixel_format(run_rectify, frame, convert):
    run_rectify(convert(frame))
    rig = Rig.read("rig.json")
    assert ARRAY.measure_rig(rig)[0] < 0.08
    assert np.ptp(get_gains(rig)[:, 1] * ARRAY.gains[:, 1]) < 0.02


def test_reads_videos_and_skips_black_frames(run_rectify, frame, tmp_path):
    frames = np.array([0 * frame, frame, ARRAY.render_frame(scene_seed=1)]).reshape(3, 4, *frame.shape[2:])
    (tmp_path / "take").mkdir()
    for camera in range(4):
        write_video(f"take/cam{camera}.avi", frames[:, camera], "MJPG")
    output = run_rectify("take")
    assert "from 2 frames" in output and "Skipped take (frame_000000)" in output
    assert ARRAY.measure_rig(Rig.read("rig.json"))[0] < 0.08


@pytest.mark.parametrize("steps", [["swap-axes"], ["reverse-rows"], ["unsnake-rows"]])
def test_names_view_order_correction(run_rectify, frame, steps):
    shuffled = reorder_views(frame, steps)
    assert f"use --view-order {steps[0]}" in run_rectify(shuffled, status=1)
    run_rectify(shuffled, "--view-order", steps[0])
    rig = Rig.read("rig.json")
    assert list(rig.view_order) == steps and ARRAY.measure_rig(rig)[0] < 0.08


@pytest.mark.scenes
def test_names_correction_despite_subpixel_parallax(run_rectify, scenes):
    reversed_rows = read_lightfield(scenes / "bedroom_lowres")[::-1]
    assert "use --view-order reverse-rows" in run_rectify(reversed_rows, status=1)


def test_names_swapped_cameras(run_rectify):
    frame = CameraArray((3, 3)).render_frame()
    frame[0, [0, 1]] = frame[0, [1, 0]]
    assert "cameras in row 1, column 1; row 1, column 2 " in run_rectify(frame, status=1)


def test_rejects_unequal_baselines(run_rectify):
    array = CameraArray()
    array.centers[:, 0] *= 1.5
    assert "equal spacing along rows and columns" in run_rectify(array.render_frame(), status=1)


def test_flat_scene_is_rectified_with_warning(run_rectify):
    assert "too small to verify the view order" in run_rectify(ARRAY.render_frame(depths=[1.2]))
    assert ARRAY.measure_rig(Rig.read("rig.json"))[0] < 0.08


@pytest.mark.parametrize(
    ("position", "damage", "expected"),
    [
        ((0, 0), lambda view: 0, "camera in row 1, column 1; check for a dead"),
        ((1, 0), lambda view: np.random.default_rng(0).integers(0, 9, view.shape), "camera in row 2, column 1"),
        ((0, 1), lambda view: view[:, ::-1], "camera in row 1, column 2"),
        ((1, 1), lambda view: view[::-1, ::-1], "row 2, column 2 is rotated by 1"),
    ],
    ids=["black", "noise", "mirrored", "upside-down"],
)
def test_names_faulty_camera(run_rectify, frame, position, damage, expected):
    frame = frame.copy()
    frame[position] = damage(frame[position])
    assert expected in run_rectify(frame, status=1)


@pytest.mark.parametrize("textured_size", [0, 70])
def test_rejects_too_little_texture(run_rectify, textured_size):
    frame = CameraArray(size=(300, 400), max_degrees=0.2, max_disparity=3).render_frame()
    wall = np.random.default_rng(0).normal(115, 2, frame.shape).astype(np.uint8)
    wall[:, :, :textured_size, :textured_size] = frame[:, :, :textured_size, :textured_size]
    assert "too little texture" in run_rectify(wall, status=1)


def test_rejects_camera_that_moved_between_frames(run_rectify, frame):
    moved = frame.copy()
    moved[1, 1] = np.roll(moved[1, 1], (3, -3), (0, 1))
    assert "frame_2.npy" in run_rectify(frame, frame, moved, status=1).splitlines()[-1]


def test_rejects_invalid_inputs(run_rectify, frame):
    assert "nothing to calibrate from" in run_rectify(status=1)
    assert "omit --view-order" in run_rectify(frame, "--view-order", "swap-axes", status=1)
    assert "does not exist" in run_rectify("missing", status=1)
    assert "pass frames of one rig" in run_rectify(frame, frame[:, :, :100], status=1)
    assert "at least 48 on each side" in run_rectify(frame[:, :, :40], status=1)
    assert "expected a .json file" in run_rectify(frame, "-o", "frame_0.npy", "--overwrite", status=1)
