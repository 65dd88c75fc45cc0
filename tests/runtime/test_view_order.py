import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter, shift

from export.scenes import SceneRenderer
from runtime import InputError, read_lightfield, reorder_views
from runtime.validation.cache import ValidationCache
from runtime.validation.view_order import check_view_order, detect_order_corrections, diagnose_grid, find_grid_error
from tests.support.fake_networks import create_upsampling_engine, render_textured_surface
from tests.support.rigs import capture_raw_views, create_random_rig

TRANSFORM_SEQUENCES = [
    [],
    ["reverse-rows"],
    ["swap-axes"],
    ["swap-axes", "reverse-rows"],
    ["unsnake-rows"],
    ["unsnake-columns"],
]


@pytest.fixture(scope="module", params=[0.5, 3.0])
def scene(request):
    return SceneRenderer(0).render(5, 80, 96, max_disparity=request.param)


@pytest.mark.parametrize("transforms", TRANSFORM_SEQUENCES)
def test_detected_transforms_correct_view_order(scene, transforms):
    assert detect_order_corrections(reorder_views(scene, transforms[::-1])) == transforms


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_detection_is_independent_of_brightness(scene, bits):
    dim = (scene * (2**bits - 1)).astype(np.uint16)
    assert (detect_order_corrections(dim), detect_order_corrections(dim.swapaxes(0, 1))) == ([], ["swap-axes"])


def test_detection_handles_corners_and_reversed_axes(scene):
    assert detect_order_corrections(scene[::4, ::4].swapaxes(0, 1)) == ["swap-axes"]
    assert detect_order_corrections(scene[::-1, ::-1]) == []


@given(
    seed=st.integers(0, 99), grid_size=st.integers(1, 5), size=st.integers(1, 70), noise=st.sampled_from([0, 0.01, 1])
)
def test_scenes_without_parallax_are_inconclusive(seed, grid_size, size, noise):
    rng = np.random.default_rng(seed)
    image = rng.random((size, size + 5)) * (seed % 2)
    assert detect_order_corrections((image + noise * rng.random((grid_size, grid_size, *image.shape))) / 2) is None


def test_engine_check_view_order_suggests_transforms(scene):
    engine = create_upsampling_engine()
    engine.check_view_order(scene)
    with pytest.raises(InputError, match=r"swapped.*reorder_views\(frame, \['swap-axes'\]\)"):
        engine.check_view_order(scene.swapaxes(0, 1))


def test_first_conclusive_frame_is_validated():
    swapped = render_textured_surface(1, size=(64, 64), views=5).swapaxes(0, 1)
    engine = create_upsampling_engine(tile=(64, 64))
    for _ in range(20):
        engine(np.zeros_like(swapped))
    for _ in range(2):
        with pytest.raises(InputError, match=r"view axes are swapped.*reorder_views"):
            engine(swapped)
    assert create_upsampling_engine(tile=(64, 64), check_view_order=False)(swapped).shape == (5, 5, 128, 128)


def misalign_views(views, degrees, seed):
    """Add pointing errors of up to `degrees`, which is 11 pixels per degree."""
    rig = create_random_rig(views.shape[:2], views.shape[2:4], degrees, focal_length=640, max_gain=1, seed=seed)
    return capture_raw_views(views, rig)


def degrade_views(views):
    """Yield `views`, which are gray in [0, 1], as cameras capture them in poor conditions."""
    noise = np.random.default_rng(0).normal(size=views.shape)
    radius = np.hypot(*np.indices(views.shape[:2]) - (len(views) - 1) / 2.2)[..., None, None]
    blurred = gaussian_filter(views, (0, 0, 3, 3))
    for degraded in (
        255 * views + 12 * noise,
        20 * views + noise,
        120 + 20 * views + noise,
        255 * blurred + noise,
        255 * views * (1 - 0.65 * (radius / radius.max()) ** 2) + 2 * noise,
        255 * misalign_views(views, degrees=0.015, seed=0),  # the residual of a rectified rig
    ):
        yield np.uint8(degraded.round().clip(0, 255))


@pytest.mark.parametrize("sigma", [2, 3, 4, 8])
@pytest.mark.parametrize(("view_count", "disparity"), [(7, 1), (5, 2), (2, 6)])
def test_narrow_blurred_views_pass(sigma, view_count, disparity):
    texture = gaussian_filter(np.random.default_rng(0).normal(0.5, 1, (200, 200)), sigma)
    u, v, h, w = np.indices((view_count, view_count, 128, 32))
    diagnosis = diagnose_grid(texture[h + disparity * u, w + disparity * v])
    assert not diagnosis.error and not diagnosis.transforms


