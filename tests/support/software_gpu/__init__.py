"""The software GPU: a CUDA emulator, which runs the GPU code paths on a CPU. It does not model performance.

The real CuPy and NVRTC run on it, and it reports two devices of compute capability 8.7. It is stricter than a GPU: a
stream's work runs only at a synchronization, new allocations are poisoned, every access is bounds-checked, and shared
memory races between warps are errors.

| file | job |
|---|---|
| `linking.py`, `startup/` | replace CUDA's libraries with it, in this process and in subprocesses |
| `runtime_api.py`, `driver_api.py` | CUDA's functions |
| `machine.py`, `memory.py`, `streams.py` | their state, and the call trace that tests inspect |
| `ptx/` | runs kernels on the CPU |
| `tensorrt.py`, `plans.py` | a fake TensorRT runtime, and its plans |
| `native.py` | the native plugin library, as the layers of such a plan |
| `whole_graph.py` | an `Engine` that runs a network's plugin graph as such a plan |
| `gpu_check.py` | the entry point of `make gpu-check GPU=software` |
"""

import contextlib
import importlib.metadata
import os
from pathlib import Path

from packaging.version import Version

from tests.support.software_gpu.linking import patch_libcuda, redirect_cuda_functions
from tests.support.software_gpu.machine import gpu

PACKAGE_DIRECTORY = Path(__file__).parent
STARTUP_DIRECTORY = PACKAGE_DIRECTORY / "startup"
CUPY_WHEELS = ("cupy-cuda12x", "cupy-cuda13x")


def is_available():
    """Return whether CuPy is 14.3 or later. Earlier releases link the CUDA runtime statically."""
    wheels = [wheel for name in CUPY_WHEELS for wheel in importlib.metadata.distributions(name=name)]
    return any(Version(wheel.version) >= Version("14.3") for wheel in wheels)


@contextlib.contextmanager
def enable_software_gpu():
    """Enable the software GPU in this process, and a separate one in each Python subprocess. Yield the `Machine`."""
    redirect_cuda_functions()
    inherited = os.environ.get("PYTHONPATH", "")
    search_paths = [str(STARTUP_DIRECTORY), str(PACKAGE_DIRECTORY.parents[2]), inherited]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_paths))
    try:
        with patch_libcuda(), gpu.enable():
            yield gpu
    finally:
        os.environ["PYTHONPATH"] = inherited
