"""`lftrt doctor`: reports the installed libraries, their compatibility with the GPU, and the commands to fix them."""

import itertools
import platform
from argparse import ArgumentParser, Namespace

from export.builders.plugin_library import read_header_version
from runtime import __version__
from runtime.backends.onnxruntime import get_gpu_install_hint, probe_installation
from runtime.environment import get_install_command, import_optional
from runtime.errors import BackendError
from runtime.gpu import find_gpu, get_cuda_version

from .output import print_table

LIBRARY_PURPOSES = {
    "onnxruntime": "runs bundles anywhere",
    "torch": "builds bundles, and is the torch backend",
    "triton": "compiles the kernels",
    "cupy": "holds frames on the GPU, for every GPU backend",
    "tensorrt": "is the fastest backend",
    "tensorrt_rtx": "optionally runs --plugins none on RTX cards",
}
GPU_LIBRARIES = ("cupy", "tensorrt", "tensorrt_rtx")


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing: the command has no arguments."""


def main(arguments: Namespace) -> int:
    cuda_major = get_cuda_version()
    rows = {"lftrt": f"{__version__} on Python {platform.python_version()}"}
    rows["driver"] = (
        f"supports CUDA {cuda_major}" if cuda_major else "no NVIDIA GPU or driver was found; engines run on the CPU"
    )
    for index, gpu in enumerate(itertools.takewhile(bool, map(find_gpu, itertools.count()))):
        rows[f"GPU {index}"] = str(gpu)
    for library, purpose in LIBRARY_PURPOSES.items():
        if cuda_major or library not in GPU_LIBRARIES:
            rows[library] = f"{_describe_library(library, has_gpu=bool(cuda_major))}; it {purpose}"
    if cuda_major:
        rows["TensorRT headers"] = _describe_headers()
    if cuda_major and (nvrtc := _describe_nvrtc(cuda_major)):
        rows["NVRTC"] = nvrtc
    print_table(rows.items())
    return 0


def _describe_nvrtc(cuda_major: int) -> str | None:
    """Compare CuPy's NVRTC, which another package may have installed, with the driver's version `cuda_major`."""
    try:
        cupy = import_optional("cupy")
    except BackendError:
        return None
    hint = f"run {get_install_command('cupy')}"
    try:
        major, minor = cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError):
        return f"missing, so CuPy cannot compile its kernels ({hint})"
    if major > cuda_major:
        return (
            f"{major}.{minor}, whose kernels a CUDA {cuda_major} driver cannot load "
            f"(upgrade the driver, or uninstall nvidia-cuda-nvrtc and {hint})"
        )
    return f"{major}.{minor}; it compiles CuPy's kernels"


def _describe_onnxruntime(has_gpu: bool) -> str:
    try:
        installation = probe_installation()
    except BackendError as error:
        return str(error)
    if has_gpu and not installation.has_gpu_build:
        return f"{installation.version}, for the CPU only (for the GPU, {get_gpu_install_hint()})"
    return installation.version


def _describe_headers() -> str:
    try:
        major, minor = read_header_version()
    except BackendError as error:
        return str(error)
    return f"{major}.{minor}; --plugins native compiles against them"


def _describe_library(library: str, has_gpu: bool) -> str:
    if library == "onnxruntime":
        return _describe_onnxruntime(has_gpu)
    try:
        module = import_optional(library)
    except BackendError:
        return f"missing (run {get_install_command(library)})"
    if has_gpu and library == "torch" and not module.cuda.is_available():
        return f"{module.__version__}, which cannot use the GPU (only the torch backend needs it to)"
    return str(module.__version__)
