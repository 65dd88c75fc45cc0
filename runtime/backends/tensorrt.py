"""The TensorRT and TensorRT-RTX backend. It replays a plan as a CUDA graph if it can: plugins are slow to enqueue."""

import ctypes
import functools
import json
import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..device import CudaDevice, capture_lock
from ..environment import import_optional
from ..errors import BackendError
from ..manifest import BuildConfig, EngineSignature, format_rebuild_hint
from .base import PROFILED_GPU_RUNS, Latency, Runner

log = logging.getLogger("lftrt")

RTX = "tensorrt_rtx"
PYTHON_PLUGINS = "python"  # the plugin mode in which this process implements the plugins
PLUGINS_FILE = "engine_plugins.json"  # the PTX and launch configurations that the bundle's plan was built with
NATIVE_PLUGINS = "native"  # the plugin mode in which a C++ library implements them
NATIVE_PLUGIN_NAME = "LftrtKernel"
PLUGIN_LIBRARY_FILE = "liblftrt_plugins.so"
INSPECTOR_TYPES = {"fp32": "float|fp32", "fp16": "half|fp16", "int8": "int8"}  # the names vary with the version


@functools.cache
def get_logger(library: str) -> Any:
    """Return the logger of `library`. TensorRT keeps a process's first logger, which must outlive every engine."""
    trt = import_optional(library)
    return trt.Logger(trt.Logger.WARNING)


def load_plugin_library(path: Path) -> None:
    """Register the native plugin from the library at `path`, unless another bundle's library has registered it."""
    registry = import_optional("tensorrt").get_plugin_registry()

    def is_registered() -> bool:
        return any(creator.name == NATIVE_PLUGIN_NAME for creator in registry.all_creators or ())

    if not is_registered():
        try:
            ctypes.CDLL(str(path.absolute()))
        except OSError as error:
            raise BackendError(f"{path} cannot be loaded ({error}); {format_rebuild_hint(path.parent)}") from error
        _check_success(is_registered(), f"register the plugin in {path}")


