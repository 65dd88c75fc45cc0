"""Reads one light field, and validates an inferred grid against the pixels."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..image import check_lightfield
from ..validation.relatedness import ViewRelatedness
from ..validation.view_order import find_grid_error
from .axes import convert_array
from .common import BenchmarkPair, LayoutHints, ReadResult, format_shape, wrap_decoder_errors
from .directory import ViewSeries, read_image, read_view_files, scan_directory
from .filenames import ViewFiles
from .formats import FORMATS, FileKind, get_file_kind, load_codec
from .mosaic import check_layout, unpack_mosaic

PAGE_AXES = {1: "NHW", 2: "UVHW"}  # keyed by the number of page axes


def read_lightfield(
    path: str | os.PathLike[str],
    *,
    mosaic: str | None = None,
    views: int | tuple[int, int] | None = None,
    axes: str | None = None,
) -> np.ndarray:
    """Read `path` as (U, V, H, W) or (U, V, H, W, 3), at the file's own bit depth.

    `path` is a directory of views, a mosaic or an array file. The options supply what the files do not specify:
    `mosaic` is the layout ("views" or "macropixels"), `views` is the grid, and `axes` names the axes of an array
    (such as "HWUVC") or the numbers in file names (such as "VU").
    """
    if mosaic is not None:
        check_layout(mosaic)
    grid = None if views is None else tuple(np.broadcast_to(views, 2).tolist())
    return read_frame(Path(path), LayoutHints(mosaic=mosaic, views=grid, axes=axes)).lightfield


def read_frame(path: Path, hints: LayoutHints) -> ReadResult:
    """Read and validate the single light field at `path`."""
    if not path.exists():
        raise InputError(f"{path} does not exist; pass a directory of views or a light-field file")
    if path.is_dir():
        content = scan_directory(path, hints)
        if not (isinstance(content, ViewSeries) and content.is_single_frame):
            raise _create_sequence_error(path)
        (files,) = content.numbering.frames.values()
        return read_series_frame(content, files, path, hints)
    kind = get_file_kind(path)
    if kind is FileKind.IMAGE:
        return validate_frame(_read_image_file(path, hints), path, hints)
    if kind is FileKind.ARRAY:
        with wrap_decoder_errors(path):
            result = load_codec(path).read_array(path, hints)
        return validate_frame(result, path, hints)
    if kind is FileKind.VIDEO:
        raise _create_sequence_error(path)
    raise InputError(f"{path} has an unsupported suffix; pass a directory of views, or one of {' '.join(FORMATS)}")


def find_benchmark_pair(path: Path, hints: LayoutHints) -> BenchmarkPair | None:
    """Return the input and the ground truth in `path`, or None unless it is a benchmark file with both."""
    if get_file_kind(path) is not FileKind.ARRAY or not path.is_file():
        return None
    if not hasattr(codec := load_codec(path), "read_pair"):
        return None
    with wrap_decoder_errors(path):
        pair: BenchmarkPair | None = codec.read_pair(path, hints)
    if pair:
        check_lightfield(pair.input_views, f"the input in {path}")
        check_lightfield(pair.ground_truth, f"the ground truth in {path}")
    return pair


def read_series_frame(series: ViewSeries, files: ViewFiles, source: Path, hints: LayoutHints) -> ReadResult:
    """Read and validate `files`, which are one frame of `series`."""
    views = read_view_files(files)
    result = ReadResult(views.pixels, series.description, is_grid_inferred=True, display=views.display)
    return validate_frame(result, source, hints)


def validate_frame(result: ReadResult, source: Path, hints: LayoutHints) -> ReadResult:
    """Validate `result`, and return it with a contiguous array in native byte order."""
    check_lightfield(result.lightfield, source)
    lightfield = np.ascontiguousarray(result.lightfield, result.lightfield.dtype.newbyteorder("="))
    needs_validation = result.is_grid_inferred and hints.validate_grid and not hints.views
    if needs_validation and (reason := _find_rejection_reason(lightfield)):
        raise InputError(
            f"{source} was read as {format_shape(lightfield.shape[:2])} views, but {reason}. Check for missing or "
            "unrelated images, specify the grid with --views UxV, or name a frame number with --axes"
        )
    return replace(result, lightfield=lightfield)


def _find_rejection_reason(lightfield: np.ndarray) -> str | None:
    similarity = ViewRelatedness(lightfield)
    if similarity.are_unrelated():
        return "the images show different scenes, or their baseline is too wide"
    if outlier := similarity.find_outlier_view():
        return f"the view in row {outlier[0] + 1}, column {outlier[1] + 1} does not match its neighbors"
    return find_grid_error(lightfield)


def _read_image_file(path: Path, hints: LayoutHints) -> ReadResult:
    image = read_image(path)
    if not image.page_axis_count:
        return replace(unpack_mosaic(image.pixels, path, hints, image.comment), display=image.display)
    if image.page_axis_count not in PAGE_AXES:
        raise InputError(
            f"{path} has {image.page_axis_count} page axes, expected 1 or 2; save one light field per file"
        )
    axes = PAGE_AXES[image.page_axis_count]
    if image.pixels.ndim > len(axes):
        axes += "C"
    result = convert_array(image.pixels, path, replace(hints, axes=hints.axes or axes))
    return replace(
        result, source_description="from its pages, row by row", is_grid_inferred=True, display=image.display
    )


def _create_sequence_error(path: Path) -> InputError:
    return InputError(f"{path} has several frames, expected one light field; pass one frame, or use `lftrt run`")
