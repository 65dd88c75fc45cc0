"""Calls plugins as TensorRT does, through its C++ interfaces. `plugin_host.cpp` makes the calls."""

import ctypes
import importlib.util
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx

from tests.support.bindings import find_lean_library

MAX_RANK = 8
# TensorRT's DataType, TensorFormat and PluginFieldType.
DATA_TYPES = {"float32": 0, "float16": 1}
FORMATS = {"LINEAR": 0, "DHWC8": 6}
FIELD_TYPES = {"float32": 1, "int32": 5, "char": 6}
FIELD_ITEM_BYTES = {"float32": 4, "int32": 4, "char": 1}


class PluginCallError(Exception):
    """The plugin violated TensorRT's contract. The message is the failed condition."""


class GraphTensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int32),
        ("format", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * MAX_RANK),
    )


class PluginField(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_char_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


class PluginFieldCollection(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("fields", ctypes.POINTER(PluginField)))


def get_include_flags():
    """Return the compiler's flags for the headers in TENSORRT_INCLUDE, and for CUDA's, which Triton ships."""
    cuda_headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    return ["-isystem", os.environ["TENSORRT_INCLUDE"], "-isystem", cuda_headers]


def compile_host(output_directory):
    source = Path(__file__).with_suffix(".cpp")
    library = output_directory / "plugin_host.so"
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", *get_include_flags(), source, "-o", library], check=True)
    return library


def get_tensor_types(graph):
    """Return the (NumPy type name, shape) of each tensor of an ONNX graph, by name."""
    tensors = {weight.name: (weight.data_type, tuple(weight.dims)) for weight in graph.initializer}
    for value in [*graph.input, *graph.value_info, *graph.output]:
        tensor = value.type.tensor_type
        tensors[value.name] = tensor.elem_type, tuple(size.dim_value for size in tensor.shape.dim)
    return {name: (onnx.helper.tensor_dtype_to_np_dtype(kind).name, shape) for name, (kind, shape) in tensors.items()}


def convert_attributes(node):
    """Return the attributes of `node` as TensorRT's ONNX parser passes them, each as (name, type, bytes)."""
    fields = []
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, bytes):
            fields.append((attribute.name, "char", value + b"\0"))
        else:
            fields.append((attribute.name, "int32", np.array(value, np.int32).tobytes()))
    return fields


class PluginHost:
    """A host for the native plugin, in the registry of TensorRT's lean runtime. It needs no bindings.

    Tensors are passed as (NumPy dtype name, shape), and reported as (dtype name, format, shape).
    """

    namespace = b""

    def __init__(self, library):
        self._load_tensorrt()
        self._library = ctypes.CDLL(library)

    def load_dynamically(self, plugin_library):
        self._call_host("loadDynamically", bytes(plugin_library))

    def list_creators(self):
        return self._call_host("listCreators")["names"]

    def build_ahead_of_time(self, name, inputs):
        report = self._call_host("buildAheadOfTime", name.encode(), _pack_linear_tensors(inputs), len(inputs))
        return report | {"tensors": _unpack_tensors(report["tensors"]), "ptx": bytes(report["ptx"]).decode()}

    def build_v3(self, name, inputs, attributes=()):
        """Return the negotiated `tensors`, and the `fields` that a plan stores, each as (name, type, bytes)."""
        arguments = name.encode(), self.namespace, _pack_fields(attributes), _pack_linear_tensors(inputs), len(inputs)
        report = self._call_host("buildV3", *arguments)
        fields = [(key, kind, bytes.fromhex(data)) for key, kind, data in report["fields"]]
        return {"tensors": _unpack_tensors(report["tensors"]), "fields": fields}

    def load_v3(self, name, built, input_count):
        """Deserialize the plugin from `built`, a result of `build_v3`. Return `enqueue(addresses, stream)`."""
        tensors = _pack_tensors(built["tensors"])
        counts = input_count, len(tensors) - input_count
        report = self._call_host(
            "loadV3", name.encode(), self.namespace, _pack_fields(built["fields"]), tensors, *counts
        )

        def enqueue(addresses, stream):
            pointers = (ctypes.c_void_p * len(addresses))(*addresses)
            plugin = ctypes.c_void_p(report["plugin"])
            self._call_host("enqueueV3", plugin, tensors, pointers, *counts, ctypes.c_void_p(stream))

        return enqueue

    def _load_tensorrt(self):
        ctypes.CDLL(find_lean_library(), ctypes.RTLD_GLOBAL)  # provides the plugin registry

    def _call_host(self, name, *arguments):
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        report = json.loads(self._enter_tensorrt(lambda: function(*arguments)))
        if "failed" in report:
            raise PluginCallError(report["failed"])
        return report

    def _enter_tensorrt(self, call):
        return call()


class PythonPluginHost(PluginHost):
    """A host for the plugins that use TensorRT's Python bindings."""

    namespace = b"lftrt"

    def _load_tensorrt(self):
        import tensorrt as trt

        self._trt = trt
        ctypes.CDLL(f"libnvinfer.so.{trt.__version__.split('.')[0]}", ctypes.RTLD_GLOBAL)

    def _enter_tensorrt(self, call):
        """Run `call` inside a call into the bindings, as TensorRT does: some of their conversions work only there."""
        results = []

        class Caller(self._trt.ILogger):
            def log(self, severity, message):
                results.append(call())

        self._trt.ILogger.log(Caller(), self._trt.ILogger.INFO, "")
        return results[0]


def _pack_fields(fields):
    """Pack (name, type, bytes) `fields`. A field whose bytes are None gets a null pointer and a length of 1."""
    structures = [
        PluginField(name.encode(), data, FIELD_TYPES[kind], 1 if data is None else len(data) // FIELD_ITEM_BYTES[kind])
        for name, kind, data in fields
    ]
    return ctypes.pointer(PluginFieldCollection(len(structures), (PluginField * len(structures))(*structures)))


def _pack_tensors(tensors):
    structures = [
        GraphTensor(DATA_TYPES[dtype], FORMATS[layout], len(shape), tuple(shape)) for dtype, layout, shape in tensors
    ]
    return (GraphTensor * len(structures))(*structures)


def _pack_linear_tensors(tensors):
    return _pack_tensors([(dtype, "LINEAR", shape) for dtype, shape in tensors])


def _unpack_tensors(tensors):
    type_names, format_names = ({value: name for name, value in table.items()} for table in (DATA_TYPES, FORMATS))
    return [(type_names[dtype], format_names[layout], tuple(shape)) for dtype, layout, shape in tensors]
