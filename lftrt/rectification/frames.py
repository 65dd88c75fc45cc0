"""Reads a few frames from stills, sequences and videos, and tracks points through each."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.io.common import ReadResult, format_shape
from runtime.io.reader import read_frame
from runtime.validation.view_order import reorder_views

from ..inputs import ReadOptions
from ..run.sequence_reader import FrameSequence, find_sequence
from .tracking import Tracks, track_points

log = logging.getLogger("lftrt")

MAX_CAMERA_COUNT = 289  # 17x17; the adjustment's time grows with its cube
MIN_VIEW_LENGTH = 48
TOTAL_POINT_COUNT, MIN_FRAME_POINT_COUNT = 1500, 500


@dataclass(frozen=True)
class TrackedFrames:
    tracks: dict[str, Tracks]  # keyed by the frame's name
    example: np.ndarray  # the first of those frames, after the view order's transforms


class FrameSelection:
    """Up to `frame_count` evenly spaced frames of each of `paths`."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions, frame_count: int, color_matrix: str | None) -> None:
        self._options = replace(options, validate_grid=False)  # the readers' checks assume rectified views
        self._inputs: list[tuple[Path, FrameSequence | None, list[int]]] = []
        for path in dict.fromkeys(paths):
            sequence = find_sequence(path, self._options, color_matrix)
            length = len(sequence.frames) if sequence else 1
            count = min(frame_count, length)
            self._inputs.append((path, sequence, [(2 * index + 1) * length // (2 * count) for index in range(count)]))

    def list_files(self) -> list[Path]:
        """List the inputs, and every file of their frames."""
        frames = [frame for _, sequence, _ in self._inputs if sequence for frame in sequence.frames]
        return [*(path for path, _, _ in self._inputs), *{file for frame in frames for file in frame.files}]

    def track_frames(self) -> TrackedFrames:
        """Skip the frames that cannot be tracked, such as dark ones. Raise if none is left."""
        frame_count = sum(len(indices) for _, _, indices in self._inputs)
        point_count = max(MIN_FRAME_POINT_COUNT, TOTAL_POINT_COUNT // frame_count)
        tracks, failures, example, first = {}, [], None, None
        for name, result in self._read_frames():
            shape = result.lightfield.shape
            if first is None:
                first = name, shape
                _validate_shape(shape, name)
                message = "%s: %s views of %s, %s"
                log.info(message, name, format_shape(shape[:2]), format_shape(shape[2:4]), result.source_description)
            if shape != first[1]:
                raise InputError(
                    f"{name} has shape {format_shape(shape)}, but {first[0]} has {format_shape(first[1])}; "
                    "pass frames of one rig"
                )
            lightfield = reorder_views(result.lightfield, self._options.transforms)
            try:
                tracks[name] = track_points(lightfield, point_count)
            except InputError as error:
                failures.append(f"{name}: {error}")
            else:
                example = lightfield if example is None else example
        if example is None:
            raise InputError(failures[0])
        for failure in failures:
            log.warning("Skipped %s", failure)
        return TrackedFrames(tracks, example)

    def _read_frames(self) -> Iterator[tuple[str, ReadResult]]:
        for path, sequence, indices in self._inputs:
            if sequence is None:
                yield str(path), read_frame(path, self._options)
                continue
            for notice in sequence.notices:
                log.warning("%s: %s", path, notice)
            for index, result in zip(indices, sequence.read_frames(indices), strict=True):
                yield f"{path} ({sequence.frames[index].name})", result


def validate_grid_size(grid: Sequence[int], label: object) -> None:
    if min(grid) < 2 or grid[0] * grid[1] > MAX_CAMERA_COUNT:
        raise InputError(
            f"{label} has {format_shape(tuple(grid))} views, expected at least 2x2 and at most {MAX_CAMERA_COUNT}; "
            "check --views"
        )


def _validate_shape(shape: tuple[int, ...], name: str) -> None:
    validate_grid_size(shape[:2], name)
    if min(shape[2:4]) < MIN_VIEW_LENGTH:
        raise InputError(
            f"{name} has views of {format_shape(shape[2:4])} pixels, expected at least {MIN_VIEW_LENGTH} on each side; "
            "pass the cameras' whole images"
        )
