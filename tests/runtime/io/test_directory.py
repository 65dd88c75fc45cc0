"""Reading and writing directories with one image per view."""

import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from runtime import InputError, read_lightfield, write_lightfield
from runtime.io.formats import bitmaps

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 12345\n"


def create_lightfield(size, *channels, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (size, size, 6, 9, *channels), dtype)


def save_views(directory, lightfield, name, save=lambda path, view: Image.fromarray(view).save(path)):
    directory.mkdir(exist_ok=True)
    for row, column in np.ndindex(lightfield.shape[:2]):
        save(directory / name(row, column), lightfield[row, column])
    return directory


@pytest.mark.parametrize(
    "name",
    [
        lambda u, v: f"view_{u + 1:02}_{v + 1:02}.png",
        lambda u, v: f"{u + 8}_{v + 9}.BMP",
        lambda u, v: f"out_{u:02}_{v:02}_{-40.5 * (u - 1) + v / 100:f}_{33.25 * (v - 2):f}.png",
        lambda u, v: f"2067_{6 * u + 1:02}_{6 * v + 1:02}.png",
        lambda u, v: f"{v:03}_{u:03}.ppm",
        lambda u, v: f"IMG_0001_{10 * u + (v if u % 2 else 3 - v):03}_{u:02}_{v:02}.png",
        lambda u, v: f"input_Cam{4 * u + v:03}.png",
        lambda u, v: f"pos_{u / 2 - 0.5:g}_{v * 0.25:.2f}.png",
        lambda u, v: f"input_Cam{9 * u + v + 20:03}.png",
        lambda u, v: f"scène 2 img-{4 * u + v + 1}.tif",
    ],
)
def test_naming_schemes_ignore_stray_files(tmp_path, name):
    lightfield = create_lightfield(4, 3)
    directory = save_views(tmp_path / "my scène", lightfield, name)
    save_views(directory, lightfield[..., 0], lambda u, v: f"depth_{u}_{v}.png")
    Image.new("L", (3, 3)).save(directory / "preview.png")
    for stray in ("Thumbs.db", ".DS_Store", "._" + name(0, 0), "parameters.cfg"):
        (directory / stray).write_text("stray")
    assert np.array_equal(read_lightfield(directory), lightfield)


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_bit_depths_and_channels(tmp_path, dtype, channels):
    lightfield = create_lightfield(2, *channels, dtype=dtype)
    save_views(tmp_path, lightfield, "{}_{}.png".format, imagecodecs.imwrite)
    expected = {(2,): lightfield[..., 0], (4,): lightfield[..., :3]}.get(channels, lightfield)
    np.testing.assert_array_equal(read_lightfield(tmp_path), expected, strict=True)


@pytest.mark.parametrize("suffix", ["png", "bmp", "tif"])
def test_palette_images_are_read_as_rgb(tmp_path, suffix):
    def save(path, view):
        colors, indices = np.unique(view.reshape(-1, 3), axis=0, return_inverse=True)
        image = Image.frombytes("P", view.shape[1::-1], indices.astype(np.uint8).tobytes())
        image.putpalette(colors.tobytes())
        image.save(path)

    lightfield = create_lightfield(2, 3)
    save_views(tmp_path, lightfield, f"{{}}_{{}}.{suffix}".format, save)
    result = read_lightfield(tmp_path)
    np.testing.assert_allclose(result / np.iinfo(result.dtype).max, lightfield / 255, atol=1 / 255)


def test_planar_16_bit_tiff(tmp_path):
    def save(path, view):
        tifffile.imwrite(path, np.moveaxis(view, -1, 0), photometric="rgb", planarconfig="separate", compression="lzw")

    lightfield = create_lightfield(2, 3, dtype=np.uint16)
    assert np.array_equal(read_lightfield(save_views(tmp_path, lightfield, "{}_{}.tiff".format, save)), lightfield)


def test_10_bit_ppm_keeps_every_level(tmp_path):
    lightfield = create_lightfield(2, 3, dtype=np.uint16) >> 6
    save_views(
        tmp_path,
        lightfield,
        "v{}_{}.ppm".format,
        lambda path, view: path.write_bytes(b"P6\n9 6\n1023\n" + view.astype(">u2").tobytes()),
    )
    assert np.array_equal(np.rint(read_lightfield(tmp_path) / 65535 * 1023), lightfield)


def create_remover(*names):
    return lambda directory: [(directory / name).unlink() for name in names]


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("{}_{}.png".format, create_remover("1_2.png"), "is missing view 1, 2"),
        ("{}_{}.png".format, create_remover("1_0.png", "1_1.png", "1_2.png", "1_3.png"), "is missing view 1, 0"),
        (lambda u, v: f"{4 * u + v}.png", create_remover("7.png"), "is missing number 7"),
        (lambda u, v: f"{4 * u + v}.png", create_remover("15.png"), "15 views, not a square"),
        (
            "{}_{}.png".format,
            lambda directory: Image.new("RGB", (5, 5)).save(directory / "2_2.png"),
            r"2_2\.png is uint8 \(5, 5, 3\)",
        ),
        ("{}_{}.png".format, lambda directory: (directory / "2_2.png").write_bytes(b"\x89PNG"), r"2_2\.png is corrupt"),
        (
            "{}_{}.png".format,
            lambda directory: save_views(directory, create_lightfield(4), "b{}_{}.png".format),
            "two series",
        ),
        ("{}_{}.png".format, lambda directory: (directory / "2_2.png").write_text(LFS_POINTER), "Git LFS pointer"),
        ("{}_{}.png".format, lambda directory: (directory / "2_2.png").write_text(""), r"2_2\.png is empty"),
        ("{}_{}.png".format, lambda directory: [path.unlink() for path in directory.iterdir()], "no series"),
    ],
)
def test_error_names_missing_or_invalid_view(tmp_path, name, corrupt, message):
    corrupt(save_views(tmp_path, create_lightfield(4, 3), name))
    with pytest.raises(InputError, match=message):
        read_lightfield(tmp_path)


