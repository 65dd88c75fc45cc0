"""A no-op CUDA driver, on which the real PyTorch for CUDA compiles, loads and captures.

It detects wrong strides, missing files and invalid captures, but no wrong value. It is preloaded to replace the
driver, the CUDA runtime, cuBLAS and cuDNN, and needs the headers of the `nvidia-cuda-crt` and `-cccl` wheels.
"""

import importlib.util
import re
import subprocess
from pathlib import Path

LIBRARIES = ["cu13/lib/libcudart.so.13", "cu13/lib/libcublas.so.13", "cu13/lib/libcublasLt.so.13"]
LIBRARIES += ["cudnn/lib/libcudnn.so.9"]
# These functions work without a GPU, and do not return a status code.
NOT_STUBBED = re.compile(r"(cudnn|cublas\w*)Get\w*(Version|Property|String|Name)")


def is_available():
    import torch

    checks_strides = torch.__version__ >= "2.13"  # TorchVersion compares as a version, not as a string
    is_for_cuda_13 = (torch.version.cuda or "").startswith("13.")
    return checks_strides and is_for_cuda_13 and (_find_nvidia_wheels() / "cu13/include/crt").is_dir()


def build_environment(directory):
    """Build the driver and a symlinked CUDA toolkit in `directory`. Return the environment variables that use them."""
    wheels = _find_nvidia_wheels()
    libraries = directory / "lib64"
    libraries.mkdir()
    (directory / "include").symlink_to(wheels / "cu13/include")
    (libraries / "libcudart.so").symlink_to(wheels / LIBRARIES[0])

    driver = libraries / "libcuda.so.1"
    stubs = "".join(
        f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in sorted(_list_function_names(wheels))
    )
    sources = [Path(__file__).with_name("driver.c"), "-xc", "-"]
    options = ["-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-I", directory / "include"]
    subprocess.run(["gcc", *options, *sources, "-o", driver], input=stubs, text=True, check=True)
    (libraries / "libcuda.so").symlink_to(driver)
    return {
        "LD_PRELOAD": str(driver),
        "CUDA_HOME": str(directory),
        "LIBRARY_PATH": str(libraries),
        "TRITON_LIBCUDA_PATH": str(libraries),
        "TORCH_CUDNN_V8_API_DISABLED": "1",  # the v7 API needs far fewer stubs
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),  # isolates its autotuning results from real GPUs
    }


def _find_nvidia_wheels():
    return Path(importlib.util.find_spec("nvidia").submodule_search_locations[0])


def _list_function_names(wheels):
    """Return the names to stub: the driver's from its header in `wheels`, and the others from the libraries."""
    header = (wheels / "cu13/include/cuda.h").read_text()
    names = set(re.findall(r"CUDAAPI (cu\w+)\(", header)) | set(re.findall(r"\bcu[A-Z]\w+_v\d\b", header))
    names = {name for name in names if not name.startswith("cuGetProcAddress")}  # NVRTC would call its result
    for library in LIBRARIES:
        symbols = subprocess.check_output(["nm", "-D", "--defined-only", wheels / library], text=True)
        names |= set(re.findall(r" T ((?:__)?cu\w+)", symbols))
    return {name for name in names if not NOT_STUBBED.match(name)}
