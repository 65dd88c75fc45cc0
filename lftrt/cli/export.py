"""`lftrt export`: the stages of a build that need PyTorch, for a GPU on any machine."""

from argparse import ArgumentParser, Namespace

from export.gpus import GPUS, parse_gpu
from runtime.gpu import find_gpu

from ..build.workflows import export_bundle
from .build_arguments import (
    add_build_options,
    get_build_options,
    get_calibration_options,
    get_model_source,
    get_overwrite_policy,
)
from .output import print_export_summary


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        metavar="GPU",
        help=f"the target GPU: a capability such as sm_87, or {', '.join(GPUS)} (default: this machine's, if any)",
    )
    add_build_options(parser)


def main(arguments: Namespace) -> int:
    export = export_bundle(
        get_model_source(arguments),
        arguments.output,
        get_build_options(arguments),
        gpu=parse_gpu(arguments.gpu) if arguments.gpu else find_gpu(),
        weights=arguments.weights,
        calibration_options=get_calibration_options(arguments),
        policy=get_overwrite_policy(arguments),
    )
    print_export_summary(arguments.output, export)
    return 0
