"""The options, results and pixel conversions that all readers share."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..errors import InputError, LftrtError
from ..image import get_full_scale, quantize_array, to_float
from .display import NO_METADATA, DisplayMetadata

Grid = tuple[int, int]  # rows and columns of views
Result = TypeVar("Result")
# The first bytes of the text files that version control leaves in place of a large file, and the command to fetch it.
POINTER_FILES = {
    b"version https://git-lfs": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}


@dataclass(frozen=True)
class MosaicSpec:
    """The arrangement of the views in a mosaic."""

    layout: str  # a key of mosaic.LAYOUTS
    grid: Grid


@dataclass(frozen=True, kw_only=True)
class LayoutHints:
    """The layout that the user specifies for input files. A hint that applies is used or rejected, never ignored."""

    mosaic: str | None = None
    views: Grid | None = None
    axes: str | None = None  # in the user's case, which sequence journals hash; readers use `axis_names`
    validate_grid: bool = True  # whether to validate an inferred grid against the pixels
    default_mosaic: MosaicSpec | None = None  # for a mosaic whose layout cannot be detected

    def __post_init__(self) -> None:
        if self.views and min(self.views) < 1:
            raise InputError(f"--views must have at least 1 row and 1 column, got {format_shape(self.views)}")

    @property
    def axis_names(self) -> str:
        return (self.axes or "").upper()


@dataclass(frozen=True)
class ReadResult:
    """A light field, and how its files were interpreted."""

    lightfield: np.ndarray
    source_description: str  # completes "5x5 views, ..."
    is_grid_inferred: bool = False  # the file does not specify its grid
    mosaic_spec: MosaicSpec | None = None
    display: DisplayMetadata = NO_METADATA


@dataclass(frozen=True)
class DecodedImage:
    """The content of an image file: (H, W) or (H, W, 3), preceded by any page axes."""

    pixels: np.ndarray
    page_axis_count: int = 0
    comment: str = ""
    display: DisplayMetadata = NO_METADATA


@dataclass(frozen=True)
class BenchmarkPair:
    """The luma of a network's input, and of its ground truth."""

    input_views: np.ndarray
    ground_truth: np.ndarray


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def map_in_threads(function: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    """Return `map(function, *arguments)`, computed on a thread per usable CPU. The codecs release the GIL."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "lftrt-codec") as pool:
        return list(pool.map(function, *arguments))


@contextlib.contextmanager
def wrap_decoder_errors(path: Path) -> Iterator[None]:
    """Convert a codec's exception into an `InputError` that names `path`."""
    try:
        yield
    except (LftrtError, PermissionError, MemoryError, ImportError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} is a broken link, or was removed; restore it") from error
    except Exception as error:  # every codec has its own exception types
        with path.open("rb") as file:
            header = file.read(64)
        for prefix, (tool, command) in POINTER_FILES.items():
            if header.startswith(prefix):
                raise InputError(f"{path} is a {tool} pointer, not the file itself; run `{command}`") from error
        if not header:
            raise InputError(f"{path} is empty; copy or export it again") from error
        raise InputError(
            f"{path} is corrupt or does not match its suffix ({error!r}); copy or export it again"
        ) from error


def rescale_to_full_range(pixels: np.ndarray, white_level: int) -> np.ndarray:
    """Rescale `pixels` so that `white_level` is the dtype's maximum: 10 or 12 bits become 16."""
    dtype = np.dtype("u1" if white_level <= 255 else "u2")
    return pixels.astype(dtype) if white_level == get_full_scale(dtype) else quantize_array(pixels / white_level, dtype)


def convert_to_integers(pixels: np.ndarray) -> np.ndarray:
    """Quantize float `pixels` to uint16, and return integer ones unchanged."""
    return quantize_array(to_float(pixels), np.dtype(np.uint16)) if pixels.dtype.kind == "f" else pixels


def drop_alpha(pixels: np.ndarray) -> np.ndarray:
    """Reduce `pixels` with 1 to 4 channels to gray or RGB. A fourth may also be the Light Field Toolbox's weight."""
    return pixels[..., 0] if pixels.shape[-1] < 3 else pixels[..., :3]
