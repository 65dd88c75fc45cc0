"""The fake TensorRT's plans: ONNX graphs that embed their plugins' PTX, as a real plan does.

A plugin node is one launch of its PTX. ONNX Runtime replaces TensorRT's built-in layers, on the same stream.
"""

import json
import math
from collections import defaultdict
from dataclasses import asdict, dataclass, replace

import numpy as np
import onnx
from onnx import helper

from runtime.gpu import find_gpu
from runtime.manifest import Manifest, compute_sha256
from tests.support.plugin_host import get_tensor_types
from tests.support.software_gpu.machine import gpu
from tests.support.software_gpu.memory import POISON
from tests.support.software_gpu.native import NativeKernel

VERSION = "11.4.0+fake"
PLAN_FILE = "engine.plan"


def serialize_plan(model, kernels=(), capturable=True):
    """Embed `kernels` in `model`. Unless `capturable`, the plan synchronizes in enqueue, as TensorRT does for loops."""
    plan = onnx.ModelProto()
    plan.CopyFrom(model)
    by_entry = {kernel.entry: asdict(kernel) for kernel in kernels}
    helper.set_model_props(plan, {"plan": json.dumps({"kernels": by_entry, "capturable": capturable})})
    return plan.SerializeToString()


def write_gpu_bundle(cpu_bundle, directory, capturable=True):
    """Write a software GPU bundle to `directory`, from the standard-op graph of the ONNX Runtime `cpu_bundle`."""
    manifest = Manifest.read(cpu_bundle)
    model = onnx.load(cpu_bundle / manifest.graph.file)
    directory.mkdir()
    (directory / PLAN_FILE).write_bytes(serialize_plan(model, capturable=capturable))
    replace(convert_manifest(manifest), sha256={PLAN_FILE: compute_sha256(directory / PLAN_FILE)}).write(directory)
    return directory


def convert_manifest(manifest):
    versions = manifest.recipe.versions | {"tensorrt": VERSION}
    recipe = replace(manifest.recipe, backend="tensorrt", library="tensorrt", gpu=find_gpu(), versions=versions)
    return replace(manifest, recipe=recipe, graph=replace(manifest.graph, file=PLAN_FILE))


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_channels_last: bool = False  # DHWC8, whose channels are a multiple of 8 here

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.dtype.itemsize

    def get_view(self, address):
        if not self.is_channels_last:
            return gpu.memory.get_view(address, self.shape, self.dtype)
        batch, channels, *volume = self.shape
        return np.moveaxis(gpu.memory.get_view(address, (batch, *volume, channels), self.dtype), -1, 1)


class PtxKernel:
    """The PTX and launch configuration that an ahead-of-time plugin embeds in a plan."""

    def __init__(self, metadata):
        import cupy

        self.formats = [operand["format"] for operand in metadata["inputs"] + metadata["outputs"]]
        self._metadata = metadata
        module = cupy.cuda.Module()
        module.load(metadata["ptx"].encode())
        self._function = module.get_function(metadata["entry"])

    def launch(self, addresses, stream):
        from runtime.device import wrap_external_stream

        metadata = self._metadata
        grid, block = tuple(metadata["grid"]), (metadata["threads"], 1, 1)
        pointers = tuple(map(np.uint64, addresses))
        self._function(grid, block, pointers, metadata["shared_bytes"], wrap_external_stream(stream))


class PluginLayer:
    def __init__(self, node, tensors, kernel):
        self.name = node.name
        self.inputs = [tensors[name] for name in node.input]
        self.outputs = [tensors[name] for name in node.output]
        self._kernel = kernel

    def enqueue(self, addresses, stream):
        for output in self.outputs:  # TensorRT reuses their memory without clearing it
            gpu.enqueue(stream, lambda t=output: gpu.memory.get_view(addresses[t.name], t.nbytes).fill(POISON))
        self._kernel.launch([addresses[tensor.name] for tensor in self.inputs + self.outputs], stream)


class StandardLayer:
    """Nodes that ONNX Runtime runs. It computes FP16 in FP32, and rounds the outputs."""

    def __init__(self, name, model, tensors):
        import onnxruntime  # deferred: a test checks that a TensorRT build never imports it

        self.name = name
        self.inputs = [tensors[value.name] for value in model.graph.input]
        self.outputs = [tensors[value.name] for value in model.graph.output]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 3  # errors only
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def enqueue(self, addresses, stream):
        def run_session():
            feeds = {tensor.name: tensor.get_view(addresses[tensor.name]).copy() for tensor in self.inputs}
            for tensor, result in zip(self.outputs, self._session.run(None, feeds), strict=True):
                tensor.get_view(addresses[tensor.name])[...] = result

        gpu.enqueue(stream, run_session)


class Plan:
    def __init__(self, serialized):
        self._model = onnx.load_from_string(bytes(serialized))
        graph = self._model.graph
        stored = json.loads(self._model.metadata_props[0].value)
        self.synchronizes_stream = not stored["capturable"]
        self.io_names = {value.name for value in [*graph.input, *graph.output]}
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._tensors = {
            name: Tensor(name, shape, np.dtype(dtype)) for name, (dtype, shape) in get_tensor_types(graph).items()
        }
        kernels = {node.name: self._load_kernel(node, stored["kernels"]) for node in graph.node if node.domain}
        self.types = {tensor.dtype for tensor in self._tensors.values()}
        if kernels:
            self.layers = [self._create_layer(node, kernels) for node in graph.node]
        else:
            self.layers = [StandardLayer("network", self._model, self._tensors)]

    def allocate_tensors(self):
        """Return an allocation of exactly each tensor's size. A later tensor reuses it after its last consumer."""
        import cupy

        last_consumer = {tensor.name: layer for layer in self.layers for tensor in layer.inputs}
        memory, free_lists = {}, defaultdict(list)
        for name in self._weights.keys() & last_consumer.keys():
            tensor = self._tensors[name]
            memory[name] = cupy.cuda.Memory(tensor.nbytes)
            tensor.get_view(memory[name].ptr)[...] = onnx.numpy_helper.to_array(self._weights[name])
        persistent = self.io_names | self._weights.keys()
        for layer in self.layers:
            for tensor in layer.outputs:
                if tensor.name not in persistent:
                    free_list = free_lists[tensor.nbytes]
                    memory[tensor.name] = free_list.pop() if free_list else cupy.cuda.Memory(tensor.nbytes)
            for tensor in set(layer.inputs):
                if tensor.name not in persistent and last_consumer[tensor.name] is layer:
                    free_lists[tensor.nbytes].append(memory[tensor.name])
        return memory

    def _load_kernel(self, node, kernel_metadata):
        """Return the kernel of `node`, and set the formats of the node's tensors to those that it requires."""
        is_native = node.domain == "trt.plugins"
        kernel = NativeKernel(node, self._tensors) if is_native else PtxKernel(kernel_metadata[node.op_type])
        for name, layout in zip([*node.input, *node.output], kernel.formats, strict=True):
            if layout == "DHWC8":
                self._tensors[name] = replace(self._tensors[name], is_channels_last=True)
        return kernel

    def _create_layer(self, node, kernels):
        if node.domain:
            return PluginLayer(node, self._tensors, kernels[node.name])

        def make_value_info(name):
            tensor = self._tensors[name]
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)

        input_names = sorted(set(node.input) - {""})
        inputs = [make_value_info(name) for name in input_names if name not in self._weights]
        weights = [self._weights[name] for name in input_names if name in self._weights]
        graph = helper.make_graph([node], node.name, inputs, list(map(make_value_info, node.output)), weights)
        model = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        return StandardLayer(node.name, model, self._tensors)
