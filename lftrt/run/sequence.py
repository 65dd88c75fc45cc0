"""Runs a frame sequence. Reading, inference and writing overlap, with a bounded number of frames in memory."""

import contextlib
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from tqdm import tqdm

from runtime.io.atomic_write import OutputWriter
from runtime.io.formats import FileKind
from runtime.io.writer import Encoding
from runtime.validation.cache import ValidationCache

from ..terminal import escape_controls
from .config import PREVIOUS_RESULT_VERSION, RESULT_VERSION, FrameTask, RunConfig
from .executors import FRAMES_PER_ENGINE, Executor, ResultGetter, prefetch_items
from .outputs import Destination, write_disparity_map
from .sequence_reader import FileVersion, FrameSequence, check_files_unchanged, get_file_versions
from .sequence_writer import FrameWriter, Results, Segment, VideoWriter, get_disparity_path

log = logging.getLogger("lftrt")

DEFAULT_FRAME_RATE = Fraction(30)
HASH_CHUNK_BYTES = 1 << 20

FileHashes = list[str]  # of one frame's input files
SubmittedFrame = tuple[Encoding, ResultGetter, FileHashes]


class SequenceJob:
    def __init__(
        self,
        config: RunConfig,
        source: Path,
        sequence: FrameSequence,
        destination: Destination,
        output_writer: OutputWriter,
        frame_rate: Fraction | None,
    ) -> None:
        """Check the outputs at `destination`, and find those that an earlier run of the same command completed."""
        self._config = config
        self._source = source
        self._sequence = sequence
        self._destination = destination
        self._output_writer = output_writer
        self._is_video = destination.encoding.kind is FileKind.VIDEO
        self._frame_rate = (frame_rate or sequence.frame_rate or DEFAULT_FRAME_RATE) if self._is_video else None
        self._hash_file = functools.lru_cache(maxsize=1024)(_hash_file)  # all frames of a video share its file
        self._writer: FrameWriter | VideoWriter
        if self._frame_rate:
            timestamps = [
                index / self._frame_rate if frame_rate or frame.timestamp is None else frame.timestamp
                for index, frame in enumerate(sequence.frames)
            ]
            self._writer = VideoWriter(
                destination, sequence.frames, output_writer, self._frame_rate, timestamps, config.write_disparity
            )
        else:
            self._writer = FrameWriter(destination, sequence.frames, output_writer)

        segments = self._writer.segments
        self._outputs = {path: indices for segment in segments for path, indices in self._map_outputs(segment).items()}
        self._complete_outputs = self._writer.journal.find_complete_outputs(
            self._outputs, self._map_digests_to_versions, output_writer
        )
        self._writer.check_outputs()

    def run_frames(self, executor: Executor) -> None:
        for notice in self._sequence.notices:
            log.warning("%s: %s", self._source, notice)
        reused = self._complete_outputs.keys() - self._find_outdated_outputs()
        pending_segments = [segment for segment in self._writer.segments if self._map_outputs(segment).keys() - reused]
        reused = reused.difference(*map(self._map_outputs, pending_segments))
        indices = [index for segment in pending_segments for index in segment.frame_indices]
        frame_count = len(self._sequence.frames)
        if reused_count := frame_count - len(indices):
            log.info("%s has %d of the %d frames already", self._destination.path, reused_count, frame_count)

        prefetch_depth = FRAMES_PER_ENGINE * executor.worker_count
        label = escape_controls(self._source.name)
        with (
            contextlib.closing(prefetch_items(self._submit_frames(indices, executor), prefetch_depth)) as submitted,
            tqdm(desc=label, total=frame_count, initial=reused_count, unit="frame", disable=None) as progress,
        ):
            if not indices:
                self._writer.start_output(self._outputs, reused)
            hashes: dict[int, FileHashes] = {}  # of the current segment's frames

            def collect_results() -> Results:
                for index, (encoding, get_result, hashes[index]) in zip(indices, submitted, strict=True):
                    result = get_result()
                    if index == indices[0]:  # no earlier, so that a command that fails to start changes nothing
                        self._writer.start_output(self._outputs, reused)
                    if self._config.write_disparity:
                        self._write_disparity(index, result.disparity, encoding, hashes[index])
                    progress.update()
                    yield encoding, result

            results = collect_results()
            for segment in pending_segments:
                segment_results = itertools.islice(results, len(segment.frame_indices))
                self._writer.write_segment(segment, segment_results, lambda: self._compute_digest(hashes))
                hashes.clear()
        self._writer.finalize_output()
        print(f"{self._destination.path}: {frame_count} frames")

    def _read_tasks(
        self, indices: Sequence[int], order_cache: ValidationCache | None
    ) -> Iterator[tuple[int, FrameTask, FileHashes]]:
        """Yield each of `indices` with its task, and the hashes of the bytes from which that was read."""
        read_results = self._sequence.read_frames(indices)
        for index in indices:
            frame = self._sequence.frames[index]
            versions = get_file_versions(frame.files)
            hashes = list(itertools.starmap(self._hash_file, versions.items()))
            read_result = next(read_results)
            check_files_unchanged(versions)
            task = self._config.create_task(read_result, f"{self._source}, {frame.name}", order_cache)
            yield index, task, hashes

    def _submit_frames(self, indices: Sequence[int], executor: Executor) -> Iterator[SubmittedFrame]:
        """Read the frames at `indices`, and submit each to `executor`. This runs on the prefetch thread."""
        for index, task, hashes in self._read_tasks(indices, ValidationCache(enabled=self._sequence.is_single_rig)):
            encoding = task.get_encoding(self._destination.encoding)
            self._writer.check_result(index, encoding, task.result_shape, task.frame.dtype)
            if index == indices[0]:
                log.info("%s: %d frames of %s", self._source, len(self._sequence.frames), task.description)
                if hint := self._config.get_performance_hint(task):
                    log.info("%s", hint)
                if warning := encoding.describe_display_loss():
                    log.warning("%s: %s", self._source, warning)
            yield encoding, executor.submit_task(task, None if self._is_video else encoding), hashes

    def _write_disparity(
        self, index: int, disparity: np.ndarray | None, encoding: Encoding, hashes: FileHashes
    ) -> None:
        path = get_disparity_path(self._writer.directory, self._sequence.frames[index])
        get_digest = functools.partial(self._compute_digest, {index: hashes})
        with self._writer.journal.stage_output(path, self._output_writer, get_digest) as staged_path:
            write_disparity_map(staged_path, disparity, encoding.display)

    def _find_outdated_outputs(self) -> set[Path]:
        """Return the complete outputs that an earlier release wrote, and that this one computes differently."""
        outputs = [path for path, version in self._complete_outputs.items() if version != RESULT_VERSION]
        indices = sorted({index for path in outputs for index in self._outputs[path]})
        outdated = {
            index
            for index, task, _ in self._read_tasks(indices, order_cache=None)
            if self._sequence.frames[index].variant
            or not (self._writer.accepts_previous_version and self._config.has_previous_result(task))
        }
        if outdated:
            message = "%s has %d frames of an earlier release, whose result differs; computing them again"
            log.info(message, self._destination.path, len(outdated))
        return {path for path in outputs if outdated.intersection(self._outputs[path])}

    def _map_outputs(self, segment: Segment) -> dict[Path, Sequence[int]]:
        """Map each output of `segment` to the indices of the frames that it is computed from."""
        frames, indices = self._sequence.frames, segment.frame_indices if self._config.write_disparity else ()
        maps = {get_disparity_path(self._writer.directory, frames[index]): [index] for index in indices}
        return {segment.output: segment.frame_indices, **maps}

    def _map_digests_to_versions(self, output: Path) -> dict[str, str]:
        """Map the digest that each result version gives `output`, from the current input files, to that version."""
        versions = {index: get_file_versions(self._sequence.frames[index].files) for index in self._outputs[output]}
        hashes = {index: list(itertools.starmap(self._hash_file, files.items())) for index, files in versions.items()}
        return {self._compute_digest(hashes, version): version for version in self._config.digests}

    def _compute_digest(self, hashes: Mapping[int, FileHashes], version: str = RESULT_VERSION) -> str:
        """Hash the configuration, the output format, and the frames whose indices are the keys of `hashes`."""
        frames = [self._sequence.frames[index] for index in hashes]
        inputs = [(frame.name, file_hashes) for frame, file_hashes in zip(frames, hashes.values(), strict=True)]
        encoding = self._destination.encoding
        # Journals store this hash. Any change to the text, even to a label, prevents resuming an older run.
        text = (
            f"({self._config.digests[version]!r}, Encoding(suffix={encoding.suffix!r}, per_view={encoding.per_view}, "
            f"layout={encoding.layout!r}, chosen=None), {self._frame_rate!r}, {inputs!r})"
        )
        if version != PREVIOUS_RESULT_VERSION:
            text += repr([frame.variant for frame in frames])
        return hashlib.sha256(text.encode()).hexdigest()


def _hash_file(path: Path, version: FileVersion) -> str:
    """Return the SHA-256 of `path`. `version` is only part of the key under which the result is cached."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(HASH_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
