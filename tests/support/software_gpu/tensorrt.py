"""A fake of the part of the `tensorrt` module that runs a plan. It verifies nothing about TensorRT itself.

Its plans come from `plans.py`. Like TensorRT's, a context only enqueues its layers on the stream that it is given.
"""

import contextlib
import json
import sys
from types import SimpleNamespace

from tests.support.software_gpu import native, runtime_api
from tests.support.software_gpu.errors import CudaError
from tests.support.software_gpu.machine import gpu
from tests.support.software_gpu.plans import VERSION, Plan

__version__ = VERSION
PLACEHOLDER_MS = 1.0  # the time reported for every layer
TYPE_NAMES = {"float32": "Float", "float16": "Half", "int8": "Int8"}


@contextlib.contextmanager
def install_fake_tensorrt():
    """Make `import tensorrt` return this module, within the context."""
    sys.modules["tensorrt"] = sys.modules[__name__]
    try:
        yield
    finally:
        del sys.modules["tensorrt"]


class IPluginRegistry:
    """A view of the lean runtime's real registry."""

    @property
    def all_creators(self):
        return [SimpleNamespace(name=name) for name in native.load_host().list_creators()]


def get_plugin_registry():
    return IPluginRegistry()


class Logger:
    WARNING = 2

    def __init__(self, min_severity):
        self.min_severity = min_severity


class IProfiler:
    def report_layer_time(self, layer_name, ms):
        raise NotImplementedError


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        return ICudaEngine(Plan(serialized_engine))


class ICudaEngine:
    def __init__(self, plan):
        self._plan = plan

    def create_execution_context(self):
        return IExecutionContext(self._plan)

    def create_engine_inspector(self):
        return EngineInspector(self._plan)


class LayerInformationFormat:
    JSON = 1


class EngineInspector:
    def __init__(self, plan):
        self._plan = plan

    def get_engine_information(self, format):
        types = sorted(TYPE_NAMES.get(dtype.name, "Other") for dtype in self._plan.types)
        return json.dumps({"Layers": [{"Name": layer.name, "Types": types} for layer in self._plan.layers]})


class IExecutionContext:
    profiler = None
    enqueue_emits_profile = True

    def __init__(self, plan):
        self._plan = plan
        self._memory = plan.allocate_tensors()
        self._io_addresses = {}
        self._profiled_layers = []

    def set_tensor_address(self, name, memory):
        self._io_addresses[name] = memory
        return name in self._plan.io_names

    def execute_async_v3(self, stream_handle):
        if set(self._io_addresses) != self._plan.io_names:
            return False
        addresses = {name: memory.ptr for name, memory in self._memory.items()} | self._io_addresses
        try:
            with gpu.lock:
                if self._plan.synchronizes_stream:
                    runtime_api.cudaStreamSynchronize(stream_handle)
                for layer in self._plan.layers:
                    layer.enqueue(addresses, stream_handle)
                if self.profiler:
                    gpu.enqueue(stream_handle, self._record_run)
        except CudaError as error:
            print(f"[E] {error}", file=sys.stderr)  # TensorRT also logs errors instead of raising
            return False
        return True

    def report_to_profiler(self):
        """Report the last finished run that was enqueued or captured with a profiler set. Return False if none."""
        names, self._profiled_layers = self._profiled_layers, []
        for name in names:
            self.profiler.report_layer_time(name, PLACEHOLDER_MS)
        return bool(names)

    def _record_run(self):
        self._profiled_layers = [layer.name for layer in self._plan.layers]
