"""The PyTorch backend: an AOTInductor package, replayed as a CUDA graph."""

import contextlib
import platform
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..device import CudaDevice, capture_lock
from ..errors import BackendError
from ..manifest import BuildConfig, EngineSignature
from .base import PROFILED_GPU_RUNS, Runner

# Instruction set flags in /proc/cpuinfo, on x86-64 and on Arm.
CPU_EXTENSION = re.compile(r"\b(?:sse|avx|amx|bmi|fma|f16c|asimd|sve|atomics|lrcpc|bf16|i8mm)\w*")


class BackendRunner(Runner):
    device: CudaDevice
    profiler = "torch.profiler"

    def __init__(
        self, path: Path, recipe: BuildConfig, graph: EngineSignature, gpu_index: int, threads: int | None
    ) -> None:
        super().__init__(recipe, graph, gpu_index)
        self._stream = torch.cuda.ExternalStream(self.device.stream.ptr, gpu_index)
        # The lock also covers the first run, in which cuDNN's autotuner may synchronize the device.
        with capture_lock, self.device.use_compute_stream(), torch.cuda.stream(self._stream), use_inference_settings():
            # The multi-threaded runner waits on events, which a capture does not allow.
            self._package = torch._inductor.aoti_load_package(path, run_single_threaded=True, device_index=gpu_index)
            inputs = [torch.from_dlpack(buffer) for buffer in self.inputs.values()]
            self._package(*inputs)
            self._graph = torch.cuda.CUDAGraph()
            self._graph.capture_begin(capture_error_mode="thread_local")  # torch.cuda.graph synchronizes the device
            try:
                results = [result.contiguous() for result in self._package(*inputs)]
            finally:
                self._graph.capture_end()
            self.outputs = dict(zip(graph.outputs, map(self.device.xp.from_dlpack, results), strict=True))

    @staticmethod
    def get_versions(library: str) -> dict[str, str]:
        """Add the CPU's instruction set: AOTInductor uses -march=native, which older releases cannot disable."""
        return Runner.get_versions(library) | {"CPU instruction set": _get_instruction_set()}

    def execute(self) -> None:
        with torch.cuda.stream(self._stream):
            self._graph.replay()

    def profile_layers(self) -> dict[str, float]:
        """Profile each kernel, since a package has no layers."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in range(PROFILED_GPU_RUNS):
                self.execute()
            self.device.synchronize()
        kernels = (event for event in profiler.key_averages() if event.device_type.name == "CUDA")
        times = {kernel.key: kernel.self_device_time_total / 1000 / PROFILED_GPU_RUNS for kernel in kernels}
        if not times:
            raise BackendError("torch.profiler recorded no kernels; it needs CUPTI, and permission to profile this GPU")
        return times


@contextlib.contextmanager
def use_inference_settings() -> Iterator[None]:
    """Disable TF32, and enable cuDNN and its autotuner, overriding the application's settings until exit.

    A package has cuDNN's strides compiled in, so its output is wrong without cuDNN. A CUDA graph keeps the settings.
    """
    cudnn: Any = torch.backends.cudnn
    settings = [
        (cudnn, "enabled", True),
        (cudnn, "benchmark", True),
        (cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
    ]
    with contextlib.ExitStack() as restore:
        for owner, name, value in settings:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _get_instruction_set() -> str:
    """Return the CPU architecture, and a checksum of the extensions that a compiler may use."""
    extensions = set(CPU_EXTENSION.findall(Path("/proc/cpuinfo").read_text()))
    return f"{platform.machine()}-{zlib.crc32(' '.join(sorted(extensions)).encode()):08x}"
