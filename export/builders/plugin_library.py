"""Compiles the native plugin library. It needs g++ and TensorRT's headers, but no CUDA toolkit."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from plugins import native
from runtime.errors import BackendError

SOURCE_DIRECTORY = Path(native.__file__).parent
# TensorRT's registry and CUDA graphs point into the library, so dlclose must not unload it.
COMPILER_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,nodelete")
HEADERS_HINT = "install libnvinfer-headers-dev, or set TENSORRT_INCLUDE to the directory that has NvInferRuntime.h"


def read_header_version() -> tuple[int, int]:
    """Return the major and minor version of TensorRT's headers. Raise BackendError if g++ or they are missing."""
    probe = "#include <NvInferVersion.h>\nNV_TENSORRT_MAJOR NV_TENSORRT_MINOR"
    completed = _run_compiler("-E", "-P", "-xc++", "-", source=probe)
    if completed.returncode:
        cause = "were not found" if "NvInferVersion.h" in completed.stderr else f"gave '{_find_error(completed)}'"
        raise BackendError(f"the native plugin library needs TensorRT's headers, which {cause}; {HEADERS_HINT}")
    major, minor = map(int, completed.stdout.split()[-2:])
    return major, minor


def check_headers(tensorrt_version: str) -> None:
    """Raise BackendError unless a library can be compiled here for `tensorrt_version`."""
    major, minor = read_header_version()
    if str(major) != tensorrt_version.partition(".")[0]:
        raise BackendError(
            f"the native plugin library needs the headers of TensorRT {tensorrt_version}, and those found are of "
            f"{major}.{minor}; {HEADERS_HINT}"
        )


def compile_library(output_file: Path) -> None:
    completed = _run_compiler(*COMPILER_FLAGS, SOURCE_DIRECTORY / "plugin.cpp", "-o", output_file.absolute(), "-ldl")
    if completed.returncode:
        raise BackendError(f"the native plugin library did not compile: {_find_error(completed)}")


def _run_compiler(*arguments: str | Path, source: str = "") -> subprocess.CompletedProcess[str]:
    """Run $CXX with $CXXFLAGS. The compiler's own search path covers JetPack and NVIDIA's Debian packages."""
    compiler, *flags = shlex.split(f"{os.environ.get('CXX') or 'g++'} {os.environ.get('CXXFLAGS', '')}")
    if not shutil.which(compiler):
        raise BackendError(f"the native plugin library needs {compiler}, which is not on the PATH; install it")
    flags += ["-I", str(SOURCE_DIRECTORY / "include")]
    if include_directory := os.environ.get("TENSORRT_INCLUDE"):
        flags += ["-isystem", str(Path(include_directory).expanduser())]
    command = [compiler, *flags, *map(str, arguments)]
    return subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")


def _find_error(completed: subprocess.CompletedProcess[str]) -> str:
    lines = completed.stderr.splitlines()
    return next((line for line in lines if "error" in line), f"exit status {completed.returncode}")
