"""`lftrt parity`: compare a bundle's engine with PyTorch FP32."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..engine_options import EngineOptions
from ..inputs import find_scenes
from .arguments import add_bundle_argument, add_device_option, add_read_options, add_threads_option, get_read_options
from .output import ResultReporter, add_report_options

log = logging.getLogger("lftrt")


def add_arguments(parser: ArgumentParser) -> None:
    add_bundle_argument(parser)
    parser.add_argument("inputs", type=Path, nargs="*", metavar="INPUT", help="default: a synthetic scene")
    parser.add_argument("--layers", action="store_true", help="find the first layer that diverges")
    add_report_options(parser)
    add_device_option(parser)
    add_threads_option(parser)
    add_read_options(parser)


def main(arguments: Namespace) -> int:
    from ..evaluation.parity import check_parity

    read_options = get_read_options(arguments)
    scene_paths = find_scenes(arguments.inputs, read_options)
    reporter = ResultReporter(arguments, scene_paths, title="Parity", expected_name="PyTorch FP32")
    results = check_parity(
        arguments.bundle,
        scene_paths,
        engine_options=EngineOptions(device=arguments.device, threads=arguments.threads),
        read_options=read_options,
        per_layer=arguments.layers,
        report=reporter.html_report,
    )
    reporter.write_results(results.to_table(), results.to_json())
    if not results.passed and not arguments.layers:
        log.error("lftrt: parity failed; --layers finds the first layer that diverges")
    return int(not results.passed)
