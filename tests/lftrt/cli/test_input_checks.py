"""The input checks, bit depth and previews, through the commands."""

import numpy as np
import pytest
from PIL import Image

from lftrt.cli.main import main
from lftrt.inputs import ReadOptions, read_views
from runtime import InputError, read_lightfield, write_lightfield
from runtime.geometry import Geometry
from runtime.io.mosaic import join_views
from tests.support.fake_networks import render_textured_surface
from tests.support.rigs import capture_raw_views, create_random_rig

SCENE = render_textured_surface(1, size=(64, 64))


def create_faulty_views(fault):
    if fault == "not rectified":
        return capture_raw_views(SCENE, create_random_rig((7, 7), (64, 64), degrees=0.2, focal_length=640))
    if fault == "shuffled":
        return np.random.default_rng(0).permutation(SCENE.reshape(49, 64, 64)).reshape(SCENE.shape)
    return SCENE * (np.arange(49) != 6).reshape(7, 7, 1, 1)


@pytest.mark.parametrize("command", ["run", "evaluate"])
@pytest.mark.parametrize("fault", ["not rectified", "shuffled", "row 1, column 7 shows no image"])
def test_commands_name_the_fault(tiny_lfamf_bundle, tmp_path, capsys, command, fault):
    write_lightfield(source := tmp_path / "views", np.uint8(create_faulty_views(fault) * 255))
    options = ["-o", str(tmp_path / "out.npy")] if command == "run" else []
    assert main([command, str(tiny_lfamf_bundle), str(source), *options]) == 1
    message = capsys.readouterr().err
    assert fault in message and "use --view-order" not in message and not (tmp_path / "out.npy").exists()


def test_dead_camera_is_named_in_the_input_order():
    with pytest.raises(InputError, match="row 1, column 7"):
        ReadOptions(view_order="swap-axes").validate_order(create_faulty_views("dead camera"), "views")


@pytest.mark.parametrize("options", [[], ["--bits", "12"]])
def test_preview_of_12_bits_is_visible(tiny_bundle, tmp_path, options):
    np.save(source := tmp_path / "in.npy", np.uint16(SCENE[:5, :5, :12, :12] * 4095))
    assert main(["run", str(tiny_bundle), str(source), "-o", str(tmp_path / "out.npy"), "--preview", *options]) == 0
    for name in ("out_sweep.gif", "out_preview.png"):
        assert np.median(Image.open(tmp_path / name).convert("L")) > 100


def test_hot_pixel_does_not_change_inferred_bit_depth(tmp_path):
    views = np.uint16(SCENE[:5, :5] * 4095)
    np.save(tmp_path / "clean.npy", views)
    views[0, 0, 0, 0] = 65535
    np.save(tmp_path / "hot.npy", views)
    clean, hot = (read_views(tmp_path / name, Geometry(5, 5, 2), ReadOptions()) for name in ("clean.npy", "hot.npy"))
    assert np.count_nonzero(clean != hot) == 1 and clean.max() > 2**15


@pytest.mark.parametrize(("view_count", "name"), [(15, "a_eslf.png"), (14, "a_eslf.png"), (15, "a.png")])
def test_lenslet_size_is_detected_from_dark_rims(tmp_path, view_count, name):
    """420 pixels are 14 or 15 views."""
    radius = np.hypot(*np.indices((view_count, view_count)) - (view_count - 1) / 2)[..., None, None]
    views = render_textured_surface(0.3, size=(420 // view_count,) * 2, views=view_count)
    views = np.uint8(views * np.clip((view_count / 2 - radius) / 2, 0, 1) * 255)
    Image.fromarray(join_views(views, "macropixels")).save(tmp_path / name)
    assert np.array_equal(read_lightfield(tmp_path / name), views)


def test_ambiguous_eslf_is_rejected(tmp_path):
    Image.new("L", (420, 420), 128).save(path := tmp_path / "a_eslf.png")
    with pytest.raises(InputError, match="--views"):
        read_lightfield(path)
    assert read_lightfield(path, views=15).shape == (15, 15, 28, 28)
