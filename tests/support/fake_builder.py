"""A fake TensorRT builder for a build's subprocesses, which can inject the failures that a real build may have.

Its plans run on the software GPU. It verifies nothing about TensorRT itself.
"""

import os
from dataclasses import replace
from unittest import mock

import onnx

from export.builders import tensorrt as builder
from plugins.adapter.compiled_kernel import read_compiled_kernels
from runtime import BackendError
from tests.support.software_gpu import plans, tensorrt

REGISTER_PLUGINS = builder.register_plugins
FAULT_NAMES = {"crash", "builder error", "no INT8", "wrong output", "no capture"}


def call_with_faults(faults, function, *arguments):
    """Call `function` with the fake builder. `faults` maps values of `--plugins` to members of `FAULT_NAMES`."""
    assert set(faults.values()) <= FAULT_NAMES, faults
    registered = {}

    def register_plugins(strategy, kernels_file):
        registered["fault"] = faults.get(strategy.plugins)
        registered["plugins"] = read_compiled_kernels(kernels_file) if strategy.has_kernels else []
        if strategy == builder.NATIVE_LIBRARY:  # load the real library; its nodes contain their PTX
            REGISTER_PLUGINS(strategy, kernels_file)
            registered["plugins"] = []

    def build_plan(graph_file, library, *, timing_cache):
        fault, model = registered["fault"], onnx.load(graph_file)
        if fault == "crash":
            os.abort()
        has_int8 = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
        if fault == "builder error" or (fault == "no INT8" and has_int8):
            print("[E] no implementation for a node")
            raise BackendError("TensorRT could not build a plan")
        plugins = registered["plugins"]
        if fault == "wrong output":
            plugins = [replace(plugin, grid=(1, 1, 1)) for plugin in plugins]
        timing_cache.with_name("timing.cache.lock").touch()  # as Polygraphy does
        with timing_cache.open("a") as cache:
            cache.write("a build\n")
        return plans.serialize_plan(model, plugins, capturable=fault != "no capture")

    with (
        tensorrt.install_fake_tensorrt(),
        mock.patch.multiple(builder, register_plugins=register_plugins, build_plan=build_plan),
    ):
        return function(*arguments)
