"""The `lftrt run` command."""

import contextlib
import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from fractions import Fraction
from pathlib import Path

from runtime.errors import InputError
from runtime.manifest import MANIFEST_FILE, WEIGHTS_FILE
from runtime.rig import Rig

from ..inputs import KEEP
from ..run.config import COLOR_MATRICES, VIEW_SELECTIONS, RunConfig
from ..run.job import OutputOptions, run_inputs
from ..run.outputs import FORMAT_NAMES
from ..run.ray_executor import LOCAL_ADDRESS
from .arguments import (
    add_bundle_argument,
    add_engine_options,
    add_overwrite_option,
    add_read_options,
    get_engine_options,
    get_read_options,
    parse_positive_integer,
)

log = logging.getLogger("lftrt")

MAX_FRAME_RATE = 1000


def add_arguments(parser: ArgumentParser) -> None:
    add_bundle_argument(parser)
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="light fields or sequences, after any second bundle")
    add("-o", "--output", required=True, help="a directory, or for a single input also a file")
    add(
        "--format",
        choices=FORMAT_NAMES,
        metavar="FORMAT",
        help=f"of the files in an output directory: {', '.join(FORMAT_NAMES)} (default: png, one image per view)",
    )
    add_overwrite_option(parser)
    add("--rig", type=Path, metavar="FILE", help="rectify the views with this output of `lftrt rectify`")
    add("--central", type=parse_positive_integer, metavar="N", help="use only the central NxN views of the input")
    add("--only", metavar="VIEWS", help=f"write only these views: {', '.join(VIEW_SELECTIONS)}, or a list like 3_1,3_5")
    add("--disparity", action="store_true", help="also write LFAMF's disparity map")
    add("--preview", action="store_true", help="also write a comparison image and an animated sweep")
    add(
        "--fps",
        type=_parse_frame_rate,
        metavar="RATE",
        help="a constant frame rate for a video output (default: the input's timestamps, or 30)",
    )
    add(
        "--color-matrix",
        choices=COLOR_MATRICES,
        help="the YCbCr matrix of input videos (default: their tag, or else bt709 from 720 lines and bt601 below)",
    )
    add(
        "--ray",
        nargs="?",
        const=LOCAL_ADDRESS,
        metavar="ADDRESS",
        help="run on a Ray cluster (default: start one here)",
    )
    add_engine_options(parser)
    add_read_options(parser)


def main(arguments: Namespace) -> int:
    bundles, sources = [arguments.bundle], arguments.inputs
    if all((sources[0] / name).is_file() for name in (MANIFEST_FILE, WEIGHTS_FILE)):
        bundles.append(sources.pop(0))
    if not sources:
        raise InputError(f"{bundles[-1]} is a second bundle; pass an input after it")
    rig = Rig.read(arguments.rig) if arguments.rig else None
    if rig and arguments.view_order in (None, KEEP):
        arguments.view_order = ",".join([*rig.view_order, *filter(None, [arguments.view_order])])
    config = RunConfig(
        bundles=bundles,
        engine_options=get_engine_options(arguments),
        read_options=get_read_options(arguments),
        central_size=arguments.central,
        view_selection=arguments.only,
        write_disparity=arguments.disparity,
        rig=rig,
        color_matrix=arguments.color_matrix,
    )
    output_options = OutputOptions(
        path=arguments.output,
        format=arguments.format,
        overwrite=arguments.overwrite,
        preview=arguments.preview,
        frame_rate=arguments.fps,
    )
    failure_count = run_inputs(config, sources, output_options, ray_address=arguments.ray)
    if failure_count and len(sources) > 1:
        log.error("lftrt: %d of %d inputs failed", failure_count, len(sources))
    return int(failure_count > 0)


def _parse_frame_rate(text: str) -> Fraction:
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if 0 < (frame_rate := Fraction(text).limit_denominator(1001)) <= MAX_FRAME_RATE:
            return frame_rate
    raise ArgumentTypeError(f"expected a frame rate such as 25 or 30000/1001, up to {MAX_FRAME_RATE}, got '{text}'")
