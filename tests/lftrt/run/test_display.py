"""The output of `lftrt run` displays as its input does. Pillow and FFmpeg act as the viewers."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from runtime import InputError, read_lightfield
from tests.support.sequences import FRAMES, run_cli, save_videos

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
DISPLAY_P3_COLORANTS = (0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
PROPHOTO_COLORANTS = (0.7977, 0.288, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)


def create_profile(colorants):
    """Return the sRGB profile with other red, green and blue `colorants`."""
    profile = bytearray(SRGB_PROFILE)
    for tag, values in zip((b"rXYZ", b"gXYZ", b"bXYZ"), colorants, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(65536 * value) for value in values))
    return bytes(profile)


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def save_stills(directory, suffix="png", **options):
    """Save a sequence of two frames, and return the directory of its first."""
    for t, u, v in np.ndindex(2, 2, 2):
        (directory / f"frame{t}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(FRAMES[t, u, v]).save(directory / f"frame{t}/{u}_{v}.{suffix}", **options)
    return directory / "frame0"


def render_image(path):
    with Image.open(path) as image:
        return np.array(ImageOps.exif_transpose(image).convert("RGB"))


def render_video(path):
    """Return the first frame of `path`, with each pixel moved by the display matrix as ISO 14496-12 specifies."""
    with av.open(path) as container:
        frame = next(container.decode())
    pixels, side_data = frame.to_ndarray(format="rgb24"), frame.side_data.get("DISPLAYMATRIX")
    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2] // 65536 if side_data else np.eye(2, dtype=int)
    points = np.moveaxis(np.indices(pixels.shape[:2])[::-1], 0, -1) @ matrix
    x, y = np.moveaxis(points - points.min((0, 1)), -1, 0)
    result = np.zeros((y.max() + 1, x.max() + 1, 3), np.uint8)
    result[y, x] = pixels
    return result


@pytest.fixture
def run(tiny_lfamf_bundle, identity_pipeline):
    def run_successfully(*arguments):
        assert run_cli("run", tiny_lfamf_bundle, *arguments) == 0

    return run_successfully


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_through_every_format(run, tmp_path, orientation):
    frame = save_stills(tmp_path / "in", exif=create_exif(orientation))
    expected = render_image(frame / "0_1.png")
    for suffix in ("png", "tif", "webp", "bmp", "ppm"):
        run(frame, "-o", tmp_path / suffix, "--format", suffix)
        assert np.array_equal(render_image(tmp_path / suffix / f"view_01_02.{suffix}"), expected), suffix
    for suffix in ("mkv", "avi"):
        run(frame.parent, "-o", tmp_path / suffix, "--format", suffix)
        assert np.array_equal(render_video(tmp_path / suffix / f"view_01_02.{suffix}"), expected), suffix
    run(tmp_path / "mkv", "-o", tmp_path / "back")
    assert np.array_equal(render_image(tmp_path / "back/frame_000000/view_01_02.png"), expected)
    for name in ("mosaic.png", "mosaic.bmp"):
        run(frame, "-o", tmp_path / name)
    assert np.array_equal(render_image(tmp_path / "mosaic.png"), render_image(tmp_path / "mosaic.bmp"))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_stills_keep_profile_orientation_and_aspect(run, tmp_path, capsys, suffix):
    profile = create_profile(PROPHOTO_COLORANTS)
    frame = save_stills(tmp_path / "in", "jpg", icc_profile=profile, exif=create_exif(6), dpi=(300, 400))
    run(frame, "-o", tmp_path / "first", "--format", suffix)
    assert ("cannot store the input's pixel aspect" in capsys.readouterr().err) == (suffix == "webp")
    run(tmp_path / "first", "-o", tmp_path / "second", "--disparity")
    with (
        Image.open(tmp_path / "second/view_01_01.png") as image,
        Image.open(tmp_path / "second_disparity.tif") as disparity,
    ):
        assert image.info["icc_profile"] == profile and image.info.get("aspect") == (
            None if suffix == "webp" else (3, 4)
        )
        assert image.getexif()[ExifTags.Base.Orientation] == disparity.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize("output", ["out.mp4", "out.mov", "out.mkv"])
def test_video_keeps_rotation_aspect_and_color(run, tmp_path, output):
    tags = {"sample_aspect_ratio": Fraction(4, 3), "color_primaries": 12, "color_trc": 1}
    source = save_videos(tmp_path / "in", configure_stream=lambda stream: stream.set_display_rotation(-90), **tags)
    run(source, "-o", tmp_path / output)
    with av.open(tmp_path / output) as container:
        frame, pixel_aspect = next(container.decode()), container.streams.video[0].sample_aspect_ratio
    assert (frame.rotation, pixel_aspect, frame.color_primaries, frame.color_trc) == (-90, Fraction(4, 3), 12, 1)


@pytest.mark.parametrize(
    ("profile", "primaries", "has_warning"),
    [
        pytest.param(SRGB_PROFILE, 1, False, id="sRGB"),
        pytest.param(create_profile(DISPLAY_P3_COLORANTS), 12, False, id="Display P3"),
        pytest.param(create_profile(PROPHOTO_COLORANTS), 2, True, id="ProPhoto"),
    ],
)
def test_profile_becomes_video_tags_or_a_warning(run, tmp_path, capsys, profile, primaries, has_warning):
    run(save_stills(tmp_path / "in", icc_profile=profile).parent, "-o", tmp_path / "out.mp4")
    with av.open(tmp_path / "out.mp4") as container:
        assert next(container.decode()).color_primaries == primaries
    assert (".mp4 cannot store the input's color space" in capsys.readouterr().err) == has_warning


@pytest.mark.parametrize(("name", "content"), [(b"gAMA", struct.pack(">I", 100_000)), (b"cICP", bytes([9, 16, 0, 1]))])
def test_png_keeps_color_chunks(run, tmp_path, name, content):
    (chunks := PngImagePlugin.PngInfo()).add(name, content)
    run(save_stills(tmp_path / "in", pnginfo=chunks), "-o", tmp_path / "out.png")
    assert name + content in (tmp_path / "out.png").read_bytes()


def test_views_must_share_a_color_space(tmp_path):
    frame, image = save_stills(tmp_path), Image.fromarray(FRAMES[0, 1, 1])
    image.save(frame / "1_1.png", icc_profile=SRGB_PROFILE, exif=create_exif(0), dpi=(96, 96))
    assert np.array_equal(read_lightfield(frame), FRAMES[0])
    image.save(frame / "1_1.png", icc_profile=create_profile(DISPLAY_P3_COLORANTS))
    with pytest.raises(InputError, match=r"1_1\.png has color space .*, but 0_0\.png has sRGB"):
        read_lightfield(frame)
