"""Disparity estimation and validation in `Engine`, and its disparity shift for wide baselines."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from export.parity import compute_psnr
from runtime import DisparityError, Engine, read_lightfield
from runtime.validation import plane_sweep, view_order
from runtime.validation.plane_sweep import MAX_MATCHED_COST, NOISE_VARIANCE, compute_cost_volume, search_disparities
from tests.support.fake_networks import create_averaging_engine, render_textured_surface

TWO_PLANES = np.where(np.arange(112) < 56, -3.0, 3.0)  # a disparity map of two planes, side by side


@functools.cache
def render_lightfield(disparity):
    return render_textured_surface(disparity)


def render_corners(disparity, **options):
    """Return the corner views of a 7x7 light field of a plane with `disparity`."""
    return render_textured_surface(disparity * 6, views=2, **options)


@settings(max_examples=10)
@given(disparity=st.floats(-11, 11), seed=st.integers(0, 9))
def test_cost_volume_recovers_plane_disparity(disparity, seed):
    low, high = search_disparities(render_corners(disparity, seed=seed), 1, max_view_offset=6).disparity_range
    assert (low, high) == pytest.approx((disparity, disparity), abs=0.2)


def test_cost_volume_matches_direct_computation():
    corners = render_corners(0.7, size=(50, 62))
    volume = compute_cost_volume(corners, max_shift=8, pixel_size=1, max_view_offset=6)
    views = gaussian_filter(np.float64(corners), (0, 0, *[(2 * np.log(2)) ** -0.5] * 2), radius=1)[..., 1:-1, 1:-1]
    for shift, row, column in ((4, 2, 3), (-7, 1, 5), (0, 0, 0)):
        a, b, c, d = (
            views[u, v, 6 * row + shift // 2 - shift * u :, 6 * column + shift // 2 - shift * v :][:12, :12]
            for u, v in np.ndindex(2, 2)
        )
        total = a.var() + b.var() + c.var() + d.var()
        expected = ((a - d).var() + (b - c).var() + NOISE_VARIANCE) / (total + NOISE_VARIANCE)
        assert volume.costs[8 + shift, row, column] == pytest.approx(expected, abs=1e-3)
    assert volume.costs[8 + 4, 2, 3] < MAX_MATCHED_COST and np.isinf(volume.costs[8 + 4, 0, 0])


@pytest.mark.parametrize("disparity", [7, -7, 2, 8])
def test_shift_reconstructs_plane_with_any_weights(disparity):
    ground_truth = render_lightfield(disparity)
    result, disparity_map = create_averaging_engine().with_disparity(ground_truth[::6, ::6])
    assert compute_psnr(result, ground_truth) > 80 and np.allclose(disparity_map, disparity)


def test_costly_shift_is_logged_once(caplog):
    engine = create_averaging_engine()
    with caplog.at_level("INFO", "lftrt"):
        engine(render_corners(0))
        assert not caplog.messages
        for _ in range(2):
            engine(render_corners(7))
    (message,) = caplog.messages
    assert "of 7 px/view" in message and "--frame 138x154" in message


def test_wide_disparity_range_raises_on_every_frame():
    engine, frame = create_averaging_engine(), render_corners(TWO_PLANES)
    for _ in range(2):
        with pytest.raises(DisparityError, match=r"\[-3\.0, 3\.0\] px/view.*wrong on \d+%.*reduce the camera baseline"):
            engine(frame)
    assert create_averaging_engine(check_disparity=False)(frame).shape == (7, 7, 96, 112)


@pytest.mark.parametrize(("disparity", "message"), [(13, "barely overlap"), (30, "match at no disparity")])
def test_scene_beyond_search_range_raises(disparity, message):
    frame = render_corners(disparity, size=(120, 130))
    with pytest.raises(DisparityError, match=message):
        create_averaging_engine()(frame)
    assert create_averaging_engine(check_disparity=False)(frame).shape == (7, 7, 120, 130)


def test_search_widens_beyond_the_first_shift_limit():
    texture = gaussian_filter(np.random.default_rng(0).random((420, 420)), 3)
    texture = np.float32((texture - texture.min()) / np.ptp(texture))
    corners = np.array([[texture[top:, left:][:260, :260] for left in (0, 132)] for top in (0, 132)])
    assert search_disparities(corners, 1, max_view_offset=6).disparity_range == pytest.approx((22, 22))


def render_small_object(disparity):
    """Return the corner views of a square that covers 5% of the view, in front of a plane at disparity 0."""
    u, v, y, x = np.indices((2, 2, 112, 112))
    is_object = (abs(y + disparity * (6 * u - 3) - 56) < 13) & (abs(x + disparity * (6 * v - 3) - 56) < 13)
    return np.where(is_object, render_corners(disparity, size=(112, 112), seed=5), render_corners(0, size=(112, 112)))


@pytest.mark.parametrize("disparity", [5, 6, -8])
@pytest.mark.parametrize("previous_frame_count", [0, 2])
def test_missed_small_object_raises(disparity, previous_frame_count):
    engine = create_averaging_engine()
    for _ in range(previous_frame_count):
        engine(render_corners(0, size=(112, 112)))
    with pytest.raises(DisparityError, match=rf"object at x=\d+, y=\d+ has a disparity of {disparity}\.0 px/view"):
        engine(render_small_object(disparity))


@pytest.mark.parametrize("disparity", [0, 1])
def test_periodic_texture_is_not_an_object(disparity):
    u, v, y, x = np.indices((7, 7, 96, 112))
    checkerboard = np.float32(((y + disparity * u) // 17 + (x + disparity * v) // 17) % 2) / 2 + 0.2
    assert compute_psnr(create_averaging_engine()(checkerboard[::6, ::6]), checkerboard) > 80


@pytest.mark.parametrize("check_view_order", [True, False])
@pytest.mark.parametrize(("row", "column"), [(0, 0), (1, 0)])
def test_dead_camera_is_named_after_cached_frames(check_view_order, row, column):
    engine, frame = create_averaging_engine(check_view_order=check_view_order), render_corners(5)
    engine(frame)
    frame[row, column] = 0
    with pytest.raises(ValueError, match=f"camera in row {row + 1}, column {column + 1} shows no image"):
        engine(frame)


@pytest.mark.parametrize(("mean", "std", "sigma"), [(120, 3, 1), (120, 3, 2), (4, 1.5, 1), (4, 1.5, 0), (60, 12, 1)])
def test_blank_wall_with_soft_noise_runs_unshifted(mean, std, sigma):
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(2, 2, 160, 160)), (0, 0, sigma, sigma))
    frame = np.uint8((mean + noise * std / noise.std()).clip(0, 255))
    assert not create_averaging_engine().with_disparity(frame)[1].any()


@pytest.mark.parametrize("slope", [0.3, 0.5, 0.7, 1])
def test_noisy_gradient_runs_unshifted(slope):
    frame = np.uint8(np.random.default_rng(0).normal(100 + slope * np.arange(128), 2, (2, 2, 128, 128)))
    assert not create_averaging_engine().with_disparity(frame)[1].any()


def test_textureless_frames_are_not_cached():
    ground_truth = np.uint8(render_lightfield(5) * 255)
    noise = np.uint8(np.random.default_rng(0).normal(4, 1.5, (2, 2, 96, 112)).clip(0, 255))
    *_, result = create_averaging_engine().stream([noise, noise, ground_truth[::6, ::6]])
    assert compute_psnr(result / 255, ground_truth / 255) > 50


@pytest.mark.gpu
def test_checks_hold_for_stream_of_gpu_frames(make_gpu_bundle, tiny_lfamf_bundle):
    scene = np.uint16(render_corners(2, size=(36, 36)) * 500)
    noise = np.uint16(np.random.default_rng(0).normal(4, 1.5, scene.shape).clip(0))
    dead = scene * np.uint16([[1, 1], [1, 0]])[..., None, None]
    frames = map(pytest.importorskip("cupy").asarray, [noise, scene, scene, dead])
    (expected,) = Engine(tiny_lfamf_bundle)(scene, views=[(3, 3)])
    with Engine(make_gpu_bundle(tiny_lfamf_bundle)).stream(list(frames), views=[(3, 3)]) as results:
        for result in itertools.islice(results, 1, 3):
            np.testing.assert_allclose(np.float32(result.get()[0]), expected, atol=1)
        with pytest.raises(ValueError, match="row 2, column 2 shows no image"):
            next(results)


@pytest.mark.parametrize("defect", ["hot pixel", "no green"])
def test_shift_is_measured_in_dim_and_single_color_frames(defect):
    frame = np.uint16(render_corners(5)[..., None] * ([500, 500, 500] if defect == "hot pixel" else [60000, 0, 0]))
    frame[0, 0, 0, 0] = 65535
    assert np.allclose(create_averaging_engine().with_disparity(frame)[1], 5)


@pytest.mark.scenes
@pytest.mark.parametrize(("added_disparity", "size"), [(5, 76), (5, 80), (7, 128), (8, 128), (9, 128), (9, 112)])
def test_real_scene_near_search_limit_is_measured(scenes, added_disparity, size):
    corners = read_lightfield(scenes / "stanford_knights")[:7:6, :7:6, ..., 1]
    starts = [(256 - size) // 2 + added_disparity * offset for offset in (-3, 3)]
    frame = np.array([[corners[u, v, starts[u] :, starts[v] :][:size, :size] for v in (0, 1)] for u in (0, 1)])
    assert np.median(create_averaging_engine().with_disparity(frame)[1]) == pytest.approx(added_disparity, abs=1)


@pytest.mark.parametrize("noise", [0, 0.01, 0.2])
def test_constant_and_noisy_frames_pass(noise):
    frame = np.random.default_rng(0).normal(0.5, noise, (2, 2, 96, 112)).clip(0, 1)
    assert np.allclose(create_averaging_engine()(frame)[3, 3], frame.mean((0, 1)), atol=1e-5)


@pytest.mark.parametrize(("options", "call_count"), [({}, 1), ({"unrelated_frames": True}, 3)])
def test_checks_are_cached_unless_frames_are_unrelated(monkeypatch, options, call_count):
    calls = []
    for module, name in ((plane_sweep, "search_disparities"), (view_order, "check_view_order")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, name=name, call=original, **y: calls.append(name) or call(*x, **y))
    engine, scene = create_averaging_engine(**options), render_corners(2, size=(96, 130))
    for left in (0, 5, 10):  # the camera pans
        engine(scene[..., left : left + 112])
    assert calls == ["check_view_order", "search_disparities"] * call_count


def test_shift_tracks_disparity_changes():
    engine = create_averaging_engine()
    for disparity in (7, 0, 1, -4, 7, 6):
        ground_truth = render_lightfield(disparity)
        assert compute_psnr(engine(ground_truth[::6, ::6]), ground_truth) > 80
