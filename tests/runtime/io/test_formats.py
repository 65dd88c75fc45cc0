"""Reading and writing each single-file format."""

import io
import os
import resource
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import imagecodecs
import numpy as np
import pytest
import scipy.io
import tifffile
from PIL import Image
from skimage.color import rgb2ycbcr

from export.scenes import SceneRenderer
from runtime import InputError, read_lightfield, write_lightfield
from runtime.image import upsample_bicubic

VALUES = np.random.default_rng(0).random((3, 4, 6, 7, 3))


def convert_dtype(values, dtype):
    return (values * (1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max)).astype(dtype)


def join_side_by_side(views):
    return np.concatenate([np.concatenate(row, 1) for row in views])


def join_macropixels(views):
    return join_side_by_side(np.moveaxis(views, (0, 1), (2, 3)))


@pytest.mark.parametrize("values", [VALUES, VALUES[..., 0]])
@pytest.mark.parametrize(
    ("name", "options", "dtypes"),
    [
        *((f"café 1.{suffix}", {}, ["u1", "u2", "f4"]) for suffix in ("npy", "NPZ", "mat", "tif")),
        *((f"mosaic.{suffix}", {"mosaic": "macropixels"}, ["u1", "u2"]) for suffix in ("PNG", "ppm")),
        ("views.v2", {"view_format": "tif"}, ["u1", "u2", "f4"]),
        ("views", {"view_format": "ppm"}, ["u2"]),
        ("views", {"view_format": "bmp"}, ["u1"]),
    ],
)
def test_round_trip(tmp_path, values, name, options, dtypes):
    for dtype in dtypes:
        write_lightfield(tmp_path / name, convert_dtype(values, dtype), **options)
        result = read_lightfield(tmp_path / name, mosaic=options.get("mosaic", "views"), views=(3, 4))
        np.testing.assert_array_equal(result, convert_dtype(values, dtype), strict=True)


@pytest.mark.parametrize("values", [VALUES, VALUES[..., 0]])
def test_h5_round_trip(tmp_path, values):
    write_lightfield(tmp_path / "scene.h5", values)
    np.testing.assert_allclose(read_lightfield(tmp_path / "scene.h5"), values, atol=1e-6)


@pytest.mark.parametrize("view_shape", [(1, 1), (1, 2), (200, 150, 3)])
def test_png_is_valid_and_keeps_comment(tmp_path, view_shape):
    """Noise is incompressible, so the largest image has many IDAT chunks."""
    views = np.random.default_rng(0).integers(0, 255, (2, 2, *view_shape), np.uint8)
    write_lightfield(path := tmp_path / "a.png", views)
    Image.open(path).verify()
    assert Image.open(path).info["comment"] == "lftrt wrote this mosaic: 2x2x{}x{} views".format(*view_shape)
    assert np.array_equal(Image.open(path), join_side_by_side(views))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_png_views_may_have_any_strides(tmp_path, dtype):
    views = convert_dtype(VALUES, dtype)
    broadcast = np.broadcast_to(views[:, :, :1], views.shape)
    for strided in (views[:, :, ::-1], views[..., ::-1], views[:, :, ::2, ::2, 0], views.swapaxes(2, 3), broadcast):
        write_lightfield(tmp_path, strided)
        np.testing.assert_array_equal(read_lightfield(tmp_path), strided, strict=True)


def test_bit_depth_loss_is_rejected(tmp_path):
    with pytest.raises(InputError, match="supports only uint8, but the light field is uint16"):
        write_lightfield(tmp_path / "out", convert_dtype(VALUES, "u2"), view_format="jpg")
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def scene():
    return convert_dtype(SceneRenderer(0).render(6, 48, 60, max_disparity=0.3), "u1")


@pytest.mark.parametrize("join_views", [join_side_by_side, join_macropixels])
def test_mosaic_layout_is_detected(tmp_path, scene, join_views):
    imagecodecs.imwrite(tmp_path / "scene.png", join_views(scene))
    assert np.array_equal(read_lightfield(tmp_path / "scene.png"), scene)


def test_undetectable_mosaic_is_rejected(tmp_path, scene):
    imagecodecs.imwrite(tmp_path / "photo.png", scene[0, 0])
    with pytest.raises(InputError, match=r"photo\.png.*--mosaic.*--views"):
        read_lightfield(tmp_path / "photo.png")
    with pytest.raises(InputError, match="not 7x7 equal views"):
        read_lightfield(tmp_path / "photo.png", mosaic="views", views=7)


def test_lytro_eslf_drops_alpha(tmp_path):
    views = convert_dtype(np.random.default_rng(0).random((14, 14, 3, 5, 4)), "u2")
    imagecodecs.imwrite(tmp_path / "IMG_0001_eslf.png", join_macropixels(views))
    assert np.array_equal(read_lightfield(tmp_path / "IMG_0001_eslf.png"), views[..., :3])


