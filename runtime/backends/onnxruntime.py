"""The ONNX Runtime backend, which runs the standard-op graph on the CPU, or on the bundle's GPU.

Only the runner imports ONNX Runtime. Some of its releases abort the process on import on a Jetson, and that must not
stop a TensorRT build.
"""

import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..device import CudaDevice
from ..environment import format_pip_command, get_install_command, import_optional, is_installed
from ..errors import BackendError
from ..manifest import BuildConfig, EngineSignature, format_rebuild_hint
from .base import Runner

CUDA_PROVIDER = "CUDAExecutionProvider"
LOG_SEVERITY_ERROR = 3
NODE_SUFFIX = "_kernel_time"  # of a node's event in a trace
PRECISIONS_KEY = "precisions"  # the ONNX metadata entry that lists the precisions of the weights
PROBE_SCRIPT = """import sys
sys.path[:] = sys.argv[1:]
import onnxruntime
print(onnxruntime.__version__, *onnxruntime.get_available_providers())
"""


@dataclass(frozen=True)
class Installation:
    version: str
    has_gpu_build: bool


@functools.cache
def probe_installation() -> Installation:
    """Import ONNX Runtime in a subprocess. Raise BackendError if the import fails or crashes."""
    completed = subprocess.run([sys.executable, "-c", PROBE_SCRIPT, *sys.path], capture_output=True, text=True)
    if completed.returncode < 0:
        raise BackendError(
            f"importing onnxruntime crashes with {signal.Signals(-completed.returncode).name}, as some releases do on "
            "a Jetson; install another release, or use another --backend"
        )
    if completed.returncode:
        error = completed.stderr.strip().rpartition("\n")[2]
        raise BackendError(f"onnxruntime cannot be imported ({error}); run {get_install_command('onnxruntime')}")
    version, *providers = completed.stdout.splitlines()[-1].split()
    return Installation(version, has_gpu_build=CUDA_PROVIDER in providers)


def get_gpu_install_hint() -> str:
    """Return how to enable the CUDA provider. The CPU and GPU packages overwrite each other's files."""
    if probe_installation().has_gpu_build:
        return "check that its CUDA and cuDNN libraries are installed"
    if is_installed("onnxruntime-gpu"):
        command = format_pip_command("--force-reinstall", "--no-deps", "onnxruntime-gpu")
        return f"the CPU package has overwritten it, so run {command}"
    return f"run {get_install_command('onnxruntime-gpu')}"


class BackendRunner(Runner):
    profiler = "ONNX Runtime's profiler"
    is_portable = True

    def __init__(
        self, path: Path, recipe: BuildConfig, graph: EngineSignature, gpu_index: int, threads: int | None
    ) -> None:
        super().__init__(recipe, graph, gpu_index)
        self._path = path
        # By default, ONNX Runtime counts all of the machine's cores and pins a thread to each.
        self._threads = threads or len(os.sched_getaffinity(0))
        self._create_session()

    def execute(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def has_layers_in(self, precision: str) -> bool:
        return precision in self._session.get_modelmeta().custom_metadata_map.get(PRECISIONS_KEY, "")

    def profile_layers(self) -> dict[str, float]:
        """Profile each node. On a GPU, its time is that of enqueueing its kernels, including stalls on a full queue."""
        with tempfile.TemporaryDirectory() as directory:
            self._create_session(profile_prefix=f"{directory}/trace")
            try:
                for _ in range(2):  # the first run allocates
                    self.execute()
                events = json.loads(Path(self._session.end_profiling()).read_bytes())
            finally:
                self._create_session()
        return parse_node_times(events)

    def _create_session(self, profile_prefix: str | None = None) -> None:
        onnxruntime = import_optional("onnxruntime")
        options = onnxruntime.SessionOptions()
        if profile_prefix:
            options.enable_profiling = True
            options.profile_file_prefix = profile_prefix
        self._session: Any = None  # free the previous session first
        self._binding: Any = None
        device = self.device
        provider: tuple[str, dict[str, Any]] = "CPUExecutionProvider", {}
        if isinstance(device, CudaDevice):
            onnxruntime.preload_dlls()
            stream = str(device.stream.ptr)
            provider = CUDA_PROVIDER, {"device_id": device.index, "user_compute_stream": stream, "use_tf32": 0}
        options.intra_op_num_threads = self._threads
        options.log_severity_level = LOG_SEVERITY_ERROR
        options.enable_mem_pattern = False  # it would slow the second run, and nearly double the memory
        options.enable_mem_reuse = False  # its allocation plan holds large tensors long after their last use
        model = self._path.read_bytes()  # it cannot open a path that is not UTF-8
        errors = onnxruntime.capi.onnxruntime_pybind11_state
        try:
            self._session = onnxruntime.InferenceSession(model, options, [provider], enable_fallback=False)
        except (errors.NotImplemented, errors.InvalidGraph) as error:  # its message has the op and the node's name
            raise BackendError(f"ONNX Runtime cannot run {self._path.name}: {error}") from error
        if provider[0] not in self._session.get_providers():
            hint = f"{get_gpu_install_hint()}, or {format_rebuild_hint(self._path.parent)}"
            raise BackendError(f"ONNX Runtime cannot use the GPU; {hint}")

        self._binding = self._session.io_binding()
        for bind, buffers in ((self._binding.bind_input, self.inputs), (self._binding.bind_output, self.outputs)):
            for name, buffer in buffers.items():
                if isinstance(device, CudaDevice):
                    bind(name, "cuda", device.index, np.float32, buffer.shape, buffer.data.ptr)
                else:
                    bind(name, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)


def parse_node_times(events: list[dict[str, Any]]) -> dict[str, float]:
    """Return each node's milliseconds in the last run of the profiler trace `events`."""
    run_starts = [event["ts"] for event in events if event["name"] == "model_run"]
    if not run_starts:
        raise BackendError("this graph overflows ONNX Runtime's profiler; profile a bundle with a smaller --tile")
    nodes = [event for event in events if event["cat"] == "Node" and event["name"].endswith(NODE_SUFFIX)]
    times = {}
    busy_until = max(run_starts)
    for node in sorted(nodes, key=lambda node: (node["ts"], -node["dur"])):
        if node["ts"] >= busy_until:  # a Loop node's time already includes its body
            times[f"{node['name'].removesuffix(NODE_SUFFIX)} ({node['args']['op_name']})"] = node["dur"] / 1000
            busy_until = node["ts"] + node["dur"]
    return times
