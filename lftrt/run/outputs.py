"""Resolves the path and format of each input's result, and writes disparity maps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.io.atomic_write import FileMarker, OutputFile, OutputWriter, OwnershipTest, is_never_owned
from runtime.io.display import DisplayMetadata
from runtime.io.filenames import list_visible_entries
from runtime.io.formats import FORMATS, FileKind, get_file_kind, load_codec
from runtime.io.writer import Encoding, is_directory_output

MOSAIC_FORMATS = {"mosaic": "views", "macropixels": "macropixels"}  # the layout of each --format
FORMAT_NAMES = (*(suffix.removeprefix(".") for suffix in FORMATS), *MOSAIC_FORMATS)
DISPARITY_MARKER = FileMarker("disparity map")
DISPARITY_SUFFIX = ".tif"


@dataclass(frozen=True)
class Destination:
    path: Path  # for a sequence, a directory of frames unless it is a single video
    encoding: Encoding

    def get_sidecar_path(self, ending: str) -> Path:
        """Return this output's name with `ending` appended, such as sharp_preview.png."""
        path = self.path.resolve() if self.path.name in ("", "..") else self.path
        return path.with_name((path.name if self.encoding.per_view else path.stem) + ending)


def resolve_destinations(
    sources: Sequence[Path], sequence_flags: Sequence[bool], output: str, format_name: str | None
) -> list[Destination]:
    """Return a destination per source. `sequence_flags` marks the sequences; `format_name` is in `FORMAT_NAMES`."""
    if not is_directory_output(output):
        if len(sources) > 1:
            raise InputError(
                f"{output} is one file, but there are {len(sources)} inputs; pass a directory and --format"
            )
        return [_resolve_file_destination(Path(output), format_name, is_sequence=sequence_flags[0])]

    if format_name in MOSAIC_FORMATS:
        encoding = Encoding(".png", layout=MOSAIC_FORMATS[format_name])
    else:
        suffix = f".{format_name or 'png'}"
        encoding = Encoding(suffix, per_view=FORMATS[suffix].kind is not FileKind.ARRAY)
    paths = []
    for source, is_sequence in zip(sources, sequence_flags, strict=True):
        name = source.resolve().name if source.is_dir() else source.stem
        if not (is_sequence or encoding.per_view):
            paths.append(Path(output, name + encoding.suffix))
        else:
            paths.append(Path(output, name) if len(sources) > 1 else Path(output))
    duplicate, count = Counter(paths).most_common(1)[0]
    if count > 1:
        raise InputError(f"two inputs would both be written to {duplicate}; rename one, or run them separately")
    return [Destination(path, encoding) for path in paths]


def _resolve_file_destination(path: Path, format_name: str | None, is_sequence: bool) -> Destination:
    if format_name in MOSAIC_FORMATS:
        is_compatible = get_file_kind(path) is not FileKind.ARRAY
    else:
        is_compatible = format_name is None or path.suffix.lower() == f".{format_name}"
    if not is_compatible:
        raise InputError(f"the suffix of {path} conflicts with --format {format_name}; change one of them")
    if is_sequence and get_file_kind(path) is not FileKind.VIDEO:
        raise InputError(
            f"{path} can store one light field, but the input is a sequence; pass a directory and --format"
        )
    return Destination(path, Encoding(path.suffix, layout=MOSAIC_FORMATS.get(format_name or "", "views")))


def check_empty_directory(
    directory: Path, output_writer: OutputWriter, is_owned: OwnershipTest = is_never_owned
) -> None:
    """Raise if `directory` cannot be written, or without --overwrite has visible files that fail `is_owned`."""

    def has_only_owned_files(path: Path) -> bool:
        entries = list_visible_entries(path) if path.is_dir() else []
        return all(map(is_owned, entries)) if entries else is_owned(path)

    output_writer.check_directory(directory)
    entries = list_visible_entries(directory) if directory.is_dir() else []
    if not (output_writer.overwrite or all(map(has_only_owned_files, entries))):
        raise InputError(f"{directory} exists, and is not empty; choose another output, or add --overwrite")


def write_disparity_map(staged_path: Path, disparity: np.ndarray | None, display: DisplayMetadata) -> None:
    """Write LFAMF's `disparity` as an FP32 TIFF, in pixels per view, with the geometry of the views' `display`."""
    assert disparity is not None, "the disparity was requested from the engine"
    geometry = DisplayMetadata(orientation=display.orientation, pixel_aspect=display.pixel_aspect)
    with OutputFile(staged_path) as file:
        load_codec(staged_path).write_image(file, disparity, DISPARITY_MARKER.text, geometry)
