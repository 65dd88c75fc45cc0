"""Reads a sequence of light-field frames from light-field files, view images or videos."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import numpy as np

from runtime.errors import InputError
from runtime.io.common import DecodedImage, LayoutHints, MosaicSpec, ReadResult, map_in_threads, wrap_decoder_errors
from runtime.io.directory import (
    MAX_LAYOUT_SEARCH_FRAMES,
    ViewSeries,
    check_same_format,
    describe_skipped_entries,
    scan_directory,
)
from runtime.io.filenames import list_file_numbers
from runtime.io.formats import FileKind, get_file_kind
from runtime.io.mosaic import unpack_mosaic
from runtime.io.reader import read_frame, read_series_frame, validate_frame

from .journal import Journal
from .synchronization import describe_moments, pair_frames, validate_moments

MAX_LISTED_GAPS = 10

FileVersion = tuple[int, ...]


@dataclass(frozen=True)
class FrameSource:
    name: str
    files: list[Path]
    timestamp: Fraction | None = None  # in seconds
    variant: str = ""  # what else the pixels depend on: a video frame's indices or color matrix, unless the default


@dataclass(frozen=True)
class FrameSequence:
    frames: list[FrameSource]
    read_frames: Callable[[Sequence[int]], Iterator[ReadResult]]  # lazily reads the frames at ascending indices
    is_single_rig: bool  # if so, the view order of one frame applies to all
    frame_rate: Fraction | None = None
    notices: list[str] = field(default_factory=list)  # about what is skipped or missing; show them to the user

    @property
    def is_video(self) -> bool:
        return self.frames[0].timestamp is not None


def find_sequence(path: Path, hints: LayoutHints, color_matrix: str | None = None) -> FrameSequence | None:
    """Return the sequence at `path`, or None if it is a single light field. `color_matrix` overrides a video's."""
    if not path.is_dir():
        is_video = get_file_kind(path) is FileKind.VIDEO and path.exists()
        return _open_videos([[path]], path, hints, color_matrix) if is_video else None
    content = scan_directory(path, hints)
    if not isinstance(content, ViewSeries):
        sequence, skipped_names = _open_lightfield_files(content, path, hints), describe_skipped_entries(path, content)
    elif content.is_single_frame:
        return None
    elif not content.is_video:
        sequence, skipped_names = (
            _open_view_images(replace(content, skipped_names=""), path, hints),
            content.skipped_names,
        )
    elif "T" in content.numbering.axes:
        raise InputError(f"{path} has several videos per camera; move each sequence to its own directory")
    else:
        (grid,) = content.numbering.frames.values()
        sequence, skipped_names = _open_videos(grid, path, hints, color_matrix), content.skipped_names
    Journal(path).check_one_run([frame.files[0].parts[len(path.parts)] for frame in sequence.frames])
    if skipped_names:
        sequence.notices.append(f"skipped, as not part of the sequence: {skipped_names}")
    return sequence