@pytest.mark.parametrize("version", [5, 7.3])
def test_matlab_drops_weight_channel(tmp_path, version):
    weighted = np.concatenate([VALUES, VALUES[..., :1]], -1)
    if version == 5:
        scipy.io.savemat(tmp_path / "scene.mat", {"LF": weighted, "other": weighted * 0}, do_compression=True)
    else:
        with h5py.File(tmp_path / "scene.mat", "w", userblock_size=512) as file:
            file["LF"] = weighted.T
    assert np.array_equal(read_lightfield(tmp_path / "scene.mat"), VALUES)


def save_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_basiclfsr_input_is_read_as_rgb(tmp_path, scene):
    low_resolution = rgb2ycbcr(scene[:5, :5, ::2, ::2]) / 255
    high_resolution = np.moveaxis(upsample_bicubic(np.moveaxis(low_resolution, -1, 0).astype(np.float32), 2), 0, -1)
    ground_truth = {
        "Hr_SAI_y": join_side_by_side(high_resolution[..., 0]).T,
        "Sr_SAI_cbcr": join_side_by_side(high_resolution[..., 1:]).T,
    }
    actual = (
        rgb2ycbcr(
            read_lightfield(
                save_h5(tmp_path / "a.h5", Lr_SAI_y=join_side_by_side(low_resolution[..., 0]).T, **ground_truth)
            )
        )
        / 255
    )
    np.testing.assert_allclose(actual[..., 0], low_resolution[..., 0], atol=1e-5)
    assert np.abs(actual - low_resolution)[..., 1:].mean() < 0.1 / 255
    np.testing.assert_allclose(
        rgb2ycbcr(read_lightfield(save_h5(tmp_path / "b.h5", **ground_truth))) / 255, high_resolution, atol=1e-5
    )


@pytest.mark.parametrize(
    ("size", "input_slice"), [(6, np.s_[::5, ::5]), (5, np.s_[::4, ::4]), (5, np.s_[:, :, ::4, ::4])]
)
def test_benchmark_input_is_corners_or_downsampled(tmp_path, scene, size, input_slice):
    ground_truth = scene[:size, :size, ..., 1] / 255
    path = save_h5(
        tmp_path / "a.h5", data=join_side_by_side(ground_truth[input_slice]).T, label=join_side_by_side(ground_truth).T
    )
    assert np.array_equal(read_lightfield(path), ground_truth[input_slice])
    assert np.array_equal(read_lightfield(path, views=size), ground_truth[input_slice])
    with pytest.raises(InputError, match="not 7x7 equal views"):
        read_lightfield(path, views=7)


@pytest.mark.parametrize("axes", ["UVHWC", "UVCHW", "CUVHW", "CWHVU"])
def test_hdf5_axes_are_inferred(tmp_path, scene, axes):
    assert np.array_equal(read_lightfield(save_h5(tmp_path / "a.hdf5", LF=np.einsum(f"UVHWC->{axes}", scene))), scene)


def test_hdf5_ycbcr_is_converted_to_rgb(tmp_path, scene):
    path = save_h5(tmp_path / "a.h5", LFI_ycbcr=np.rint(rgb2ycbcr(scene))[None].astype(np.uint8))
    np.testing.assert_allclose(read_lightfield(path), scene / 255, atol=2 / 255)


@pytest.mark.parametrize("axes", ["HWUVC", "UHVWC"])
def test_unrecognized_axes_must_be_named(tmp_path, scene, axes):
    np.save(tmp_path / "a.npy", np.einsum(f"UVHWC->{axes}", scene))
    with pytest.raises(InputError, match="--axes"):
        read_lightfield(tmp_path / "a.npy")
    assert np.array_equal(read_lightfield(tmp_path / "a.npy", axes=axes), scene)
    with pytest.raises(InputError, match="--views says 5x5"):
        read_lightfield(tmp_path / "a.npy", axes=axes, views=5)


def append_pages(path, views):
    for view in views:
        tifffile.imwrite(path, view, append=True)


@pytest.mark.parametrize(
    "save",
    [
        tifffile.imwrite,
        append_pages,
        lambda path, views: tifffile.imwrite(path, views.reshape(6, 6, 48, 60, 3)),
        lambda path, views: tifffile.imwrite(path, np.moveaxis(views, -1, 1), imagej=True, metadata={"axes": "ZCYX"}),
        lambda path, views: Image.fromarray(views[0]).save(
            path, append_images=map(Image.fromarray, views[1:]), save_all=True
        ),
    ],
)
def test_tiff_pages_are_views(tmp_path, scene, save):
    save(tmp_path / "a.tif", scene.reshape(36, 48, 60, 3))
    assert np.array_equal(read_lightfield(tmp_path / "a.tif"), scene)


def test_mismatched_pages_and_animations_are_rejected(tmp_path, scene):
    append_pages(tmp_path / "a.tif", [*scene[0, :4], scene[0, 0, :9]])
    Image.fromarray(scene[0, 0]).save(tmp_path / "a.png", append_images=[Image.fromarray(scene[5, 5])], save_all=True)
    for name, message in (("a.tif", "different sizes"), ("a.png", "animation")):
        with pytest.raises(InputError, match=message):
            read_lightfield(tmp_path / name)


