"""Runs all inputs of one `lftrt run` command."""

import contextlib
import logging
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from runtime.errors import InputError, LftrtError
from runtime.io.atomic_write import OutputWriter
from runtime.io.formats import FileKind

from ..inputs import list_bundle_files
from .config import RunConfig
from .executors import LocalExecutor
from .outputs import resolve_destinations
from .ray_executor import RayExecutor
from .sequence import SequenceJob
from .sequence_reader import FrameSequence, find_sequence
from .single_frame import SingleFrameJob

log = logging.getLogger("lftrt")


@dataclass(frozen=True)
class OutputOptions:
    path: str  # not a Path, which would drop the trailing slash that requests a directory
    format: str | None = None
    overwrite: bool = False
    preview: bool = False
    frame_rate: Fraction | None = None


def run_inputs(config: RunConfig, sources: list[Path], options: OutputOptions, ray_address: str | None = None) -> int:
    """Run `sources`, and return how many failed. All outputs are checked before any inference."""
    config.check_bundles()
    sequences = _classify_sources(sources, config)
    if options.preview and (config.view_selection or any(sequences.values())):
        raise InputError("--preview needs one complete light field; omit it for a sequence, and with --only")
    sequence_flags = [bool(sequences.get(source)) for source in sources]
    destinations = resolve_destinations(sources, sequence_flags, options.path, options.format)
    if options.frame_rate and destinations[0].encoding.kind is not FileKind.VIDEO:
        raise InputError("--fps needs a video output; pass -o NAME.mp4 or --format mp4, or omit --fps")
    if config.color_matrix and sequences and not any(sequence and sequence.is_video for sequence in sequences.values()):
        raise InputError("--color-matrix needs a video input; omit it")
    destination_by_source = dict(zip(sources, destinations, strict=True))

    frames = [frame for sequence in sequences.values() if sequence for frame in sequence.frames]
    frame_files = {path for frame in frames for path in frame.files}
    bundle_files = [path for bundle in config.bundles for path in list_bundle_files(bundle)]
    output_writer = OutputWriter([*sources, *frame_files, *bundle_files], overwrite=options.overwrite)
    single_frames = {source: destination_by_source[source] for source, sequence in sequences.items() if not sequence}
    single_frame_job = SingleFrameJob(config, single_frames, output_writer, preview=options.preview)
    single_frame_job.check_outputs()
    failure_count = len(sources) - len(sequences)
    if not sequences:
        return failure_count
    with contextlib.ExitStack() as stack:
        sequence_jobs = []
        for source, sequence in sequences.items():
            if sequence:
                destination = destination_by_source[source]
                is_directory = destination.encoding.per_view or destination.encoding.kind is not FileKind.VIDEO
                stack.enter_context(output_writer.lock_output(destination.path, create_directory=is_directory))
                sequence_jobs.append(
                    SequenceJob(config, source, sequence, destination, output_writer, options.frame_rate)
                )

        for manifest in config.manifests:
            log.info("%s, with %s", manifest.recipe.model, manifest.weights_description)
        executor = RayExecutor(config, ray_address) if ray_address else LocalExecutor(config)
        stack.enter_context(executor)
        failure_count += single_frame_job.run_frames(executor)
        for job in sequence_jobs:
            try:
                job.run_frames(executor)
            except LftrtError as error:
                log.error("lftrt: %s", error)
                failure_count += 1
    return failure_count


def _classify_sources(sources: list[Path], config: RunConfig) -> dict[Path, FrameSequence | None]:
    """Map each of `sources` to its sequence, or to None for a single frame. Log and omit invalid ones."""
    sequences = {}
    for source in sources:
        try:
            sequences[source] = find_sequence(source, config.read_options, config.color_matrix)
        except InputError as error:
            log.error("lftrt: %s", error)
    return sequences
