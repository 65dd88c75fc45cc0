"""IPluginV3 plugins that launch the kernels' PTX from Python: `--plugins python`.

The PTX stays in the bundle's file of plugin descriptions, and the plan stores only a checksum of each: under NumPy 2,
the bindings before 10.16 misread any plugin field that is longer than one number.
"""

import functools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt

from ..device import PtxKernel, wrap_external_stream
from ..environment import import_optional
from ..errors import BackendError, BundleError

NAMESPACE = "lftrt"
VERSION = "1"
CHECKSUM_FIELD = "checksum"

KernelDescription = dict[str, Any]  # as `plugins.adapter.compiled_kernel` writes it


def register_plugin_creators(descriptions_file: Path) -> None:
    """Register the plugins in `descriptions_file`. Call it before parsing a graph or loading a plan with them."""
    for description in json.loads(descriptions_file.read_bytes()):
        _register_creator(description["entry"]).add_description(description)


class PtxPlugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    def __init__(self, description: KernelDescription) -> None:
        for interface in PtxPlugin.__bases__:
            interface.__init__(self)
        self.plugin_name = description["entry"]
        self.plugin_namespace = NAMESPACE
        self.plugin_version = VERSION
        self.num_outputs = len(description["outputs"])
        self._description = description
        # TensorRT reads the field through raw pointers after the call has returned, so the plugin keeps it alive.
        self._checksum = np.array([_compute_checksum(description)], np.int32)
        self._field = trt.PluginField(CHECKSUM_FIELD, self._checksum, trt.PluginFieldType.INT32)
        self._fields = trt.PluginFieldCollection([self._field])

    def get_capability_interface(self, capability: Any) -> "PtxPlugin":
        return self

    def clone(self) -> "PtxPlugin":
        return PtxPlugin(self._description)

    def attach_to_context(self, context: Any) -> "PtxPlugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return self._fields

    def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
        return [getattr(trt, output["dtype"]) for output in self._description["outputs"]]

    def get_output_shapes(self, inputs: list[Any], shape_inputs: list[Any], expressions: Any) -> list[Any]:
        shapes = (output["shape"] for output in self._description["outputs"])
        return [trt.DimsExprs([expressions.constant(size) for size in shape]) for shape in shapes]

    def supports_format_combination(self, position: int, tensors: list[Any], num_inputs: int) -> bool:
        expected = [*self._description["inputs"], *self._description["outputs"]][position]
        actual = tensors[position].desc
        return bool(actual.type == getattr(trt, expected["dtype"]) and actual.format.name == expected["format"])

    def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
        """Shapes are static, so there is nothing to configure."""

    def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
        """Load the module now: TensorRT may capture the first `enqueue` while it times tactics."""
        self._load_kernel()

    def set_tactic(self, tactic: int) -> None:
        """There is only the default tactic, but TensorRT sets that one too."""

    def enqueue(
        self,
        input_descs: list[Any],
        output_descs: list[Any],
        inputs: list[int],
        outputs: list[int],
        workspace: int,
        stream: int,
    ) -> None:
        self._load_kernel().launch([*inputs, *outputs], wrap_external_stream(stream))

    def _load_kernel(self) -> PtxKernel:
        description = self._description
        launch_config = tuple(description["grid"]), description["threads"], description["shared_bytes"]
        gpu_index = import_optional("cupy").cuda.runtime.getDevice()
        return _load_cached_kernel(gpu_index, description["ptx"], description["entry"], *launch_config)


class PtxPluginCreator(trt.IPluginCreatorV3One):
    """Creates the plugins of one name. Two bundles may use that name for different PTX, as for different GPUs."""

    def __init__(self, name: str) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name = name
        self.plugin_namespace = NAMESPACE
        self.plugin_version = VERSION
        self.field_names = trt.PluginFieldCollection([])
        self._descriptions_by_checksum: dict[int, KernelDescription] = {}

    def add_description(self, description: KernelDescription) -> None:
        """Store `description`. A new plan uses the latest one, and a serialized plan the one that it was built with."""
        self._latest_description = description
        self._descriptions_by_checksum[_compute_checksum(description)] = description

    def create_plugin(self, name: str, fields: Any, phase: Any) -> PtxPlugin:
        checksums = [int(field.data[0]) for field in fields or () if field.name == CHECKSUM_FIELD]
        if not checksums:
            return PtxPlugin(self._latest_description)
        if checksums[0] not in self._descriptions_by_checksum:
            raise BundleError(f"the plan's checksum of {self.name} matches no plugin in the bundle; run lftrt rebuild")
        return PtxPlugin(self._descriptions_by_checksum[checksums[0]])


@functools.cache
def _register_creator(name: str) -> PtxPluginCreator:
    """Register the creator for `name` once. It is never freed, because TensorRT's registry holds a pointer to it."""
    creator = PtxPluginCreator(name)
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise BackendError(f"TensorRT already has another creator for {name}; use one process for each plugin mode")
    return creator


@functools.cache
def _load_cached_kernel(gpu_index: int, *arguments: Any) -> PtxKernel:
    """Load a kernel once per `gpu_index`. It is never freed, because CUDA graphs hold pointers to its function."""
    return PtxKernel(*arguments)


def _compute_checksum(description: KernelDescription) -> int:
    """Return a CRC of `description` that fits an INT32 plugin field."""
    return zlib.crc32(json.dumps(description, sort_keys=True).encode()) % 2**31
