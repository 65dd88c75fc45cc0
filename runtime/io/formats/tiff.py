"""TIFF, including multi-page files. It is the only image format that stores floats."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ...errors import InputError
from ...image import check_size, quantize_array
from ..atomic_write import OutputFile
from ..common import DecodedImage, drop_alpha, rescale_to_full_range
from ..display import DisplayMetadata, compute_pixel_aspect, parse_orientation

ORIENTATION_TAG = 274


def read_image(path: Path, image_count: int) -> DecodedImage:
    with tifffile.TiffFile(path) as tiff:
        stacks = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series[:1]
        first, page = stacks[0], stacks[0].keyframe
        if any((series.shape, series.dtype) != (first.shape, first.dtype) for series in stacks):
            raise InputError(f"{path} has pages of different sizes or dtypes; keep only the views in it")
        check_size((image_count, len(stacks), *first.shape), path)
        pixels, axes = first.asarray(), first.axes
        if len(stacks) > 1:  # pages that were appended individually
            pixels, axes = np.stack([pixels, *(series.asarray() for series in stacks[1:])]), "I" + axes

        # ImageJ stores each color channel on its own page.
        has_color_pages = "C" in axes and pixels.shape[axes.index("C")] == 3
        color_axis = "S" if "S" in axes else "C" if has_color_pages else None
        pixels = np.moveaxis(pixels, axes.index(color_axis), -1) if color_axis else pixels[..., None]
        return DecodedImage(
            _convert_to_gray_or_rgb(pixels, page, path),
            page_axis_count=pixels.ndim - 3,
            comment=page.software,
            display=DisplayMetadata(
                orientation=parse_orientation(page.tags.valueof(ORIENTATION_TAG)),
                pixel_aspect=compute_pixel_aspect(*page.resolution),
                icc_profile=page.iccprofile or b"",
            ),
        )


def write_image(file: OutputFile, pixels: np.ndarray, comment: str, display: DisplayMetadata) -> None:
    tifffile.imwrite(
        file,
        pixels,
        photometric="rgb" if pixels.ndim == 3 else "minisblack",
        software=comment,
        iccprofile=display.icc_profile or None,
        resolution=display.dpi,
        extratags=[(ORIENTATION_TAG, "H", 1, display.orientation, True)],
    )


def _convert_to_gray_or_rgb(samples: np.ndarray, page: Any, path: Path) -> np.ndarray:
    if page.photometric == PHOTOMETRIC.PALETTE and samples.shape[-1] == 1:
        return page.colormap.T[samples[..., 0]]
    was_converted = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if not (was_converted or page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)) or samples.shape[-1] > 4:
        raise InputError(f"{path} is neither RGB nor grayscale; save it as RGB")
    if samples.dtype.kind == "u" and page.bitspersample <= 16:
        samples = rescale_to_full_range(samples, 2**page.bitspersample - 1)
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:  # premultiplied alpha
        alpha = samples[..., -1:].astype(np.float32)
        samples = quantize_array(samples / np.where(alpha > 0, alpha, 1), samples.dtype)
    return drop_alpha(samples)