def test_non_square_mosaic_needs_views(tmp_path, scene):
    imagecodecs.imwrite(tmp_path / "a.png", join_side_by_side(scene[:5, :3]))
    assert np.array_equal(read_lightfield(tmp_path / "a.png", views=(5, 3)), scene[:5, :3])
    imagecodecs.imwrite(tmp_path / "b.png", join_side_by_side(scene[:, :3]))
    with pytest.raises(InputError, match="--views 6x3"):
        read_lightfield(tmp_path / "b.png")


@pytest.mark.parametrize("layout", ["views", "macropixels"])
def test_mosaic_comment_overrides_eslf_name(tmp_path, layout):
    flat = np.full((7, 7, 14, 28), 9, np.uint8)
    for suffix in ("png", "jpg", "tif", "ppm"):
        write_lightfield(tmp_path / f"flower_eslf.{suffix}", flat, mosaic=layout)
        assert np.array_equal(read_lightfield(tmp_path / f"flower_eslf.{suffix}"), flat)


def test_detected_layout_overrides_eslf_name(tmp_path):
    views = convert_dtype(SceneRenderer(0).render(7, 28, 42, max_disparity=0.3), "u1")
    imagecodecs.imwrite(tmp_path / "flower_eslf.png", join_side_by_side(views))
    assert np.array_equal(read_lightfield(tmp_path / "flower_eslf.png"), views)


def test_big_endian_values_and_non_utf8_name(tmp_path):
    for suffix in ("", ".png", ".tif", ".ppm", ".npz", ".mat"):
        write_lightfield(path := tmp_path / (os.fsdecode(b"caf\xe9") + suffix), convert_dtype(VALUES, ">u2"))
        assert np.array_equal(read_lightfield(path), convert_dtype(VALUES, "u2"))


@pytest.mark.parametrize(
    ("suffix", "message"), [("gif", "not write"), ("EXR", "not write"), ("mp4", "is a video format")]
)
def test_unsupported_suffix_creates_no_directory(tmp_path, scene, suffix, message):
    with pytest.raises(InputError, match=message):
        write_lightfield(tmp_path / f"out.{suffix}", scene)
    assert not any(tmp_path.iterdir())


def test_codecs_are_imported_lazily(tmp_path):
    program = """
import sys, numpy, runtime
runtime.write_lightfield(sys.argv[1], numpy.zeros((2, 2, 8, 8)))
runtime.read_lightfield(sys.argv[1])
assert not {"PIL", "scipy", "h5py", "tifffile", "imagecodecs", "netpbmfile", "av"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.npy"], check=True)


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.npz", lambda path: np.savez(path, left=VALUES, right=VALUES), "left, right.*variable LF"),
        ("a.npy", lambda path: np.save(path, VALUES * 255), r"\[0, 1\]"),
        ("a.npy", lambda path: np.save(path, VALUES[0, 0, 0, 0]), r"\(U, V, H, W\)"),
        ("a.npy", lambda path: np.save(path, np.array([print])), "corrupt"),
        ("a.mat", lambda path: path.write_text("text"), "corrupt"),
        ("a.h5", lambda path: h5py.File(path, "w").close(), "contains no array"),
        ("a.lfp", lambda path: path.touch(), "unsupported suffix"),
        ("a.png", lambda path: None, "does not exist"),
    ],
)
def test_error_names_file_and_cause(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_lightfield(tmp_path / name)


def test_oversized_headers_are_rejected_before_allocation(tmp_path):
    def create_png_header(size):
        chunks = [b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0), b"IDAT"]
        return b"\x89PNG\r\n\x1a\n" + b"".join(
            struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
        )

    shape, header = (5, 5, 90_000, 90_000), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("LF.npy", header.getvalue())
    (tmp_path / "a.png").write_bytes(create_png_header(90_000))
    (tmp_path / "a.ppm").write_bytes(b"P6\n90000 90000\n255\n")
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((2, 2), np.uint8))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[tag].overwrite(90_000)
    for name, variable in (("a.mat", "LF"), ("a.h5", "data")):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset(variable, shape, "u1", chunks=True)
    (tmp_path / "views").mkdir()
    for index in range(25):
        (tmp_path / "views" / f"{index}.png").write_bytes(create_png_header(20_000))  # each alone is within the limit

    program = """
import sys, runtime
for path in sys.argv[1:]:
    try: runtime.read_lightfield(path)
    except runtime.InputError as error: print(error)
"""
    process = subprocess.run(
        [sys.executable, "-c", program, *tmp_path.iterdir()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30)),
        capture_output=True,
        text=True,
        check=True,
    )
    assert ["over the limit" in line for line in process.stdout.splitlines()] == [True] * 8, process.stdout
