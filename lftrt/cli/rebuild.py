"""`lftrt rebuild`: builds the engine for this machine, from an export or from another machine's bundle."""

from argparse import ArgumentParser, Namespace

from ..build.workflows import rebuild_bundle
from .arguments import add_bundle_argument, add_overwrite_option
from .build_arguments import BACKEND_CHOICES, PLUGIN_CHOICES
from .output import print_build_summary


def add_arguments(parser: ArgumentParser) -> None:
    add_bundle_argument(parser)
    parser.add_argument("--backend", choices=BACKEND_CHOICES, help="default: the bundle's")
    parser.add_argument("--plugins", choices=PLUGIN_CHOICES, help="default: the bundle's, if it was explicit")
    add_overwrite_option(parser)


def main(arguments: Namespace) -> int:
    manifest = rebuild_bundle(arguments.bundle, arguments.backend, arguments.plugins, overwrite=arguments.overwrite)
    print_build_summary(arguments.bundle, manifest)
    return 0
