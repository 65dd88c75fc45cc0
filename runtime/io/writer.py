"""Writes one light field, as a single file or as a directory with one image per view."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..image import check_lightfield
from .atomic_write import FileMarker, OutputFile, OutputWriter, OwnershipTest, is_never_owned
from .common import map_in_threads
from .display import NO_METADATA, DisplayMetadata
from .filenames import get_name_pattern, list_visible_entries
from .formats import FORMATS, DisplayTag, FileKind, check_capacity, get_file_kind, list_suffixes
from .mosaic import check_layout, format_mosaic_comment, join_views

VIEW_MARKER = FileMarker("view")
# These clearly denote a file format, so they are rejected instead of being used as a directory name.
UNSUPPORTED_SUFFIX = re.compile(
    r"\.(7z|apng|avif|bin|csv|dng|exr|gif|gz|hdf|hdr|heic|html|jp2|json|jxl|lfp|lfr|m4v|mpe?g|pdf|pfm|pkl|psd|pth?|raw"
    r"|safetensors|tar|tga|txt|webm|y4m|yuv|zarr|zip)"
)

ViewIndex = tuple[int, int]


def write_lightfield(
    path: str | os.PathLike[str], lightfield: np.ndarray, *, mosaic: str = "views", view_format: str = "png"
) -> None:
    """Write `lightfield` atomically in the format of the suffix of `path`, or else as a directory of views.

    `mosaic` is the layout of a single image. `view_format` is the format of a directory's views, like view_01_01.png.
    """
    if is_directory_output(path):
        encoding = Encoding(f".{view_format}", per_view=True)
    else:
        encoding = Encoding(Path(path).suffix, layout=mosaic)
    encoding.reject_video()
    check_lightfield(lightfield)
    lightfield = lightfield.astype(lightfield.dtype.newbyteorder("="), copy=False)
    output_writer = OutputWriter(overwrite=True)
    encoding.check_output(Path(path), lightfield.shape, lightfield.dtype, output_writer)
    with output_writer.stage_output(Path(path)) as staged_path:
        encoding.encode_lightfield(staged_path, lightfield)


def is_directory_output(output: str | os.PathLike[str]) -> bool:
    path = Path(output)
    if os.fspath(output).endswith("/") or path.is_dir():
        return True
    if UNSUPPORTED_SUFFIX.fullmatch(path.suffix.lower()):
        raise InputError(
            f"lftrt does not write {path.suffix}; use one of {' '.join(FORMATS)}, or a directory, as in {path}/"
        )
    return get_file_kind(path) is None


@dataclass(frozen=True)
class Encoding:
    """The output format of a light field: one file, or a directory with one file per view."""

    suffix: str
    per_view: bool = False
    layout: str = "views"  # of a mosaic
    selected_views: Sequence[ViewIndex] | None = None  # the views that the light field holds; None for a full grid
    display: DisplayMetadata = NO_METADATA

    def __post_init__(self) -> None:
        choices = list_suffixes(FileKind.IMAGE, FileKind.VIDEO) if self.per_view else list(FORMATS)
        if self.suffix.lower() not in choices:
            raise InputError(f"'{self.suffix}' is not a format for this output; choose from {' '.join(choices)}")
        check_layout(self.layout)

    @property
    def kind(self) -> FileKind:
        return FORMATS[self.suffix.lower()].kind

    def list_view_names(self, shape: tuple[int, ...]) -> list[str]:
        views = self.selected_views or np.ndindex(shape[:2])
        return [f"view_{row + 1:02}_{column + 1:02}{self.suffix}" for row, column in views]

    def reject_video(self) -> None:
        if self.kind is FileKind.VIDEO:
            raise InputError(f"{self.suffix} is a video format, but this is one light field; write images or an array")

    def check_output(
        self,
        output: Path,
        shape: tuple[int, ...],
        dtype: np.dtype,
        output_writer: OutputWriter,
        is_owned: OwnershipTest = is_never_owned,
    ) -> None:
        """Raise if a light field of `shape` and `dtype` cannot be written to `output`."""
        rows, columns, height, width, *channels = shape
        if self.kind is not FileKind.ARRAY:
            file_shape = (height, width, *channels) if self.per_view else (rows * height, columns * width, *channels)
        check_capacity(self.suffix, shape if self.kind is FileKind.ARRAY else file_shape, dtype)
        if self.per_view:
            output_writer.check_directory(output, self.list_view_names(shape), is_owned)
            _check_no_other_views(output, self.list_view_names(shape))
        else:
            output_writer.check_file(output, is_owned)

    def describe_display_loss(self) -> str | None:
        """Return a warning if an image or video in this format would not display as `display` specifies."""
        tags, display = FORMATS[self.suffix.lower()].display_tags, self.display
        stores_color = (
            display.has_standard_color
            or (DisplayTag.CODE_POINTS in tags and display.color_space)
            or (DisplayTag.ICC_PROFILE in tags and display.icc_profile)
            or DisplayTag.GAMMA in tags
        )
        is_stored = {
            "color space": stores_color,
            "pixel aspect": display.pixel_aspect == 1 or DisplayTag.PIXEL_ASPECT in tags,
        }
        if self.kind is FileKind.ARRAY or all(is_stored.values()):
            return None
        lost = " and ".join(name for name in is_stored if not is_stored[name])
        return f"{self.suffix} cannot store the input's {lost}, so the result displays differently; .png can"

    def build_images(self, lightfield: np.ndarray) -> tuple[list[np.ndarray], str, DisplayMetadata]:
        """Return each file's image, and their comment and metadata. They are upright if the format has no such tag."""
        display = self.display
        if DisplayTag.ORIENTATION not in FORMATS[self.suffix.lower()].display_tags:
            lightfield, display = display.apply_orientation(lightfield, as_mosaic=not self.per_view)
        if self.per_view:
            return [view for row in lightfield for view in row], VIEW_MARKER.text, display
        return [join_views(lightfield, self.layout)], format_mosaic_comment(lightfield, self.layout), display

    def create_paths(self, staged_path: Path, shape: tuple[int, ...]) -> list[Path]:
        """Return the path of each file of a light field of `shape`, and create their directory if there is one."""
        if not self.per_view:
            return [staged_path]
        staged_path.mkdir()
        return [staged_path / name for name in self.list_view_names(shape)]

    def encode_lightfield(self, staged_path: Path, lightfield: np.ndarray) -> None:
        """Create the file or directory of `lightfield` at `staged_path`."""
        codec = FORMATS[self.suffix.lower()].load_module()
        if self.kind is FileKind.ARRAY:
            with OutputFile(staged_path) as file:
                codec.write_array(file, lightfield)
            return
        images, comment, display = self.build_images(lightfield)

        def write_image(path: Path, pixels: np.ndarray) -> None:
            with OutputFile(path) as file:
                codec.write_image(file, pixels, comment, display)

        map_in_threads(write_image, self.create_paths(staged_path, lightfield.shape), images)


def _check_no_other_views(directory: Path, names: Collection[str]) -> None:
    """Raise if `directory` has a view that `names` lack in every format, which would be read as one of theirs."""
    stems = {Path(name).stem for name in names}
    for path in list_visible_entries(directory) if directory.is_dir() else ():
        has_view_suffix = get_file_kind(path) in (FileKind.IMAGE, FileKind.VIDEO)
        is_view = has_view_suffix and get_name_pattern(path, directory) == "view##" and path.is_file()
        if is_view and path.stem not in stems:
            raise InputError(f"{path} would be mixed with the new views; move it, or choose another directory")
