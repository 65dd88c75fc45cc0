"""Networks with other grids and scales than the built-in models', and without chroma or disparity."""

import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator

from runtime import InputError
from runtime.device import CudaDevice
from runtime.geometry import Geometry
from tests.support.fake_networks import create_sweeping_engine, create_upsampling_engine, render_textured_surface

GRIDS = [(2, 3), (2, 5), (2, 9), (3, 5), (3, 9)]


def render_color_surface(disparity, size, views):
    return np.stack([render_textured_surface(disparity, size, views, seed) for seed in range(3)], -1)


@pytest.mark.parametrize(("views_in", "views_out"), GRIDS)
def test_angular_network_without_chroma_moves_color_with_luma(views_in, views_out):
    expected = render_color_surface(1, (24, 24), views_out)
    frame = Geometry(views_in, views_out, 1).select_input_views(expected)
    engine, step = create_sweeping_engine(views_in, views_out, disparity=1), (views_out - 1) // (views_in - 1)
    result = engine(frame)
    np.testing.assert_allclose(result[:, :, :-step, :-step], expected[:, :, :-step, :-step], atol=1e-5)
    assert np.array_equal(result[::step, ::step], frame)
    assert np.array_equal(engine(frame, views=[(1, 2), (step, 0)]), result[[1, step], [2, 0]])
    with pytest.raises(InputError, match="estimates no disparity"):
        engine.with_disparity(frame)


@pytest.mark.gpu
def test_gpu_matches_host_without_chroma_input():
    frame, device = np.random.default_rng(0).integers(0, 256, (3, 3, 5, 6, 3), np.uint8), CudaDevice(0)
    with device.use_compute_stream():
        engine = create_sweeping_engine(3, 5, tile=4, device=device, check_view_order=False)
    expected = create_sweeping_engine(3, 5, tile=4, check_view_order=False)(frame)
    assert np.abs(engine(frame).astype(int) - expected).max() <= 1


def test_network_without_disparity_output_gets_unshifted_corners():
    corners = render_textured_surface(20, (96, 112), views=2)
    np.testing.assert_allclose(create_sweeping_engine(2, 5)(corners)[1, 2], corners[0, 0], atol=1e-6)


def test_joint_network_adds_views_and_pixels():
    frame = np.random.default_rng(0).integers(60, 200, (3, 3, 5, 30, 3), np.uint8)
    result = create_sweeping_engine(3, 5, scale=3)(frame)
    assert result.shape == (5, 5, 15, 90, 3)
    assert np.array_equal(result[1::2, 1::2], frame[:2, :2].repeat(3, 2).repeat(3, 3))


@pytest.mark.parametrize("views", [1, 2, 3])
def test_spatial_network_runs_on_any_grid(views):
    frame = np.random.default_rng(0).random((3, 4, 9, 5), np.float32)
    result = create_upsampling_engine(scale=3, views=views)(frame)
    np.testing.assert_allclose(result, frame.repeat(3, 2).repeat(3, 3), atol=1e-6)


def test_angular_network_rejects_other_grid():
    with pytest.raises(InputError, match="2x2 views, and fake takes 3x3;"):
        create_sweeping_engine(3, 9)(np.zeros((2, 2, 8, 8)))


@pytest.mark.parametrize(("size", "expected"), [(3, [0, 1, 2]), (8, [0, 3, 6]), (9, [0, 4, 8]), (14, [2, 6, 10])])
def test_input_views_are_evenly_spaced(size, expected):
    assert Geometry(3, 9, 1).select_input_views(np.indices((size, size))[1])[0].tolist() == expected


def test_baseline_is_bilinear_between_views():
    frame = np.random.default_rng(0).random((3, 3, 2, 2), np.float32)
    expected = RegularGridInterpolator([(0, 4, 8)] * 2, frame)(np.moveaxis(np.indices((9, 9)), 0, -1))
    np.testing.assert_allclose(Geometry(3, 9, 1).interpolate_baseline(frame), expected, atol=1e-6)


@pytest.mark.parametrize("fields", [(3, 8, 1), (1, 5, 1), (5, 3, 1), (5, 5, 0)])
def test_unsupported_geometry_raises(fields):
    with pytest.raises(InputError, match="not supported"):
        Geometry(*fields)