class BackendRunner(Runner):
    device: CudaDevice
    profiler = "TensorRT's IProfiler"

    def __init__(
        self, path: Path, recipe: BuildConfig, graph: EngineSignature, gpu_index: int, threads: int | None
    ) -> None:
        super().__init__(recipe, graph, gpu_index)
        self._library = recipe.library
        if recipe.plugins == PYTHON_PLUGINS:
            from .tensorrt_plugin import register_plugin_creators

            register_plugin_creators(path.with_name(PLUGINS_FILE))
        elif recipe.plugins == NATIVE_PLUGINS:
            load_plugin_library(path.with_name(PLUGIN_LIBRARY_FILE))
        with self.device.use_compute_stream():
            self._runtime = import_optional(recipe.library).Runtime(get_logger(recipe.library))
            self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            _check_success(self._engine is not None, f"load {path}")
            self._context = self._create_context()
            try:
                self._launch = self._create_launcher(self._context)
            except _CaptureError as error:
                self.capture_failure = str(error)
        if self.capture_failure:
            log.warning("This plan runs without a CUDA graph, which is slower: %s", self.capture_failure)
            with self.device.use_compute_stream():
                del self._context  # an aborted capture leaves it in an undefined state
                self._context = self._create_context()
                self._launch = self._create_launcher(self._context)

    @staticmethod
    def get_auxiliary_files(plugins: str) -> list[str]:
        return {PYTHON_PLUGINS: [PLUGINS_FILE], NATIVE_PLUGINS: [PLUGIN_LIBRARY_FILE]}.get(plugins, [])

    @staticmethod
    def get_trtexec_incompatibility(recipe: BuildConfig) -> str | None:
        if recipe.library == RTX:
            return "trtexec cannot load a TensorRT-RTX plan"
        if recipe.plugins == PYTHON_PLUGINS:
            return "trtexec cannot load a plan built with --plugins python"
        return None

    def execute(self) -> None:
        self._launch()

    def measure_latency_without_cuda_graph(self, seconds: float, min_iterations: int) -> Latency | None:
        """Measure with plain enqueues. The difference from `measure_latency` is the launch and plugin overhead."""
        if self.capture_failure:
            return None
        launch = functools.partial(_enqueue, self._context, self.device.stream)
        return self._time_launches(launch, seconds, min_iterations)

    def profile_layers(self) -> dict[str, float]:
        times = defaultdict[str, list[float]](list)

        class Recorder(import_optional(self._library).IProfiler):  # type: ignore[misc]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times[layer_name].append(ms)

        recorder = Recorder()
        context = self._create_context()  # a profiler cannot be detached from its context
        context.profiler = recorder
        context.enqueue_emits_profile = False
        launch = self._create_launcher(context)
        for _ in range(PROFILED_GPU_RUNS):
            launch()
            self.device.synchronize()
            _check_success(context.report_to_profiler(), "time the plan's layers")
        return {name: statistics.median(runs) for name, runs in times.items()}

    def map_layers_to_onnx_nodes(self, layer_times: dict[str, float]) -> dict[str, float]:
        return group_times_by_onnx_nodes(layer_times, self._inspect_engine())

    def has_layers_in(self, precision: str) -> bool:
        return bool(re.search(INSPECTOR_TYPES[precision], self._inspect_engine(), re.IGNORECASE))

    def _inspect_engine(self) -> str:
        """Return the engine inspector's JSON description of the built layers, with their data types."""
        json_format = import_optional(self._library).LayerInformationFormat.JSON
        return str(self._engine.create_engine_inspector().get_engine_information(json_format))

    def _create_context(self) -> Any:
        context = self._engine.create_execution_context()
        _check_success(context is not None, "allocate an execution context")
        for name, buffer in (self.inputs | self.outputs).items():
            _check_success(context.set_tensor_address(name, buffer.data.ptr), f"bind '{name}'")
        return context

    def _create_launcher(self, context: Any) -> Callable[[], None]:
        """Return a function that runs `context` once: a CUDA graph launch, unless a capture has already failed."""
        stream = self.device.stream
        _enqueue(context, stream)  # the first run loads kernels and allocates, which a capture does not allow
        stream.synchronize()
        if self.capture_failure:
            return functools.partial(_enqueue, context, stream)
        if self._library == RTX and not context.is_stream_capturable(stream.ptr):
            raise _CaptureError("TensorRT-RTX reports that the plan cannot be captured")
        with capture_lock:
            return functools.partial(_capture_graph(context, stream).launch, stream)


def group_times_by_onnx_nodes(layer_times: dict[str, float], inspector_json: str) -> dict[str, float]:
    """Key `layer_times` by the ONNX nodes that the inspector lists for fused layers such as `__myl_AddMul_myl0_3`."""
    nodes_by_layer = {
        layer["Name"]: dict.fromkeys(re.findall(r"\[ONNX Layer: ([^\]]+)\]", layer.get("Metadata", "")))
        for layer in json.loads(inspector_json)["Layers"]
    }
    grouped_times = defaultdict[str, float](float)
    for name, milliseconds in layer_times.items():
        grouped_times[" + ".join(nodes_by_layer.get(name) or [name])] += milliseconds
    return grouped_times


class _CaptureError(BackendError):
    """A plan that runs, but not under stream capture: one with loops, for example."""


def _capture_graph(context: Any, stream: Any) -> Any:
    stream.begin_capture()
    try:
        is_enqueued = context.execute_async_v3(stream.ptr)
    finally:
        try:
            graph = stream.end_capture()
        except RuntimeError as error:  # a CUDA error, and only a consequence of the call that TensorRT has logged
            raise _CaptureError(f"TensorRT made a call that a capture does not allow ({error})") from error
    if not is_enqueued:
        raise _CaptureError("TensorRT failed to enqueue the plan under stream capture")
    return graph


def _enqueue(context: Any, stream: Any) -> None:
    _check_success(context.execute_async_v3(stream.ptr), "run the plan")


def _check_success(success: bool, action: str) -> None:
    if not success:
        raise BackendError(f"TensorRT could not {action}; see its log above")