def get_file_versions(paths: Iterable[Path]) -> dict[Path, FileVersion]:
    """Return for each of `paths` a value that changes whenever it is written or replaced."""
    versions: dict[Path, FileVersion] = {}
    for path in paths:
        with wrap_decoder_errors(path):
            status = path.stat()
        versions[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return versions


def check_files_unchanged(versions: Mapping[Path, FileVersion]) -> None:
    for path, version in get_file_versions(versions).items():
        if version != versions[path]:
            raise InputError(f"{path} changed while it was being read; run the command again once it is complete")


def _open_lightfield_files(paths: list[Path], directory: Path, hints: LayoutHints) -> FrameSequence:
    def read_frames(indices: Sequence[int]) -> Iterator[ReadResult]:
        previous_spec = None
        for index in indices:
            # A black mosaic has no detectable layout, so it defaults to that of the nearest frame.
            try:
                result = read_frame(paths[index], replace(hints, default_mosaic=previous_spec))
            except InputError:
                neighbors = [*paths[:index][::-1], *paths[index + 1 : index + MAX_LAYOUT_SEARCH_FRAMES]]
                if previous_spec or not (spec := _find_mosaic_spec(lambda path: read_frame(path, hints), neighbors)):
                    raise
                result = read_frame(paths[index], replace(hints, default_mosaic=spec))
            previous_spec = result.mosaic_spec
            yield result

    frames = [FrameSource(path.stem, [path]) for path in paths]
    notices = _describe_gaps(list_file_numbers(directory, paths))
    return FrameSequence(frames, read_frames, is_single_rig=False, notices=notices)


def _open_view_images(series: ViewSeries, directory: Path, hints: LayoutHints) -> FrameSequence:
    numbers, grids = zip(*series.numbering.frames.items(), strict=True)
    are_counters = all(number >= 0 and number == int(number) for number in numbers)
    names = [_format_frame_name(int(number) if are_counters else index) for index, number in enumerate(numbers)]
    is_single_rig = not series.numbering.has_frame_directories

    def read_frames(indices: Sequence[int]) -> Iterator[ReadResult]:
        for index in indices:
            validate_grid = hints.validate_grid and (index == indices[0] or not is_single_rig)
            yield read_series_frame(series, grids[index], directory, replace(hints, validate_grid=validate_grid))

    frames = [FrameSource(name, list(itertools.chain(*grid))) for name, grid in zip(names, grids, strict=True)]
    return FrameSequence(frames, read_frames, is_single_rig=is_single_rig, notices=_describe_gaps(numbers))


def _open_videos(grid: list[list[Path]], source: Path, hints: LayoutHints, color_matrix: str | None) -> FrameSequence:
    """Open a `grid` with one video per camera, or with a single video of mosaics."""
    from . import video  # imports PyAV, which is optional

    paths = list(itertools.chain(*grid))
    versions = get_file_versions(paths)
    infos = map_in_threads(lambda path: video.probe_video(path, len(paths)), paths)
    frame_rate = max((info.frame_rate for info in infos if info.frame_rate), default=None)
    moments = pair_frames([info.timestamps for info in infos], frame_rate)
    validate_moments(moments, paths, source)
    complete = [(number, moment) for number, moment in enumerate(moments) if moment.is_complete]
    matrices = sorted({color_matrix or info.assumed_matrix or "" for info in infos} - {""})

    def decode_frames(indices: Sequence[int]) -> Iterator[list[DecodedImage]]:
        with contextlib.ExitStack() as stack:
            decoders = []
            for camera, info in enumerate(infos):
                frame_indices = [cast(int, complete[index][1].frame_indices[camera]) for index in indices]
                decoder = video.decode_video(info, frame_indices, color_matrix, thread_count=int(len(infos) > 1))
                decoders.append(stack.enter_context(contextlib.closing(decoder)))
            for _ in indices:
                try:
                    images = map_in_threads(next, decoders)
                finally:  # a change also explains an error
                    check_files_unchanged(versions)
                for path, image in zip(paths, images, strict=True):
                    check_same_format(image, path, images[0], paths[0])
                yield images

    def assemble_frame(images: list[DecodedImage], frame_hints: LayoutHints) -> ReadResult:
        if len(images) == 1:
            result = unpack_mosaic(images[0].pixels, source, frame_hints, images[0].comment)
        else:
            views = np.stack([image.pixels for image in images])
            description = f"from {len(paths)} videos like {paths[0].name}"
            result = ReadResult(views.reshape(len(grid), -1, *views.shape[1:]), description, is_grid_inferred=True)
        return validate_frame(replace(result, display=images[0].display), source, frame_hints)

    def read_frames(indices: Sequence[int]) -> Iterator[ReadResult]:
        # The first frame with a detectable layout determines that of all, wherever reading starts.
        frame_hints = hints
        if len(paths) == 1:
            first_frames = decode_frames(range(min(len(complete), MAX_LAYOUT_SEARCH_FRAMES)))
            if spec := _find_mosaic_spec(lambda images: assemble_frame(images, hints), first_frames):
                frame_hints = LayoutHints(mosaic=spec.layout, views=spec.grid)
        for images in decode_frames(indices):
            yield (result := assemble_frame(images, frame_hints))
            frame_hints = replace(frame_hints, views=result.lightfield.shape[:2])

    frames = []
    for number, moment in complete:
        variant = [] if set(moment.frame_indices) == {number} else [str(moment.frame_indices)]
        variant += matrices if color_matrix or "bt709" in matrices else []
        frames.append(FrameSource(_format_frame_name(number), paths, moment.timestamp, " ".join(variant)))
    notices = describe_moments(moments, paths)
    if matrices and not color_matrix:
        notices.append(
            f"the color matrix is untagged; assuming {' and '.join(matrices)}, unless --color-matrix is passed"
        )
    return FrameSequence(frames, read_frames, is_single_rig=True, frame_rate=frame_rate, notices=notices)


def _find_mosaic_spec(read_candidate: Callable[[Any], ReadResult], candidates: Iterable[Any]) -> MosaicSpec | None:
    """Return the mosaic layout of the first of `candidates` that `read_candidate` accepts."""
    for candidate in candidates:
        with contextlib.suppress(InputError):
            return read_candidate(candidate).mosaic_spec
    return None


def _describe_gaps(numbers: Sequence[Decimal]) -> list[str]:
    """Return a notice if the sorted frame `numbers` have a step that is clearly longer than their usual one."""
    pairs = list(itertools.pairwise(numbers))
    step = statistics.median_low(later - earlier for earlier, later in pairs) if pairs else 0
    gaps = [f"{earlier} and {later}" for earlier, later in pairs if 2 * (later - earlier) > 3 * step]
    if len(gaps) > MAX_LISTED_GAPS:
        gaps[MAX_LISTED_GAPS:] = [f"{len(gaps) - MAX_LISTED_GAPS} more pairs"]
    return [f"frames are missing between the numbers {', '.join(gaps)}"] if gaps else []


def _format_frame_name(number: int) -> str:
    return f"frame_{number:06}"
