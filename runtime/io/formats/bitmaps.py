"""PNG, JPEG, BMP and WebP, identified by magic bytes. PNG pixels bypass Pillow, which truncates 16-bit color."""

import io
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from ...errors import InputError
from ...image import check_size
from ..atomic_write import OutputFile
from ..common import DecodedImage, convert_to_integers, drop_alpha
from ..display import DisplayMetadata, compute_pixel_aspect, parse_orientation

# Used instead of `Image.open`, whose own size limit is below the size of a large mosaic.
READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RI": WebPImagePlugin.WebPImageFile,
}
GRAY_MODES = ("1", "L", "LA", "I", "I;16")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
PNG_GAMMA_SCALE = 100_000
STANDARD_GAMMA_RANGE = (0.44, 0.46)


def read_image(path: Path, image_count: int) -> DecodedImage:
    content = path.read_bytes()
    if content[:2] not in READERS:
        raise ValueError("not a PNG, JPEG, BMP or WebP image")
    with READERS[content[:2]](io.BytesIO(content)) as image:
        if image.mode == "CMYK":
            raise InputError(f"{path} is CMYK, whose colors are device-dependent; save it as RGB")
        if getattr(image, "n_frames", 1) > 1:
            raise InputError(f"{path} is an animation; save its frames as separate images")
        mode = "L" if image.mode in GRAY_MODES else "RGB"
        check_size((image_count, image.height, image.width, len(mode)), path)
        comment, display = str(image.info.get("comment", "")), _read_display(image, content)
        pixels = imagecodecs.png_decode(content) if image.format == "PNG" else np.asarray(image.convert(mode))
    return DecodedImage(drop_alpha(np.atleast_3d(pixels)), comment=comment, display=display)


def write_image(file: OutputFile, pixels: np.ndarray, comment: str, display: DisplayMetadata) -> None:
    if file.name.lower().endswith(".png"):
        _write_png(file, convert_to_integers(pixels), comment, display)
        return
    metadata = {
        "comment": comment,
        "icc_profile": display.icc_profile,
        "dpi": display.dpi,
        "exif": _build_exif(display),
    }
    Image.fromarray(pixels).save(file, None, quality=95, subsampling=0, lossless=True, **metadata)


def _read_display(image: Image.Image, content: bytes) -> DisplayMetadata:
    info = image.info
    display = DisplayMetadata(
        # The base class's method reads only the header; PNG's override would decode the whole image.
        orientation=parse_orientation(Image.Image.getexif(image).get(ExifTags.Base.Orientation)),
        pixel_aspect=compute_pixel_aspect(*(info.get("aspect") or info.get("jfif_density") or info.get("dpi", (1, 1)))),
        icc_profile=info.get("icc_profile") or b"",
    )
    gamma = None if "srgb" in info else info.get("gamma")
    if gamma and not STANDARD_GAMMA_RANGE[0] < gamma < STANDARD_GAMMA_RANGE[1]:
        display = replace(display, gamma=gamma)
    if image.format == "PNG":  # Pillow does not expose the cICP chunk
        file = io.BytesIO(content)
        file.seek(len(PNG_SIGNATURE))
        chunks = PngImagePlugin.ChunkStream(file)
        while (header := chunks.read())[0] != b"IDAT":
            name, position, length = header
            if name == b"cICP":
                display = replace(display, primaries=content[position], transfer=content[position + 1])
            file.seek(position + length + 4)
    return display


def _build_exif(display: DisplayMetadata) -> bytes:
    if display.orientation == 1:
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = display.orientation
    return exif.tobytes()


def _write_png(file: OutputFile, pixels: np.ndarray, comment: str, display: DisplayMetadata) -> None:
    """Encode `pixels` with fast settings, since writing views is most of a run's time outside the network.

    `png_encode` writes no metadata, so those chunks are inserted directly after the header.
    """
    png = imagecodecs.PNG
    data = memoryview(imagecodecs.png_encode(pixels, level=1, strategy=png.STRATEGY.RLE, filter=png.FILTER.UP))
    file.write(data[:PNG_HEADER_BYTES])
    for name, content in _build_png_metadata(comment, display):
        PngImagePlugin.putchunk(file, name, content)
    file.write(data[PNG_HEADER_BYTES:])


def _build_png_metadata(comment: str, display: DisplayMetadata) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and content of each chunk."""
    yield b"tEXt", b"comment\0" + comment.encode()
    if display.has_code_points and not display.has_standard_color:
        yield b"cICP", bytes([display.primaries, display.transfer, 0, 1])  # RGB, in the full range
    if display.icc_profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(display.icc_profile)
    if display.gamma:
        yield b"gAMA", struct.pack(">I", round(display.gamma * PNG_GAMMA_SCALE))
    if display.pixel_aspect != 1:
        yield b"pHYs", struct.pack(">IIB", display.pixel_aspect.denominator, display.pixel_aspect.numerator, 0)
    if exif := _build_exif(display):
        yield b"eXIf", exif.removeprefix(b"Exif\0\0")
