"""Writes a sequence in atomic, journaled segments, so that the same command can resume.

A segment is one frame, or a short run of video frames.
"""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import InputError
from runtime.io.atomic_write import OutputWriter
from runtime.io.common import format_shape, map_in_threads
from runtime.io.directory import summarize_names
from runtime.io.filenames import get_name_pattern, list_visible_entries
from runtime.io.formats import get_file_kind
from runtime.io.writer import Encoding

from .executors import EncodedResult, FrameResult
from .journal import Journal
from .outputs import DISPARITY_SUFFIX, Destination, check_empty_directory
from .sequence_reader import FrameSource

log = logging.getLogger("lftrt")

DISPARITY_DIRECTORY = "disparity"
VIDEO_SEGMENT_FRAMES = 24  # the most frames of a video that a killed process loses

Results = Iterator[tuple[Encoding, FrameResult | EncodedResult]]


@dataclass(frozen=True)
class Segment:
    frame_indices: range
    output: Path


def get_disparity_path(directory: Path, frame: FrameSource) -> Path:
    return directory / DISPARITY_DIRECTORY / (frame.name + DISPARITY_SUFFIX)


class FrameWriter:
    """Writes one file, or one directory of views, per frame."""

    accepts_previous_version = True

    def __init__(self, destination: Destination, frames: Sequence[FrameSource], output_writer: OutputWriter) -> None:
        self.directory = destination.path
        self.journal = Journal(self.directory)
        self._output_writer = output_writer
        suffix = "" if destination.encoding.per_view else destination.encoding.suffix
        self.segments = [
            Segment(range(index, index + 1), self.directory / (frame.name + suffix))
            for index, frame in enumerate(frames)
        ]

    def check_outputs(self) -> None:
        if not (journaled := self.journal.list_outputs()):
            check_empty_directory(self.directory, self._output_writer)
        outputs = {segment.output for segment in self.segments}
        pattern = get_name_pattern(self.segments[0].output, self.directory)
        for path in list_visible_entries(self.directory) if self.directory.is_dir() else ():
            if path in outputs or path in journaled:
                continue
            if (path.is_dir() or get_file_kind(path)) and get_name_pattern(path, self.directory) == pattern:
                raise InputError(f"{path} would be mixed with the new frames; move it, or choose another directory")

    def check_result(self, index: int, encoding: Encoding, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Raise if the frame at `index` cannot be written with this `shape` and `dtype`."""
        encoding.check_output(self.segments[index].output, shape, dtype, self._output_writer, self.journal.is_owned)

    def start_output(self, outputs: Collection[Path], reused: Collection[Path]) -> None:
        """Record which frames form the sequence, and report those of earlier runs that are not among `outputs`."""
        self.journal.start_run({segment.output: segment.output in reused for segment in self.segments})
        _report_remaining_files(self.directory, self.journal.list_outputs().difference(outputs))

    def write_segment(self, segment: Segment, results: Results, get_digest: Callable[[], str]) -> None:
        ((encoding, result),) = results
        with self.journal.stage_output(segment.output, self._output_writer, get_digest) as staged_path:
            result.write_files(staged_path, encoding)

    def finalize_output(self) -> None:
        pass


class VideoWriter:
    """Writes one video of mosaics, or one per view. Segments stay in a hidden directory until they are concatenated."""

    def __init__(
        self,
        destination: Destination,
        frames: Sequence[FrameSource],
        output_writer: OutputWriter,
        frame_rate: Fraction,
        timestamps: Sequence[Fraction],
        write_disparity: bool,
    ) -> None:
        path, per_view = destination.path, destination.encoding.per_view
        # A resumed run looks for these directory and segment names, so they must not change.
        self.directory = path / ".lftrt_pieces" if per_view else path.with_name(f".{path.name}.pieces")
        suffix = "" if per_view else destination.encoding.suffix
        indices = range(len(frames))
        self.segments = [
            Segment(indices[start : start + VIDEO_SEGMENT_FRAMES], self.directory / f"piece_{start:06}{suffix}")
            for start in indices[::VIDEO_SEGMENT_FRAMES]
        ]
        self.journal = Journal(self.directory)
        self._destination = destination
        self._disparity_directory = (
            path / DISPARITY_DIRECTORY if per_view else destination.get_sidecar_path(f"_{DISPARITY_DIRECTORY}")
        )
        self._disparity_paths = [get_disparity_path(self.directory, frame) for frame in frames if write_disparity]
        self._output_writer = output_writer
        self._frame_rate = frame_rate
        self._timestamps = timestamps
        self._first_frame: tuple[str, Encoding] | None = None  # its shape and dtype, and its encoding
        from . import video  # imports PyAV, which is optional

        self._video = video
        # Earlier releases wrote H.264 with another chroma siting and other parameter sets.
        self.accepts_previous_version = destination.encoding.suffix.lower() in video.LOSSLESS_SUFFIXES

    def check_outputs(self) -> None:
        if self._destination.encoding.per_view:
            check_empty_directory(self._destination.path, self._output_writer, self.journal.is_owned)
        else:
            self._output_writer.check_file(self._destination.path, self.journal.is_owned)
        if self._disparity_paths:
            check_empty_directory(self._disparity_directory, self._output_writer, self.journal.is_owned)

    def check_result(self, index: int, encoding: Encoding, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Raise if the frame at `index` cannot be written with this `shape` and `dtype`."""
        actual = f"{format_shape(shape)} {dtype}"
        if self._first_frame is None:
            encoding.check_output(self._destination.path, shape, dtype, self._output_writer, self.journal.is_owned)
            self._first_frame = actual, encoding
        expected, first_encoding = self._first_frame
        changes = [(expected, actual)] if actual != expected else []
        for name, (old, new) in first_encoding.display.list_differences(encoding.display).items():
            changes.append((f"{name} {old}", str(new)))
        if changes:
            raise InputError("the frames change from {} to {}; write a directory of frames".format(*changes[0]))

    def start_output(self, outputs: Collection[Path], reused: Collection[Path]) -> None:
        pass

    def write_segment(self, segment: Segment, results: Results, get_digest: Callable[[], str]) -> None:
        # A run that fails to start creates no directory. The iterator, unlike a list, releases the first result.
        results = itertools.chain(iter([next(results)]), results)
        with (
            self.journal.stage_output(segment.output, self._output_writer, get_digest) as staged_path,
            contextlib.ExitStack() as stack,
        ):
            encoders: list[Any] = []
            for encoding, result in results:
                assert isinstance(result, FrameResult), "the task was submitted without an encoding"
                images, comment, display = encoding.build_images(result.views)
                for path in () if encoders else encoding.create_paths(staged_path, result.shape):
                    thread_count = 0 if len(images) == 1 else 1
                    encoder = self._video.VideoEncoder(path, self._frame_rate, comment, display, thread_count)
                    encoders.append(stack.enter_context(encoder))
                map_in_threads(self._video.VideoEncoder.encode_frame, encoders, images)

    def finalize_output(self) -> None:
        paths = [segment.output for segment in self.segments]
        if self._disparity_paths:
            with self.journal.stage_output(self._disparity_directory, self._output_writer, str) as staged_path:
                staged_path.mkdir()
                for path in self._disparity_paths:
                    shutil.copyfile(path, staged_path / path.name)
            maps = {self._disparity_directory / path.name for path in self._disparity_paths}
            _report_remaining_files(
                self._disparity_directory, {*list_visible_entries(self._disparity_directory)} - maps
            )
        with self.journal.stage_output(self._destination.path, self._output_writer, str) as staged_path:
            segments_by_video = {staged_path: paths}
            if self._destination.encoding.per_view:
                staged_path.mkdir()
                suffix = self._destination.encoding.suffix
                names = [view.name for view in list_visible_entries(paths[0]) if view.suffix == suffix]
                segments_by_video = {staged_path / name: [path / name for path in paths] for name in names}
            for video_path, segment_paths in segments_by_video.items():
                self._video.concatenate_videos(segment_paths, video_path, self._frame_rate, self._timestamps)
        shutil.rmtree(self.directory)


def _report_remaining_files(directory: Path, paths: Collection[Path]) -> None:
    if paths:
        log.warning("%s keeps what another run wrote: %s", directory, summarize_names(directory, sorted(paths)))
