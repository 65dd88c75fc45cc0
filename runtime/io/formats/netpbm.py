"""PPM and PGM, at their full bit depth. Pillow would truncate 10 bits to 8."""

from pathlib import Path

import netpbmfile
import numpy as np

from ...image import check_size
from ..atomic_write import OutputFile
from ..common import DecodedImage, convert_to_integers, drop_alpha, rescale_to_full_range
from ..display import DisplayMetadata


def read_image(path: Path, image_count: int) -> DecodedImage:
    with netpbmfile.NetpbmFile(path) as file:
        check_size((image_count, *file.shape), path)
        pixels = rescale_to_full_range(file.asarray(), file.maxval)
        pixels = drop_alpha(pixels) if file.depth > 1 else pixels
        return DecodedImage(pixels, page_axis_count=int(file.frames > 1), comment=file.header)


def write_image(file: OutputFile, pixels: np.ndarray, comment: str, display: DisplayMetadata) -> None:
    pixels = convert_to_integers(pixels)
    magic = "P6" if pixels.ndim == 3 else "P5"
    white_level = np.iinfo(pixels.dtype).max
    netpbmfile.imwrite(file, pixels, magicnumber=magic, maxval=white_level, comment=comment)  # type: ignore[arg-type]
