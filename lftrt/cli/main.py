"""Dispatches to a command, and converts its exceptions to messages and exit codes.

A command is a module of this package with `add_arguments(parser)` and `main(arguments)`. Only the selected one is
imported, and it imports PyTorch only inside `main`, so `--help` is fast.
"""

import argparse
import contextlib
import importlib
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..terminal import configure_output, escape_controls

COMMANDS = {
    "engine": "build a bundle from a checkpoint, and verify it",
    "export": "run the build stages that need PyTorch, for a GPU on another machine",
    "rebuild": "build the engine for this machine from an export or a bundle, without PyTorch",
    "plugin-library": "compile the TensorRT plugin library, with which trtexec and C++ need no Python",
    "rectify": "calibrate a camera rig from ordinary frames, or from OpenCV's calibration files",
    "run": "run a bundle, or two in sequence, on light fields or sequences",
    "parity": "compare a bundle's engine with PyTorch FP32",
    "evaluate": "score a bundle and an interpolation baseline against ground truth",
    "profile": "time a bundle, and show where its time and memory go",
    "train": "train or fine-tune a model; the same command resumes an interrupted run",
    "doctor": "list the GPU, the driver and the backends, and what to install",
}
EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130
# PyTorch, ONNX Runtime and the threading module report an allocation failure without raising MemoryError.
OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|allocate memory|bad_alloc|can't start new thread", re.IGNORECASE)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = _create_parser(selected_command=next(iter(argv), None)).parse_args(argv)
    vars(arguments).update({name: _make_dash_paths_absolute(value) for name, value in vars(arguments).items()})

    from runtime.environment import EXTRAS, get_install_command
    from runtime.errors import LftrtError  # deferred, because `runtime` imports NumPy

    try:
        with configure_output(), _raise_on_sigterm():
            return int(arguments.main(arguments))
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        message = f"this command needs {error.name}; run {get_install_command(error.name)}"
    except (LftrtError, OSError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        if not (isinstance(error, MemoryError) or OUT_OF_MEMORY_PATTERN.search(str(error))):
            raise
        message = "out of memory; crop the input, use a smaller --tile or --batch, or close other programs"
    print(f"lftrt: {escape_controls(message)}", file=sys.stderr)
    return EXIT_FAILURE


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
        from runtime import __version__

        print(f"lftrt {__version__}")
        parser.exit()


def _create_parser(selected_command: str | None) -> argparse.ArgumentParser:
    description = "Fast, verified engines for light-field super-resolution."
    parser = argparse.ArgumentParser(prog="lftrt", description=description)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name == selected_command:
            command = importlib.import_module(f".{name.replace('-', '_')}", __package__)
            command.add_arguments(subparser)
            subparser.set_defaults(main=command.main)
    return parser


def _make_dash_paths_absolute(value: Any) -> Any:
    """Make each path in `value` that starts with a dash absolute: in a printed command, it would be an option."""
    if isinstance(value, list):
        return [_make_dash_paths_absolute(item) for item in value]
    return value.absolute() if isinstance(value, Path) and str(value).startswith("-") else value


@contextlib.contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, so that staging directories are removed."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