@pytest.mark.parametrize("seed", range(5))
def test_tiny_displacements_are_rejected_only_if_shuffled(seed):
    """The views move by 0.05 px, which the tracks cannot resolve: in a shuffled grid, or at random as by jitter."""
    generator = np.random.default_rng(seed)
    texture = gaussian_filter(generator.normal(0.5, 0.5, (32, 32)), 1, mode="wrap")
    grid = 0.05 * np.indices((5, 5)).reshape(2, 25).T

    def find_error(offsets):
        views = [shift(texture, offset, mode="grid-wrap") for offset in offsets]
        return diagnose_grid(np.reshape(views, (5, 5, 32, 32))).error

    assert find_error(grid) is None and find_error(generator.uniform(0, 0.2, (25, 2))) is None
    assert "shuffled" in find_error(generator.permutation(grid))


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize("max_disparity", [0, 0.1, 0.5, 2])
def test_degraded_scenes_pass(step, max_disparity):
    for views in degrade_views(SceneRenderer(1).render(5, 80, 96, max_disparity)[::step, ::step, ..., 1]):
        diagnosis = diagnose_grid(views)
        assert not diagnosis.error and not diagnosis.transforms


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize("degrees", [0.2, 1])
def test_unrectified_rig_is_reported_before_view_order(scene, step, degrees):
    for seed in range(4):
        views = misalign_views(scene[::step, ::step, ..., 1], degrees, seed)
        with pytest.raises(InputError, match=r"not rectified.*`lftrt rectify INPUT -o rig.json`.*--rig.*Engine\(rig="):
            check_view_order(views)
        assert not find_grid_error(views)  # readers accept it, so that it can be calibrated


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_views_are_rejected_without_advice(scene, seed):
    generator = np.random.default_rng(seed)
    indices = generator.permutation(25).reshape(5, 5)
    if seed % 2:  # permute whole rows only, which resembles a reversed axis
        indices = generator.permutation(np.arange(25).reshape(5, 5))
    diagnosis = diagnose_grid(scene.reshape(25, *scene.shape[2:])[indices])
    assert "shuffled" in diagnosis.layout_error and "neighbors are no more alike" in diagnosis.layout_error


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize(("mean", "std"), [(0, 0), (1, 0), (0.02, 0.01), (0.5, 0.2)])
def test_dead_camera_is_reported_before_view_order(scene, step, mean, std):
    views = scene[::step, ::step].swapaxes(0, 1).copy()
    views[0, 1] = np.random.default_rng(0).normal(mean, std, views.shape[2:])
    with pytest.raises(InputError, match="camera in row 1, column 2 shows no image"):
        check_view_order(views)


@pytest.mark.parametrize("pattern", ["checkerboard", "bricks", "stripes", "edge"])
@pytest.mark.parametrize(("view_count", "disparity"), [(2, 6), (2, 13), (2, 24), (5, 3)])
def test_ambiguous_textures_pass(pattern, view_count, disparity):
    u, v, y, x = np.indices((view_count, view_count, 96, 96))
    y, x = y + disparity * u, x + disparity * v
    masks = {
        "checkerboard": (y // 9 + x // 9) % 2,
        "bricks": (y % 10 < 2) | ((x + y // 10 * 11) % 22 < 2),
        "stripes": x % 19 < 9,
        "edge": np.clip(x + 0.3 * y - 80, 0, 1),
    }
    diagnosis = diagnose_grid(np.uint8(50 + 150 * masks[pattern]))
    assert not diagnosis.error and not diagnosis.transforms


def test_object_entering_black_scene_is_not_a_dead_camera():
    views = np.zeros((2, 2, 96, 96), np.uint8)
    views[:, 0, 30:60, :10] = 200
    assert not diagnose_grid(views).error


@pytest.mark.parametrize("fault", ["shows no image", "not rectified"])
def test_fault_during_stream_raises_on_its_first_frame(scene, fault):
    faulty = misalign_views(scene, 0.3, seed=0) if fault == "not rectified" else scene.copy()
    faulty[2, 3] *= fault == "not rectified"
    with create_upsampling_engine(tile=(80, 96), scale=1).stream([scene, scene, faulty]) as results:
        assert next(results).shape == next(results).shape
        with pytest.raises(InputError, match=fault):
            next(results)


@pytest.mark.parametrize(("is_conclusive", "expected_frames"), [(True, [0, 64]), (False, [*range(8), 23, 39, 55])])
def test_cached_result_expires(scene, is_conclusive, expected_frames):
    cache, checked_frames = ValidationCache(enabled=True), []
    for index in range(70):
        cache.run_check(scene, lambda index=index: checked_frames.append(index) or is_conclusive)
    assert checked_frames == expected_frames


@pytest.mark.scenes
@pytest.mark.parametrize("name", ["hci_cotton", "illum_cards", "stanford_knights", "kalantari_corners"])
def test_real_scenes_pass_unless_misaligned_or_shuffled(scenes, name):
    views = np.float32(read_lightfield(scenes / name)[:7, :7, ..., 1] / 255)
    corners = views[:: len(views) - 1, :: len(views) - 1]
    for grid in (corners, views[:5, :5]):
        assert not any(diagnosis.error or diagnosis.transforms for diagnosis in map(diagnose_grid, degrade_views(grid)))
        for seed in range(3):
            assert "not rectified" in diagnose_grid(misalign_views(grid, 0.2, seed)).camera_error
    if len(views) > 2:
        shuffled = np.random.default_rng(0).permutation(views[:5, :5].reshape(25, *views.shape[2:]))
        assert "shuffled" in diagnose_grid(shuffled.reshape(5, 5, *views.shape[2:])).error


@pytest.mark.scenes
@pytest.mark.parametrize(
    ("name", "shape", "transforms"),
    [
        ("hci_cotton", (9, 9, 128, 128), []),
        ("illum_cards", (8, 8, 112, 128), []),
        ("stanford_knights", (8, 8, 256, 256), []),
        ("bedroom_lowres", (5, 5, 128, 128), []),
        ("kalantari_corners", (2, 2, 376, 541), []),
        ("pleno_10bit", (3, 3, 32, 32), []),
        ("flowers_axes_swapped", (5, 5, 128, 128), ["swap-axes"]),
        ("fish_rows_reversed", (5, 5, 128, 160), ["reverse-rows"]),
        ("mosaics/macro_pixels_5x5.png", (5, 5, 64, 64), ["swap-axes"]),
        ("mosaics/views_5x5.png", (5, 5, 64, 64), ["unsnake-columns"]),
    ],
)
def test_real_scenes_have_expected_order(scenes, name, shape, transforms):
    lightfield = read_lightfield(scenes / name)
    assert (lightfield.shape[:4], detect_order_corrections(lightfield) or []) == (shape, transforms)
    assert not detect_order_corrections(reorder_views(lightfield, transforms)) and not find_grid_error(lightfield)
