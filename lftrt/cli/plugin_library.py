"""`lftrt plugin-library`: compiles the native plugin library, for trtexec, ONNX Runtime and C++ programs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from export.builders import plugin_library
from export.builders.tensorrt import MIN_TENSORRT_VERSION
from runtime.backends.tensorrt import NATIVE_PLUGIN_NAME, PLUGIN_LIBRARY_FILE
from runtime.errors import BackendError
from runtime.io.atomic_write import OutputWriter

from .arguments import add_overwrite_option

MAX_LIBRARY_BYTES = 2**24


def add_arguments(parser: ArgumentParser) -> None:
    output_help = "default: %(default)s. TENSORRT_INCLUDE names TensorRT's headers, if g++ does not find them"
    parser.add_argument("-o", "--output", type=Path, default=PLUGIN_LIBRARY_FILE, metavar="FILE", help=output_help)
    add_overwrite_option(parser)


def main(arguments: Namespace) -> int:
    major, minor = plugin_library.read_header_version()
    if (major, minor) < tuple(map(int, MIN_TENSORRT_VERSION.split("."))):
        raise BackendError(
            f"TensorRT's headers are of version {major}.{minor}; install {MIN_TENSORRT_VERSION} or later"
        )
    writer = OutputWriter(overwrite=arguments.overwrite)
    writer.check_file(arguments.output, _is_plugin_library)
    with writer.stage_output(arguments.output, _is_plugin_library) as staged_file:
        plugin_library.compile_library(staged_file)
    print(f"{arguments.output}: the plugin library for TensorRT {major}, from the headers of {major}.{minor}")
    return 0


def _is_plugin_library(path: Path) -> bool:
    """Return whether `path` is an ELF file that exports `getCreators` and has the plugin's name."""
    with path.open("rb") as file:
        content = file.read(MAX_LIBRARY_BYTES)
    return content.startswith(b"\x7fELF") and NATIVE_PLUGIN_NAME.encode() in content and b"getCreators" in content
