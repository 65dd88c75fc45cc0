"""`lftrt engine`: `lftrt export` and `lftrt rebuild` in sequence, for this machine."""

from argparse import ArgumentParser, Namespace

from ..build.workflows import build_bundle
from .build_arguments import (
    add_build_options,
    get_build_options,
    get_calibration_options,
    get_model_source,
    get_overwrite_policy,
)
from .output import print_build_summary


def add_arguments(parser: ArgumentParser) -> None:
    add_build_options(parser)


def main(arguments: Namespace) -> int:
    manifest = build_bundle(
        get_model_source(arguments),
        arguments.output,
        get_build_options(arguments),
        weights=arguments.weights,
        calibration_options=get_calibration_options(arguments),
        policy=get_overwrite_policy(arguments),
    )
    print_build_summary(arguments.output, manifest, arguments.frame)
    return 0
