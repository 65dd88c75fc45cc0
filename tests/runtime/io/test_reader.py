"""Any grid round-trips under any naming scheme or layout, and a corrupt one is never misread."""

import contextlib
import itertools

import numpy as np
import pytest
import scipy.io
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from export.scenes import SceneRenderer
from runtime import InputError, read_lightfield
from runtime.validation.view_order import check_view_order, reorder_views

SCENES = [(SceneRenderer(seed).render(9, 32, 40, 0.4 * seed) * 255).astype(np.uint8) for seed in (1, 2, 3)]
UV_NAMES = [
    "view_{u:02}_{v:02}.png",
    "{u}_{v}.bmp",
    "view_{u:+}_{v:+}.png",
    "view.{u}.{v}.png",
    "view-{u}-{v}.tif",
    "r{u}c{v}.PNG",
    "IMG 7 ({n}) {u}, {v}.png",
]
N_NAMES = ["input_Cam{n:03}.png", "img-{n}.ppm", "Frame_{n:03}.png", "{n}.tiff"]


@st.composite
def draw_grid(draw, square=False):
    """Draw a synthetic, constant or pure-noise light field, in gray or RGB."""
    rows = draw(st.integers(2, 6))
    columns = rows if square else draw(st.integers(2, 6))
    views = draw(st.sampled_from(SCENES))[:rows, :columns]
    contrast, noise = draw(st.sampled_from([(1, 0), (1, 0), (0.7, 60), (0, 0), (0, 255)]))
    views = (contrast * views + noise * np.random.default_rng(0).random(views.shape)).astype(np.uint8)
    return views if draw(st.booleans()) else views[..., 1]


def save_views(directory, views, name, first_index=0):
    paths = []
    for n, (u, v) in enumerate(np.ndindex(views.shape[:2])):
        paths.append(directory / name.format(n=n + abs(first_index), u=u + first_index, v=v + first_index))
        save_image(paths[-1], views[u, v])
    return paths


def save_image(path, pixels):
    Image.fromarray(pixels).save(path)


@st.composite
def draw_named_grid(draw):
    name = draw(st.sampled_from(UV_NAMES + N_NAMES))
    return draw(draw_grid(square=name in N_NAMES)), name, draw(st.sampled_from([0, 1, 8, -1]))


@settings(max_examples=60)
@given(
    named_grid=draw_named_grid(),
    view_index=st.integers(0, 35),
    corruption=st.sampled_from(["remove", "add", "add in the series"]),
)
def test_any_naming_round_trips_and_is_never_misread(tmp_path_factory, named_grid, view_index, corruption):
    views, name, first_index = named_grid
    paths = save_views(directory := tmp_path_factory.mktemp("views"), views, name, first_index)
    np.testing.assert_array_equal(read_lightfield(directory), views, strict=True)

    # With a view removed or an image added, the result is either unchanged or an error.
    if corruption == "remove":
        paths[view_index % len(paths)].unlink()
    else:
        next_name = name.format(n=len(paths) + abs(first_index), u=len(views) + first_index, v=first_index)
        save_image(directory / (f"photo {view_index}.png" if corruption == "add" else next_name), views[0, 0, ::-1])
    with contextlib.suppress(InputError):
        np.testing.assert_array_equal(read_lightfield(directory), views, strict=True)


@settings(max_examples=60)
@given(views=draw_grid(), data=st.data(), suffix=st.sampled_from(["npy", "mat"]))
def test_any_named_axis_order_round_trips(tmp_path_factory, views, data, suffix):
    standard = "UVHWC"[: views.ndim]
    axes = "".join(data.draw(st.permutations(standard)))
    path, stored = tmp_path_factory.mktemp("array") / f"a.{suffix}", np.einsum(f"{standard}->{axes}", views)
    np.save(path, stored) if suffix == "npy" else scipy.io.savemat(path, {"anything": stored})
    np.testing.assert_array_equal(read_lightfield(path, axes=axes), views, strict=True)


@given(views=draw_grid(square=True), suffix=st.sampled_from(["npy", "tif"]))
def test_flat_view_list_round_trips(tmp_path_factory, views, suffix):
    path, view_list = tmp_path_factory.mktemp("list") / f"a.{suffix}", views.reshape(-1, *views.shape[2:])
    photometric = "rgb" if views.ndim == 5 else "minisblack"
    np.save(path, view_list) if suffix == "npy" else tifffile.imwrite(path, view_list, photometric=photometric)
    np.testing.assert_array_equal(read_lightfield(path), views, strict=True)


