"""The `lftrt rectify` command."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from runtime.errors import InputError

from ..run.config import COLOR_MATRICES
from .arguments import add_overwrite_option, add_read_options, get_read_options, parse_positive_integer
from .output import print_table


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", type=Path, nargs="*", metavar="INPUT", help="frames of the rig: light fields, sequences or videos")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the rig file, such as rig.json")
    add(
        "--frames",
        type=parse_positive_integer,
        default=3,
        metavar="N",
        help="how many evenly spaced frames of each sequence to use (default: %(default)s)",
    )
    add(
        "--opencv",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="OpenCV calibration files, in the order of the views: their lenses, and without INPUT also their poses",
    )
    add("--color-matrix", choices=COLOR_MATRICES, help="of input videos, as for `lftrt run`")
    add_overwrite_option(parser)
    add_read_options(parser)


def main(arguments: Namespace) -> int:
    from ..rectification.job import calibrate_from_frames, convert_opencv_files  # imports OpenCV, which is optional

    options, output = get_read_options(arguments), arguments.output
    if output.suffix.lower() != ".json":
        raise InputError(f"the output is {output}, expected a .json file such as rig.json")
    if arguments.inputs:
        summary = calibrate_from_frames(
            arguments.inputs,
            output,
            options,
            frame_count=arguments.frames,
            color_matrix=arguments.color_matrix,
            opencv_files=arguments.opencv,
            overwrite=arguments.overwrite,
        )
    elif arguments.opencv:
        summary = convert_opencv_files(arguments.opencv, output, options, overwrite=arguments.overwrite)
    else:
        raise InputError("there is nothing to calibrate from; pass frames as INPUT, or calibration files with --opencv")
    source = str(arguments.inputs[0]) if arguments.inputs else "INPUT"
    summary["next"] = shlex.join(["lftrt", "run", "BUNDLE", source, "--rig", str(output), "-o", "OUTPUT"])
    print_table(summary.items())
    return 0
