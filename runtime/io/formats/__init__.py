"""Maps each suffix to its codec module. To add a format, add a module here and an entry in `FORMATS`.

A module, with its codec library, is imported on first use. Its interface depends on the file kind:

    IMAGE  read_image(path, image_count) -> DecodedImage    write_image(file, pixels, comment, display)
    ARRAY  read_array(path, hints) -> ReadResult            write_array(file, lightfield)

Before it allocates, a reader checks from the header that the file (or `image_count` such files) is within the size
limit. A writer gets an `OutputFile`, whose name has the suffix.
"""

import enum
import importlib
import math
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from ...errors import InputError


class FileKind(enum.Enum):
    IMAGE = enum.auto()  # one view, a mosaic, or one view per page
    ARRAY = enum.auto()  # a complete light field
    VIDEO = enum.auto()  # one image per frame


class DisplayTag(enum.Flag):
    """The kinds of display metadata that a format can store."""

    NONE = 0
    ORIENTATION = enum.auto()
    PIXEL_ASPECT = enum.auto()
    ICC_PROFILE = enum.auto()
    CODE_POINTS = enum.auto()
    GAMMA = enum.auto()


@dataclass(frozen=True)
class FileFormat:
    kind: FileKind
    module_name: str | None = None  # None for video, which only `lftrt run` reads and writes
    is_uint8_only: bool = False
    display_tags: DisplayTag = DisplayTag.NONE
    max_side: float = math.inf  # of an image, in pixels
    max_padded_area: float = math.inf  # of an image with `FFMPEG_PADDING` added to both sides
    max_bytes: float = math.inf  # of an image's or array's values

    def load_module(self) -> ModuleType:
        return importlib.import_module(f".{self.module_name}", __name__)


FFMPEG_PADDING, FFMPEG_MAX_AREA = 128, 2**28 - 1
PHOTO_TAGS = DisplayTag.ORIENTATION | DisplayTag.PIXEL_ASPECT | DisplayTag.ICC_PROFILE
VIDEO_TAGS = DisplayTag.ORIENTATION | DisplayTag.PIXEL_ASPECT | DisplayTag.CODE_POINTS
FORMATS = {
    ".png": FileFormat(FileKind.IMAGE, "bitmaps", display_tags=~DisplayTag.NONE, max_side=1_000_000),
    **dict.fromkeys(
        (".jpg", ".jpeg"),
        FileFormat(FileKind.IMAGE, "bitmaps", is_uint8_only=True, display_tags=PHOTO_TAGS, max_side=65_500),
    ),
    ".bmp": FileFormat(
        FileKind.IMAGE, "bitmaps", is_uint8_only=True, display_tags=DisplayTag.PIXEL_ASPECT, max_bytes=4 * 10**9
    ),
    ".webp": FileFormat(
        FileKind.IMAGE,
        "bitmaps",
        is_uint8_only=True,
        display_tags=DisplayTag.ORIENTATION | DisplayTag.ICC_PROFILE,
        max_side=16_383,
    ),
    **dict.fromkeys((".tif", ".tiff"), FileFormat(FileKind.IMAGE, "tiff", display_tags=PHOTO_TAGS)),
    **dict.fromkeys((".ppm", ".pgm", ".pnm"), FileFormat(FileKind.IMAGE, "netpbm")),
    ".npy": FileFormat(FileKind.ARRAY, "npy"),
    ".npz": FileFormat(FileKind.ARRAY, "npz"),
    ".mat": FileFormat(FileKind.ARRAY, "matlab", max_bytes=2**31 - 1),  # the limit of version 5
    **dict.fromkeys((".h5", ".hdf5"), FileFormat(FileKind.ARRAY, "hdf5")),
    **dict.fromkeys(
        (".mp4", ".mov"),
        FileFormat(FileKind.VIDEO, display_tags=VIDEO_TAGS, max_side=16_384, max_padded_area=FFMPEG_MAX_AREA),
    ),
    ".mkv": FileFormat(FileKind.VIDEO, display_tags=VIDEO_TAGS, max_padded_area=FFMPEG_MAX_AREA),
    ".avi": FileFormat(
        FileKind.VIDEO, display_tags=DisplayTag.PIXEL_ASPECT, max_side=65_535, max_padded_area=FFMPEG_MAX_AREA
    ),
}


def get_file_kind(path: Path) -> FileKind | None:
    file_format = FORMATS.get(path.suffix.lower())
    return file_format.kind if file_format else None


def load_codec(path: Path) -> ModuleType:
    return FORMATS[path.suffix.lower()].load_module()


def list_suffixes(*kinds: FileKind) -> list[str]:
    return [suffix for suffix, file_format in FORMATS.items() if file_format.kind in kinds]


def check_capacity(suffix: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise unless a file of `suffix` can store one image, or one array, of `shape` and `dtype`."""
    file_format, (height, width) = FORMATS[suffix.lower()], shape[:2]
    if file_format.is_uint8_only and dtype != np.uint8:
        raise InputError(f"{suffix} supports only uint8, but the light field is {dtype}; use .png or .tif")
    alternatives = "write a file per view, fewer views with --only, or .npy"
    if (byte_count := math.prod(shape) * dtype.itemsize) > file_format.max_bytes:
        raise InputError(
            f"{suffix} supports {file_format.max_bytes / 2**30:.3g} GiB, but the light field has "
            f"{byte_count / 2**30:.2f} GiB; {alternatives}"
        )
    if max(height, width) > file_format.max_side:
        raise InputError(
            f"{suffix} supports {file_format.max_side} pixels a side, but the image is {height}x{width}; {alternatives}"
        )
    if (height + FFMPEG_PADDING) * (width + FFMPEG_PADDING) > file_format.max_padded_area:
        raise InputError(f"{suffix} supports about 260 megapixels, but the image is {height}x{width}; {alternatives}")
