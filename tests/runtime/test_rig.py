"""rig.json, and rectification compared with OpenCV."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import Engine, InputError, Rig
from runtime.rig import Camera
from runtime.tiling.warp import RectifiedViews, rectify_views
from tests.support.fake_networks import create_averaging_engine, create_upsampling_engine, render_textured_surface
from tests.support.rigs import capture_raw_views, create_random_rig

SIZE, MARGIN = (64, 80), 16
DISTORTION = (-0.3, 0.1, 0.004, -0.003, 0.05, 0.02, -0.03, 0.01)
FORMAT_1 = """{"format": 1, "size": [4, 6], "view_order": ["swap-axes"], "cameras": [[
  {"homography": [[1, 0, 1], [0, 1, 0], [0, 0, 1]], "gain": [1, 2, 3], "lens": null},
  {"homography": [[1, 0, 0], [0, 1, 0], [0, 0, 1]], "gain": [1, 1, 1],
   "lens": {"camera_matrix": [[9, 0, 3], [0, 9, 2], [0, 0, 1]], "distortion": [0, 0, 0, 0, 0]}}]]}"""


def render_scene(disparity, views, size=SIZE, margin=MARGIN):
    size = [length + 2 * margin for length in size]
    planes = [render_textured_surface(disparity, size, views, seed) for seed in range(3)]
    return np.rint(np.stack(planes, -1) * 200 + 40).astype(np.uint8)


def crop_margin(views):
    return views[:, :, MARGIN:-MARGIN, MARGIN:-MARGIN]


def compute_max_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.abs(actual.astype(float) - expected).max()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_reads_and_round_trips(tmp_path, encoding):
    (tmp_path / "rig.json").write_text(FORMAT_1, encoding, newline="\r\n")
    rig = Rig.read(tmp_path / "rig.json")
    frame = np.random.default_rng(0).integers(0, 80, (1, 2, 4, 6, 3), np.uint8)
    rectified = rectify_views(frame, rig)
    assert np.array_equal(rectified[0, 0, :, 1:], frame[0, 0, :, :-1] * [1, 2, 3])
    assert np.array_equal(rectified[0, 0, :, 0], frame[0, 1, :, 0]) and np.array_equal(rectified[0, 1], frame[0, 1])
    rig.write(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "upgrade lftrt"),
        ("]]}", "", "corrupt"),
        ('"lens": null', '"lense": null', "missing required field `lens`"),
        ("[1, 2, 3]", "[1, 2]", "`gain` is .* expected 3 finite"),
        ("[1, 2, 3]", "[1, 0, 3]", "`gain` is .* from 1/16 to 16"),
        ("[1, 0, 1]", "[1, NaN, 1]", "`homography` is .* finite"),
        ("[1, 0, 1]", "[1, 0]", "`homography` is .* 3x3"),
        ("[1, 0, 1]", "[0, 1, 0]", "invertible"),
        ("[1, 0, 1]", "[1, 0, 5]", r"`cameras\[0\]\[0\]` sees 12%"),
        ("[9, 0, 3]", "[-9, 0, 3]", "`camera_matrix` is"),
        ("[0, 0, 0, 0, 0]", "[0, 0, 0]", "4 or 5 or 8"),
        ("[4, 6]", "[4, 100000]", "`size` is"),
        ('"cameras": [', '"cameras": [[], ', r"rows of \[0, 2\]"),
        ("swap-axes", "rotate", "`view_order` has 'rotate'"),
    ],
)
def test_invalid_file_raises(tmp_path, old, new, message):
    (tmp_path / "rig.json").write_text(FORMAT_1.replace(old, new))
    with pytest.raises(InputError, match=f"rig.json.*{message}"):
        Rig.read(tmp_path / "rig.json")


@pytest.mark.parametrize("name", ["missing.json", "."])
def test_unreadable_file_raises(tmp_path, name):
    with pytest.raises(InputError, match=r"cannot be read.*lftrt rectify"):
        create_upsampling_engine(rig=tmp_path / name)


@pytest.mark.parametrize("coefficient_count", [4, 5, 8])
def test_warp_matches_opencv(coefficient_count):
    frame = render_scene(0, 1, margin=0) / np.float32(400)
    rig = create_random_rig((1, 1), SIZE, focal_length=90, distortion=DISTORTION[:coefficient_count])
    camera = rig.cameras[0][0]
    matrix, distortion = np.array(camera.lens.camera_matrix), np.array(camera.lens.distortion)
    x, y = cv2.initUndistortRectifyMap(matrix, distortion, None, camera.homography @ matrix, SIZE[::-1], cv2.CV_32FC1)
    np.testing.assert_allclose(camera.project(*np.indices(SIZE)[::-1]), (x, y), atol=1e-4)
    expected = cv2.remap(frame[0, 0], x, y, cv2.INTER_LANCZOS4) * camera.gain
    np.testing.assert_allclose(rectify_views(frame, rig)[0, 0, 6:-6, 6:-6], expected[6:-6, 6:-6], atol=2e-3)


@given(seed=st.integers(0, 999), degrees=st.floats(0, 4), grid=st.tuples(st.integers(1, 3), st.integers(1, 3)))
def test_unseen_borders_are_not_dark(seed, degrees, grid):
    rig = create_random_rig(grid, (20, 24), degrees, 50, DISTORTION, max_gain=1, seed=seed)
    assert (rectify_views(np.full((*grid, 20, 24), 200, np.uint8), rig) == 200).all()


@pytest.mark.parametrize(
    "key", [np.s_[:], np.s_[:, :, ::7, ::5, 1], np.s_[1, 0], np.s_[..., :1], np.s_[[0, 1], [1, 1], [[3], [9]], 4, 2]]
)
def test_indexing_matches_whole_views(key):
    views = RectifiedViews(create_random_rig((2, 2), SIZE), render_scene(1, 2, margin=0), 255)
    assert compute_max_error(views[key], views.compute_views()[key]) <= 1


@pytest.mark.parametrize("channels", ["gray", "rgb", "bgra"])
def test_engine_with_rig_matches_aligned_cameras(channels):
    scene, rig = render_scene(1, 3), create_random_rig((3, 3), SIZE)
    scene = scene[..., 1] if channels == "gray" else scene
    raw, expected = (
        capture_raw_views(scene, rig, MARGIN),
        create_upsampling_engine((32, 32), views=2)(crop_margin(scene)),
    )
    if channels == "bgra":
        raw, expected = (np.insert(views[..., ::-1], 3, 255, -1) for views in (raw, expected))
    result = create_upsampling_engine((32, 32), views=2, rig=rig, channels=channels.replace("gray", "rgb"))(raw)
    assert compute_max_error(*(views[:, :, 16:-16, 16:-16] for views in (result, expected))) <= 3
    assert compute_max_error(result, expected) < 40


def test_unseen_borders_are_filled_at_center_disparity():
    scene = render_scene(2, 7)
    aligned = Camera(homography=np.eye(3), gain=(1, 1, 1), lens=None)
    displaced = replace(aligned, homography=[[1, 0, -9], [0, 1, -7], [0, 0, 1]])
    rig = Rig(size=SIZE, cameras=[[displaced, aligned], [aligned, aligned]])
    result = create_averaging_engine(rig=rig)(capture_raw_views(scene[::6, ::6], rig, MARGIN))
    assert compute_max_error(result, crop_margin(scene)) <= 1


def test_checks_judge_rectified_views():
    scene, rig = render_scene(1, 7, (128, 128))[::6, ::6], create_random_rig((2, 2), (128, 128), 4)
    engine = create_averaging_engine(rig=rig)
    with pytest.raises(InputError, match="view axes are swapped"):
        engine(capture_raw_views(scene.swapaxes(0, 1), rig, MARGIN))
    raw = capture_raw_views(scene, rig, MARGIN)
    engine.check_view_order(raw)
    assert engine.with_disparity(raw)[1].mean() == 1
    with pytest.raises(InputError, match="lftrt rectify"):
        create_averaging_engine()(raw)
    raw[1, 0] = 3
    with pytest.raises(InputError, match="row 2, column 1 shows no image"):
        engine(raw)


def test_gain_clips_at_sensor_white_level():
    frame = np.full((1, 1, 8, 8), 1000, np.uint16)
    rig = Rig(size=(8, 8), cameras=[[Camera(homography=np.eye(3), gain=(2, 2, 2), lens=None)]])
    assert (create_upsampling_engine(views=1, rig=rig, bits=10)(frame) == 1023).all()


def test_exposure_normalization_allows_for_gain():
    rig = Rig(size=(8, 8), cameras=[[Camera(homography=np.eye(3), gain=(4, 4, 4), lens=None)]])
    engine = create_upsampling_engine(views=1, rig=rig)
    assert (engine(np.full((1, 1, 8, 8), 25, np.uint8)) == 100).all()
    assert 0.7 < engine.runner.inputs["luma"].max() < 1.001


def test_frame_or_bundle_of_other_shape_raises():
    rig = create_random_rig((5, 5), SIZE)
    for shape in [(5, 5, 80, 64), (6, 5, 64, 80)]:
        with pytest.raises(InputError, match="but the rig has 5x5 views of 64x80 pixels"):
            create_upsampling_engine(rig=rig)(np.zeros(shape, np.uint8))
    with pytest.raises(InputError, match="the rig has 5x5 views, and fake takes 2x2"):
        create_averaging_engine(rig=rig)


def test_gpu_rectifies_within_tile_extraction(software_gpu, make_gpu_bundle, tiny_bundle):
    frame = render_scene(0, 6, (8, 10), margin=0)[:5]
    rig = create_random_rig((5, 6), (8, 10), 4, 20, DISTORTION)
    engine = Engine(make_gpu_bundle(tiny_bundle), rig=rig, check_view_order=False)
    software_gpu.clear_trace()
    result = engine(frame, views=[(0, 0), (3, 5)])
    assert (
        compute_max_error(result, Engine(tiny_bundle, rig=rig, check_view_order=False)(frame, views=[(0, 0), (3, 5)]))
        <= 2
    )
    kernel_names = [launch.kernel.split("__")[0] for launch in software_gpu.launches if "lftrt" in launch.kernel]
    assert kernel_names == ["lftrt_extract_rectified_tiles", "lftrt_blend_tiles", "lftrt_write_output"] * 2


def test_gpu_checks_and_shift_match_host(make_gpu_bundle, tiny_lfamf_bundle):
    import cupy

    rig = create_random_rig((2, 2), (40, 38), 1)
    frame = capture_raw_views(render_scene(6, 2, rig.size)[..., 0], rig, MARGIN)
    expected, expected_disparity = Engine(tiny_lfamf_bundle, rig=rig).with_disparity(frame)
    result, disparity = Engine(make_gpu_bundle(tiny_lfamf_bundle), rig=rig).with_disparity(cupy.asarray(frame))
    assert compute_max_error(result.get(), expected) <= 2
    assert compute_max_error(disparity.get(), expected_disparity) < 0.05
