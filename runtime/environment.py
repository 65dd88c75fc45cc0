"""The process environment: optional imports with their install commands, and cleanup after a fork."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import shlex
import sys
import weakref
from pathlib import Path
from types import ModuleType

from .errors import BackendError
from .gpu import get_cuda_version

NEWEST_CUDA = 13
JETSON_RELEASE_FILE = Path("/etc/nv_tegra_release")
EXTRAS = {
    "onnxruntime": "",
    "onnx": "",
    "polygraphy": "",
    "av": "video",
    "cv2": "rectify",
    "ray": "ray",
    "pycuda": "pycuda",
    "onnxruntime-gpu": "onnxruntime-gpu",
    "torch": "export",
    "triton": "export",
    "numba": "export",
    "einops": "export",
    "onnx_ir": "export",
    "onnxscript": "export",
    "safetensors": "export",
    "skimage": "export",
    "cupy": "cu{cuda}",
    "tensorrt": "tensorrt-cu{cuda}",
    "tensorrt_rtx": "tensorrt-rtx,cu{cuda}",
}


def get_install_command(library: str) -> str:
    cuda = min(get_cuda_version() or NEWEST_CUDA, NEWEST_CUDA)
    is_jetson = JETSON_RELEASE_FILE.exists()
    if library == "tensorrt" and is_jetson:
        return "sudo apt install python3-libnvinfer, and use a virtual environment created with --system-site-packages"

    extras = [extra.format(cuda=cuda) for extra in EXTRAS[library].split(",") if extra]
    if cuda == 12:
        extras = _pin_extras_to_cuda_12(extras, is_jetson)
    extras_suffix = f"[{','.join(extras)}]" if extras else ""
    # No package index has lftrt, so pip can resolve the name only in an environment where it is installed.
    if is_installed("lftrt"):
        return format_pip_command(f"lftrt{extras_suffix}")
    return f"pip install '.{extras_suffix}' in lftrt's source directory"


def _pin_extras_to_cuda_12(extras: list[str], is_jetson: bool) -> list[str]:
    """Extend `extras`: PyPI's newest PyTorch needs CUDA 13, unless one pip command requires both it and CUDA 12."""
    if extras == ["export"] and is_installed("cupy-cuda12x"):
        extras = ["export", "cu12"]
    elif any(extra.endswith("cu12") for extra in extras) and is_installed("torch"):
        extras = ["export", *extras]
    return ["jetpack6" if extra == "cu12" and is_jetson else extra for extra in extras]


def format_pip_command(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def is_installed(distribution: str) -> bool:
    from importlib.metadata import distributions  # slow to import, and needed only for error messages

    return any(distributions(name=distribution))


def import_optional(library: str) -> ModuleType:
    """Import `library`, or raise BackendError with the command that installs it."""
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise BackendError(f"{library} cannot be imported ({error}); run {get_install_command(library)}") from error


def annotate_stage(name: str) -> contextlib.AbstractContextManager[object]:
    """Return the NVTX range `name`, which Nsight Systems shows, or a null context if `nvtx` is not installed."""
    nvtx = _find_nvtx()
    return nvtx.annotate(name, domain="lftrt") if nvtx else contextlib.nullcontext()


@functools.cache
def _find_nvtx() -> ModuleType | None:
    return importlib.import_module("nvtx") if importlib.util.find_spec("nvtx") else None


_resources_to_leak = weakref.WeakSet[object]()


def leak_after_fork(resource: object) -> None:
    """Never free `resource` in a forked child, even at exit: its destructor would join threads that do not exist."""
    _resources_to_leak.add(resource)


def _leak_resources() -> None:
    for resource in _resources_to_leak:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


os.register_at_fork(after_in_child=_leak_resources)
