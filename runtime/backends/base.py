"""`Runner`, the interface of every backend, and wall-clock latency measurement."""

import abc
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..device import CudaDevice, HostDevice
from ..environment import import_optional
from ..errors import InputError
from ..image import Array
from ..manifest import BuildConfig, EngineSignature

PROFILED_GPU_RUNS = 20


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p99_ms: float
    runs: int

    @classmethod
    def from_samples(cls, milliseconds: np.ndarray) -> "Latency":
        median, p99 = np.percentile(milliseconds, [50, 99]).tolist()
        return cls(median, p99, len(milliseconds))


def time_calls(function: Callable[[], object], seconds: float = 1.0, min_iterations: int = 1) -> Latency:
    """Call `function` for `seconds`, and at least `min_iterations` times. The caller must run the warm-up."""
    timestamps = [time.perf_counter()]
    while len(timestamps) <= min_iterations or timestamps[-1] - timestamps[0] < seconds:
        function()
        timestamps.append(time.perf_counter())
    return Latency.from_samples(np.diff(timestamps) * 1000)


class Runner(abc.ABC):
    """Runs one batch of tiles from `inputs` to `outputs`: static FP32 buffers on `device`, reused by every run."""

    profiler: str  # the name of the tool that `profile_layers` uses
    is_portable = False  # whether the engine runs on other GPUs and library versions than those that built it
    capture_failure: str | None = None  # the reason, if CUDA graph capture failed

    def __init__(self, recipe: BuildConfig, graph: EngineSignature, gpu_index: int) -> None:
        self.device = CudaDevice(gpu_index) if recipe.gpu else HostDevice()
        with self.device.use_compute_stream():
            self.inputs = self._allocate_buffers(graph.inputs)
            self.outputs = self._allocate_buffers(graph.outputs)

    @staticmethod
    def get_versions(library: str) -> dict[str, str]:
        """Return the version of each dependency of an engine that `library` builds on this machine."""
        return {library: str(import_optional(library).__version__)}

    @staticmethod
    def get_auxiliary_files(plugins: str) -> list[str]:
        """Return the bundle's files, other than the engine, that the runner reads in the plugin mode `plugins`."""
        return []

    @staticmethod
    def get_trtexec_incompatibility(recipe: BuildConfig) -> str | None:
        """Return why trtexec cannot load the engine, or None if it is a plan that any TensorRT program can load."""
        return f"trtexec takes TensorRT plans, and this bundle's backend is {recipe.backend}"

    @abc.abstractmethod
    def execute(self) -> None:
        """Run one batch; on a GPU, only enqueue it. Call this within `device.use_compute_stream()`."""

    @abc.abstractmethod
    def profile_layers(self) -> dict[str, float]:
        """Return each layer's milliseconds in one run. Call this within `device.use_compute_stream()`."""

    def map_layers_to_onnx_nodes(self, layer_times: dict[str, float]) -> dict[str, float]:
        """Return `layer_times` keyed by ONNX node names, if the backend has renamed its layers."""
        return layer_times

    def has_layers_in(self, precision: str) -> bool:
        """Return whether any layer runs in `precision`. A backend that may fall back to wider types overrides this."""
        return True

    def measure_latency(self, seconds: float = 1.0, min_iterations: int = 1) -> Latency:
        """Time a batch from launch to completion, on the buffers' contents and without copies. Run one batch first."""
        return self._time_launches(self.execute, seconds, min_iterations)

    def measure_latency_without_cuda_graph(self, seconds: float, min_iterations: int) -> Latency | None:
        """Return None if this runner has only one way to launch its engine."""
        return None

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run one batch on the host arrays `inputs`, and return the outputs as new host arrays."""
        with self.device.use_compute_stream():
            for name, buffer in self.inputs.items():
                if inputs[name].shape != buffer.shape:
                    raise InputError(f"input '{name}' has shape {inputs[name].shape}; expected {buffer.shape}")
                buffer[...] = self.device.xp.asarray(inputs[name])
            self.execute()
            return {name: self.device.download(buffer.copy()) for name, buffer in self.outputs.items()}

    def _time_launches(self, launch: Callable[[], None], seconds: float, min_iterations: int) -> Latency:
        def launch_and_wait() -> None:
            launch()
            self.device.synchronize()

        with self.device.use_compute_stream():
            if isinstance(self.device, CudaDevice):
                launch_and_wait()  # warm-up: `launch` may not have run yet, and a GPU run is cheap
            return time_calls(launch_and_wait, seconds, min_iterations)

    def _allocate_buffers(self, shapes: Mapping[str, list[int]]) -> dict[str, Array]:
        return {name: self.device.xp.zeros(shape, np.float32) for name, shape in shapes.items()}
