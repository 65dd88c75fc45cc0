"""Command-line arguments that several commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from export.models import MODELS
from runtime.io.mosaic import LAYOUTS
from runtime.validation.view_order import VIEW_TRANSFORMS

from ..engine_options import EngineOptions
from ..inputs import KEEP, ReadOptions


def add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=", ".join(MODELS))


def add_bundle_argument(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="the output of `lftrt engine` or `lftrt export`")


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU's index")


def add_overwrite_option(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace existing files at the output paths")


def add_threads_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=parse_positive_integer, metavar="N", help="CPU threads (default: one per core)"
    )


def add_engine_options(parser: ArgumentParser) -> None:
    add_device_option(parser)
    add_threads_option(parser)
    add = parser.add_argument
    add("--bits", type=int, choices=range(1, 17), metavar="N", help="the sensor's bit depth, such as 10 or 12")
    add("--no-disparity-check", action="store_true", help="run LFAMF even if the disparity range is too wide")


def get_engine_options(arguments: Namespace) -> EngineOptions:
    return EngineOptions(
        device=arguments.device,
        threads=arguments.threads,
        bits=arguments.bits,
        check_disparity=not arguments.no_disparity_check,
    )


def add_read_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("light-field layout, if it cannot be detected from the files").add_argument
    add(
        "--view-order",
        metavar="STEP,...",
        help=f"any of {', '.join(VIEW_TRANSFORMS)}, in order; {KEEP} skips the check",
    )
    add("--mosaic", choices=LAYOUTS, help="the layout of the views in a single image")
    add("--views", type=parse_size, metavar="N|UxV", help="the rows and columns of views")
    add("--axes", metavar="LETTERS", help="an array's axes, such as HWUVC, or the numbers in file names, such as TUV")


def get_read_options(arguments: Namespace) -> ReadOptions:
    return ReadOptions(
        view_order=arguments.view_order, mosaic=arguments.mosaic, views=arguments.views, axes=arguments.axes
    )


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, got '{text}'")
    return int(text)


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:x(\d+))?", text)):
        raise ArgumentTypeError(f"expected a size such as 32 or 32x48, got '{text}'")
    return int(match[1]), int(match[2] or match[1])