def test_sidecar_words_match_whole_words_only(tmp_path):
    save_views(tmp_path, create_lightfield(5, 3), "dispenser_{}_{}.png".format)
    save_views(tmp_path, create_lightfield(2, 3), lambda u, v: f"result_{2 * u + v}.png")
    assert np.array_equal(read_lightfield(tmp_path), create_lightfield(5, 3))


@pytest.mark.parametrize("name", ["frame{0:03}_{1}_{2}.png", "cam0{3}_{0:04}.png", "cam_{1}_{2}/{0}.png"])
def test_sequence_is_rejected_as_single_frame(tmp_path, name):
    for time, u, v in np.ndindex(4, 2, 2):
        (path := tmp_path / name.format(time, u, v, 2 * u + v)).parent.mkdir(exist_ok=True)
        Image.new("L", (5, 5)).save(path)
    with pytest.raises(InputError, match="several frames"):
        read_lightfield(tmp_path)


def test_layout_hints_are_applied_or_rejected(tmp_path):
    flat_directory = save_views(tmp_path / "flat_directory", create_lightfield(4), lambda u, v: f"{4 * u + v}.png")
    assert np.array_equal(read_lightfield(flat_directory, views=(2, 8)), create_lightfield(4).reshape(2, 8, 6, 9))
    grid_directory = save_views(tmp_path / "grid_directory", create_lightfield(4), "{}_{}.png".format)
    assert np.array_equal(read_lightfield(grid_directory, axes="VU"), create_lightfield(4).swapaxes(0, 1))
    for directory in (flat_directory, grid_directory):
        with pytest.raises(InputError, match="--views"):
            read_lightfield(directory, views=3)


def test_premultiplied_alpha_is_undone(tmp_path):
    def save(path, view):
        samples = np.dstack([view * 0.5, np.full(view.shape[:2], 0.5)]) * 65535
        tifffile.imwrite(path, samples.round().astype(np.uint16), photometric="rgb", extrasamples=["assocalpha"])

    lightfield = create_lightfield(2, 3) / 255
    save_views(tmp_path, lightfield, "{}_{}.tif".format, save)
    np.testing.assert_allclose(read_lightfield(tmp_path) / 65535, lightfield, atol=1e-4)


@pytest.mark.parametrize(("suffix", "options"), [("tif", {}), ("tif", {"compression": "jpeg"}), ("jpg", {})])
def test_cmyk_is_rejected(tmp_path, suffix, options):
    for index in range(4):
        Image.new("CMYK", (16, 16)).save(tmp_path / f"{index}.{suffix}", **options)
    with pytest.raises(InputError, match="save it as RGB"):
        read_lightfield(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_mixed_exif_orientations_are_rejected(tmp_path, suffix):
    for index, orientation in enumerate([1, 1, 3, 1]):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.new("RGB", (16, 16)).save(tmp_path / f"{index}.{suffix}", exif=exif)
    with pytest.raises(InputError, match=rf"2\.{suffix} has orientation 3, but 0\.{suffix} has 1"):
        read_lightfield(tmp_path)


def test_write_replaces_only_views_with_its_names(tmp_path):
    write_lightfield(tmp_path, create_lightfield(4, 3))
    (tmp_path / "view_1_2.bak").mkdir()
    user_files = [tmp_path / name for name in ("view_03_04.psd", "view_1_1.xmp", "view_1_2.bak/a", "favorite.png")]
    for path in user_files:
        shutil.copy(tmp_path / "view_01_01.png", path)
    write_lightfield(tmp_path, deeper := create_lightfield(4, 3, dtype=np.uint16))
    with pytest.raises(InputError, match=r"view_01_03\.png would be mixed"):
        write_lightfield(tmp_path, create_lightfield(2, 3))
    assert np.array_equal(read_lightfield(tmp_path), deeper) and all(path.exists() for path in user_files)


def test_write_rejects_mixing_with_user_views(tmp_path):
    save_views(tmp_path, create_lightfield(3), lambda u, v: f"view_0{u + 1}_0{v + 1}.png")
    with pytest.raises(InputError, match=r"view_01_03\.png would be mixed"):
        write_lightfield(tmp_path, create_lightfield(2))
    assert np.array_equal(read_lightfield(tmp_path), create_lightfield(3))


@pytest.mark.parametrize("has_existing_output", [False, True])
def test_interrupted_write_changes_nothing(tmp_path, monkeypatch, has_existing_output):
    def write_and_interrupt(file, *arguments):
        file.write(b"partial")
        raise KeyboardInterrupt

    if has_existing_output:
        write_lightfield(tmp_path / "out", create_lightfield(2))
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    monkeypatch.setattr(bitmaps, "write_image", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_lightfield(tmp_path / "out", create_lightfield(3))
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