@settings(max_examples=60)
@given(views=draw_grid(), layout=st.sampled_from([("views", "UHVW"), ("macropixels", "HUWV")]))
def test_mosaic_is_read_correctly_or_rejected(tmp_path_factory, views, layout):
    image = np.einsum(f"UVHW...->{layout[1]}...", views).reshape(32 * len(views), -1, *views.shape[4:])
    save_image(path := tmp_path_factory.mktemp("mosaic") / "a.png", image)
    np.testing.assert_array_equal(read_lightfield(path, mosaic=layout[0], views=views.shape[:2]), views)
    with contextlib.suppress(InputError):
        np.testing.assert_array_equal(read_lightfield(path), views)


def reshape_to_square(views, size):
    return views.reshape(-1, *views.shape[2:])[: size * size].reshape(size, size, *views.shape[2:])


@pytest.mark.parametrize(
    "create_invalid_grid",
    [
        pytest.param(lambda scene: reshape_to_square(scene, 8), id="9x9 truncated to 64"),
        pytest.param(lambda scene: reshape_to_square(scene, 5), id="9x9 truncated to 25"),
        pytest.param(lambda scene: reshape_to_square(scene, 3), id="a rail"),
        pytest.param(lambda scene: reshape_to_square(scene, 3)[::-1], id="a quilt, whose rows run upwards"),
        pytest.param(lambda scene: reshape_to_square(scene[:4], 6), id="4x9"),
        pytest.param(lambda scene: reshape_to_square(scene[:, :4], 6), id="9x4"),
        pytest.param(lambda scene: scene[[0] * 5, :5], id="five frames of a rail"),
    ],
)
def test_invalid_grid_is_rejected(tmp_path, create_invalid_grid):
    views = create_invalid_grid(SCENES[1])
    save_views(tmp_path, views, "{n}.png")
    for validate in (lambda: read_lightfield(tmp_path), lambda: check_view_order(views)):
        with pytest.raises(InputError, match="parallax along both axes"):
            validate()


def test_outlier_view_is_named(tmp_path):
    paths = save_views(tmp_path, SCENES[0][:3, :3], "{n}.png")
    save_image(paths[5], SCENES[1][0, 0])
    with pytest.raises(InputError, match="row 2, column 3 does not match"):
        read_lightfield(tmp_path)


def test_unrelated_photographs_are_rejected(tmp_path):
    for seed in range(4):
        save_image(tmp_path / f"IMG_{seed}.png", (SceneRenderer(seed).render(1, 96, 96)[0, 0] * 255).astype(np.uint8))
    with pytest.raises(InputError, match="different scenes"):
        read_lightfield(tmp_path)


@pytest.fixture(scope="module")
def vignetted_views():
    radius = np.hypot(*np.indices((14, 14)) - 6.5)[..., None, None, None]
    return SceneRenderer(0).render(14, 32, 40, max_disparity=0.3) * np.clip((6.4 - radius) / 2, 0, 1) * 240


@pytest.mark.parametrize("noise", [0, 2])
def test_vignetted_lenslet_image_is_accepted(tmp_path, vignetted_views, noise):
    views = (vignetted_views + noise * np.random.default_rng(0).random(vignetted_views.shape)).astype(np.uint8)
    save_image(tmp_path / "a_eslf.png", np.einsum("UVHWC->HUWVC", views).reshape(14 * 32, -1, 3))
    assert np.array_equal(read_lightfield(tmp_path / "a_eslf.png"), views)
    check_view_order(views)


def test_periodic_texture_is_not_a_mosaic(tmp_path):
    texture = np.tile(SCENES[0][0, 0, :16, :16], (5, 5, 1))
    views = np.array([[texture[u : u + 64, v : v + 64] for v in range(3)] for u in range(3)])
    save_views(tmp_path, views, "{n}.png")
    assert np.array_equal(read_lightfield(tmp_path), views)


@pytest.mark.parametrize("transforms", [["unsnake-rows"], ["unsnake-columns"], ["swap-axes", "reverse-rows"]])
def test_reordered_grid_is_read_unchanged(tmp_path, transforms):
    for index, (scene, size) in enumerate(itertools.product(SCENES, (2, 4, 5))):
        (directory := tmp_path / str(index)).mkdir()
        save_views(directory, views := reorder_views(scene[:size, :size], transforms), "{n}.png")
        assert np.array_equal(read_lightfield(directory), views)
