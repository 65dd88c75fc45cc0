"""Classifies a directory as the views of one frame, the views of a sequence, or light-field files, and reads views."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..image import to_float
from ..validation.relatedness import ViewRelatedness
from ..validation.view_order import detect_order_corrections
from .common import DecodedImage, LayoutHints, MosaicSpec, map_in_threads, wrap_decoder_errors
from .filenames import (
    MIN_VIEWS,
    Numbering,
    ViewFiles,
    find_longest_series,
    get_name_pattern,
    is_sidecar,
    list_visible_entries,
    parse_numbering,
    sort_numerically,
)
from .formats import FileKind, get_file_kind, load_codec
from .mosaic import MOSAIC_MARKER, detect_spec, get_declared_spec, is_lytro, split_mosaic

JPEG_BLOCKS = MosaicSpec("macropixels", (8, 8))  # what is detected in a strongly compressed view
MAX_LAYOUT_SEARCH_FRAMES = 300  # for an image whose layout is detectable, as after a fade-in
MAX_LISTED_NAMES = 3  # of one series


@dataclass(frozen=True)
class ViewSeries:
    """One file per view: the images of one frame or of a sequence, or videos."""

    numbering: Numbering
    files: list[Path]
    skipped_names: str  # from `describe_skipped_entries`

    @property
    def is_video(self) -> bool:
        return get_file_kind(self.files[0]) is FileKind.VIDEO

    @property
    def is_single_frame(self) -> bool:
        return "T" not in self.numbering.axes and not self.is_video

    @property
    def description(self) -> str:
        text = f"from {len(self.files)} files numbered {self.numbering.axes}, like {self.files[0].name}"
        return f"{text} (skipped: {self.skipped_names})" if self.skipped_names else text


def scan_directory(directory: Path, hints: LayoutHints) -> ViewSeries | list[Path]:
    """Return the first that `directory` contains: views, views in subdirectories, or a series of light-field files."""
    views = find_view_series(directory, hints)
    if views and not is_sidecar(views.files[0], directory):
        return views
    entries = list_visible_entries(directory)
    nested = [path for entry in entries if entry.is_dir() for path in list_visible_entries(entry)]
    series = find_longest_series(directory, _filter_by_kind(nested, FileKind.IMAGE))
    if len({path.parent for path in series}) > 1:
        return _create_view_series(directory, series, hints)
    if views:
        return views
    if series := find_longest_series(directory, _filter_by_kind(entries, FileKind.IMAGE, FileKind.ARRAY), min_length=2):
        return sort_numerically(directory, series)
    raise InputError(
        f"{directory} has no series of views or frames; name views like view_01_05.png, or pass the files themselves"
    )


def find_view_series(directory: Path, hints: LayoutHints) -> ViewSeries | None:
    """Return the series of images or videos directly in `directory`, unless each image is itself a light field."""
    entries = list_visible_entries(directory)
    images = _filter_by_kind(entries, FileKind.IMAGE)
    if series := find_longest_series(directory, images):
        if _are_lightfields(directory, series, hints):
            return None
        return _create_view_series(directory, series, hints)
    videos = _filter_by_kind(entries, FileKind.VIDEO)
    if series := find_longest_series(directory, videos):
        return _create_view_series(directory, series, hints)
    return None


def describe_skipped_entries(directory: Path, used_files: Collection[Path]) -> str:
    """Name what `directory` holds besides `used_files` that could be an input, or return "" if nothing could."""
    used, parents = set(used_files), {directory, *(path.parent for path in used_files)}
    used_pattern = get_name_pattern(next(iter(used_files)), directory)
    entries = (path for parent in sorted(parents) for path in list_visible_entries(parent))
    skipped = [
        path
        for path in entries
        if path not in used and path not in parents
        if get_file_kind(path) or path.is_dir() or get_name_pattern(path, directory) == used_pattern
    ]
    return summarize_names(directory, skipped)


def summarize_names(directory: Path, paths: Collection[Path]) -> str:
    """List `paths` relative to `directory`, with each long series as its count and its ends."""
    names_by_pattern = defaultdict(list)
    for path in paths:
        name = f"{path.relative_to(directory)}{'/' * path.is_dir()}"
        names_by_pattern[get_name_pattern(path, directory)].append(name)
    return ", ".join(
        ", ".join(names) if len(names) <= MAX_LISTED_NAMES else f"{len(names)} from {names[0]} to {names[-1]}"
        for names in names_by_pattern.values()
    )


def read_image(path: Path, image_count: int = 1) -> DecodedImage:
    """Decode `path`. Reject it from its header if `image_count` images of its size would exceed the size limit."""
    with wrap_decoder_errors(path):
        return load_codec(path).read_image(path, image_count)


def read_view_files(grid: ViewFiles) -> DecodedImage:
    """Decode the files of `grid` as one image whose page axes are the rows and columns of views."""
    paths = list(itertools.chain(*grid))
    first = read_image(paths[0], len(paths))
    views = np.empty((len(paths), *first.pixels.shape), first.pixels.dtype)

    def read_view(index: int) -> None:
        path = paths[index]
        view = read_image(path, len(paths)) if index else first
        if view.page_axis_count:
            raise InputError(f"{path} has several pages, but is in a series of views; save each view in its own file")
        check_same_format(view, path, first, paths[0])
        views[index] = view.pixels

    map_in_threads(read_view, range(len(paths)))
    return replace(first, pixels=views.reshape(len(grid), -1, *first.pixels.shape), page_axis_count=2)


def check_same_format(view: DecodedImage, path: Path, first: DecodedImage, first_path: Path) -> None:
    """Raise unless `view` has the display metadata, dtype and shape of `first`."""
    if view.display != first.display:
        for name, (value, first_value) in view.display.list_differences(first.display).items():
            raise InputError(
                f"{path} has {name} {value}, but {first_path.name} has {first_value}; "
                f"convert all views to one {name}, or remove those tags if the stored pixels agree"
            )
    if (view.pixels.dtype, view.pixels.shape) != (first.pixels.dtype, first.pixels.shape):
        actual, expected = (f"{image.pixels.dtype} {image.pixels.shape}" for image in (view, first))
        raise InputError(
            f"{path} is {actual}, but {first_path.name} is {expected}; save all views with the same dtype and shape"
        )


def _filter_by_kind(paths: list[Path], *kinds: FileKind) -> list[Path]:
    return [path for path in paths if get_file_kind(path) in kinds and not path.is_dir()]


def _create_view_series(directory: Path, series: list[Path], hints: LayoutHints) -> ViewSeries:
    return ViewSeries(parse_numbering(directory, series, hints), series, describe_skipped_entries(directory, series))


def _are_lightfields(directory: Path, series: list[Path], hints: LayoutHints) -> bool:
    """Return whether `series` holds mosaics or multi-page images. A view of a periodic texture resembles a mosaic."""
    for path in series[:MAX_LAYOUT_SEARCH_FRAMES]:
        first = read_image(path, image_count=MIN_VIEWS)
        if first.pixels.min() < first.pixels.max():
            break
    if first.page_axis_count or is_lytro(series[0]) or MOSAIC_MARKER.text in first.comment:
        return True
    spec = get_declared_spec(first.pixels, hints, comment="") or detect_spec(first.pixels, hints)
    if not (spec or hints.mosaic):
        return False
    try:
        numbering = parse_numbering(directory, series, LayoutHints(axes=hints.axes))
    except InputError:
        return True
    if numbering.axes != "N":
        return False
    if hints.mosaic or spec is None:
        return True
    (grid,) = numbering.frames.values()
    corners = read_view_files([[row[0], row[-1]] for row in (grid[0], grid[-1])]).pixels
    height, width = (size // count for size, count in zip(first.pixels.shape, spec.grid, strict=False))
    if ViewRelatedness(corners[:, :, :height, :width] if spec.layout == "views" else corners).are_unrelated():
        return True

    # Views have parallax between files; mosaics have it within each file.
    transforms = detect_order_corrections(corners)
    has_internal_parallax = spec != JPEG_BLOCKS and _has_parallax(split_mosaic(first.pixels, spec, series[0]))
    if has_internal_parallax and transforms != []:
        return True
    if not has_internal_parallax and transforms is not None:
        return False
    if hints.views == (len(grid), len(grid[0])):
        return False
    raise InputError(
        f"the images in {directory} could be views or mosaics; "
        f"pass --views {len(grid)} if they are views, or --mosaic {spec.layout}"
    )


def _has_parallax(views: np.ndarray) -> bool:
    """Return whether distant `views` differ more than adjacent ones, which the periods of a texture do not."""
    first, adjacent, opposite = (to_float(views[index]) for index in ((0, 0), (0, 1), (-1, -1)))
    return bool(np.abs(opposite - first).mean() > 1.2 * np.abs(adjacent - first).mean())
