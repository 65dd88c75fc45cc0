"""The gain for dim frames: it is 1 for well-exposed ones, continuous in the level, and robust to hot pixels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from export.parity import compute_psnr
from runtime import Engine
from runtime.exposure import IntensityRange
from tests.support.fake_networks import render_textured_surface

SCENE = render_textured_surface(0.3, size=(12, 14), views=5)
SCENE = np.clip((SCENE - SCENE.min()) / np.ptp(SCENE) * 1.6, 0, 1)  # with a saturated region


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    return Engine(tiny_bundle)


def expose_scene(level):
    return np.uint16(np.rint(SCENE * level))


def get_white_level(frame, bits=None):
    return IntensityRange.from_frame(frame, bits).white_level


@given(level=st.floats(0.41, 1))
def test_well_exposed_frame_has_no_gain(level):
    assert get_white_level(SCENE * level) == 1 and get_white_level(np.uint8(SCENE * level * 255)) == 255
    assert get_white_level(expose_scene(level * 4095), bits=12) == 4095


def test_gain_is_continuous_and_monotonic():
    white_levels = [get_white_level(SCENE * level) for level in 0.99 ** np.arange(800)]
    ratios = np.divide(white_levels[1:], white_levels[:-1])
    assert ratios.min() > 0.97 and ratios.max() <= 1 and white_levels[-1] == pytest.approx(0.99**799)


@given(seed=st.integers(0, 99), size=st.integers(1, 3))
def test_hot_pixels_in_every_view_do_not_change_gain(seed, size):
    frame, generator = expose_scene(500), np.random.default_rng(seed)
    for view in np.ndindex(5, 5):
        y, x = generator.integers(0, 12, 2)
        frame[view][y : y + size, x : x + size] = 65535
    assert get_white_level(frame) == 500


@pytest.mark.parametrize("shape", [(5, 5, 1, 1), (1, 1, 2, 300), (2, 2, 1000, 3, 3)])
def test_constant_frames_of_any_shape(shape):
    assert [get_white_level(np.full(shape, value, np.uint8)) for value in (0, 51, 255)] == pytest.approx([255, 51, 255])


@pytest.mark.parametrize("level", [33000, 26300, 22000, 16500, 4100])
def test_exposure_step_of_one_percent_is_invisible(engine, level):
    brighter, dimmer = (engine(expose_scene(value)) / value for value in (level, 0.99 * level))
    assert compute_psnr(brighter, dimmer) > 55


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_dim_frame_matches_full_range_result(engine, bits):
    max_value = 2**bits - 1
    dim = expose_scene(max_value)
    expected = engine(dim / max_value) * max_value
    clipped, unclipped = Engine.from_runner(engine.manifest, engine.runner, bits=bits)(dim), engine(dim)
    assert clipped.max() <= max_value < unclipped.max()
    for result in (clipped, unclipped):
        assert np.abs(result.clip(0, max_value) - expected).max() < 0.6 + 0.001 * max_value


@pytest.mark.gpu
def test_gain_of_gpu_frame_matches_host():
    frame = expose_scene(500)[..., None].repeat(4, -1)
    frame[0, 0, 0, 0] = 65535
    assert get_white_level(pytest.importorskip("cupy").asarray(frame)[..., 2::-1]) == 500
