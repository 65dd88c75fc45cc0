"""AOT and IPluginV3 plugins in NVIDIA's real bindings and registry, called through TensorRT's C++ interfaces.

TENSORRT_INCLUDE is the directory of TensorRT's headers, which no wheel contains: `include/` of NVIDIA/TensorRT, at the
bindings' release. Registration must not import PyTorch or Triton, because a target machine has neither.
"""

import json
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from plugins.adapter import aot_plugin
from plugins.adapter.compiled_kernel import read_compiled_kernels, write_compiled_kernels
from tests.support.plugin_host import PluginCallError, PythonPluginHost, get_tensor_types

pytestmark = pytest.mark.bindings


def read_plugin_nodes(directory):
    """Return the (dtype, shape) of each plugin node's inputs and outputs in the graphs in `directory`, by op type."""
    nodes = {}
    for path in directory.glob("*.onnx"):
        graph = onnx.load(path).graph
        tensor_types = get_tensor_types(graph)
        for node in graph.node:
            if node.domain:
                nodes[node.op_type] = (
                    [tensor_types[name] for name in node.input],
                    [tensor_types[name] for name in node.output],
                )
    return nodes


def check_tensors(reported, kernel, inputs, outputs):
    assert [(dtype, shape) for dtype, _, shape in reported] == inputs + outputs
    assert [layout for _, layout, _ in reported] == [operand.format for operand in kernel.operands]


def build_aot_plugins(host_library, directory, nodes):
    import tensorrt as trt

    kernels = {kernel.entry: kernel for kernel in read_compiled_kernels(directory / "plugins.json")}
    if not aot_plugin.is_supported(trt.__version__):
        with pytest.raises(RuntimeError, match=r"need TensorRT 10\.15"):
            aot_plugin.register_plugin(next(iter(kernels.values())))
        return None

    host = PythonPluginHost(host_library)
    for kernel in [*kernels.values()] * 2:  # a build registers them again for its random-weight test network
        aot_plugin.register_plugin(kernel)
    formats = set()
    for name, (inputs, outputs) in nodes.items():
        kernel = kernels[name]
        built = host.build_ahead_of_time(name, inputs)
        check_tensors(built["tensors"], kernel, inputs, outputs)
        assert built["launch"] == [*kernel.grid, kernel.threads, 1, 1, kernel.shared_bytes]
        assert (built["entry"], built["ptx"]) == (name, kernel.ptx)
        formats |= {layout for _, layout, _ in built["tensors"]}
    assert not {"torch", "triton"} & set(sys.modules)
    return formats


def test_aot_plugins_report_tensors_and_launch(run_with_bindings, host_library, plugin_graphs):
    formats = run_with_bindings(build_aot_plugins, host_library, plugin_graphs, read_plugin_nodes(plugin_graphs))
    if formats is None:
        pytest.skip("these bindings are too old for ahead-of-time plugins, and were rejected")
    assert formats == {"LINEAR", "DHWC8"}


def build_and_load_v3_plugins(host_library, directory, nodes):
    from runtime.backends import tensorrt_plugin

    host = PythonPluginHost(host_library)
    kernels = {kernel.entry: kernel for kernel in read_compiled_kernels(directory / "plugins.json")}
    tensorrt_plugin.register_plugin_creators(directory / "plugins.json")
    formats = set()
    for name, (inputs, outputs) in nodes.items():
        built = host.build_v3(name, inputs)
        check_tensors(built["tensors"], kernels[name], inputs, outputs)
        host.load_v3(name, built, len(inputs))
        ((field_name, field_type, checksum),) = built["fields"]
        with pytest.raises(PluginCallError):
            host.load_v3(name, built | {"fields": [(field_name, field_type, checksum[::-1])]}, len(inputs))
        formats |= {layout for _, layout, _ in built["tensors"]}
    assert not {"torch", "triton"} & set(sys.modules)
    return formats


@pytest.mark.gpu
def test_v3_plugins_build_and_load(run_with_bindings, host_library, plugin_graphs):
    formats = run_with_bindings(
        build_and_load_v3_plugins, host_library, plugin_graphs, read_plugin_nodes(plugin_graphs)
    )
    assert formats == {"LINEAR", "DHWC8"}


def list_registered_creators(plugin_type, kernels_file):
    import tensorrt as trt

    from runtime.backends import tensorrt_plugin

    if plugin_type == "v3":
        tensorrt_plugin.register_plugin_creators(kernels_file)
    elif aot_plugin.is_supported(trt.__version__):
        for kernel in read_compiled_kernels(kernels_file):
            aot_plugin.register_plugin(kernel)
    else:
        return None
    return {creator.name for creator in trt.get_plugin_registry().all_creators}


@pytest.mark.parametrize("plugin_type", ["v3", "aot"])
def test_registry_lists_every_node(run_with_bindings, plugin_graphs, plugin_type):
    """This needs no headers, so NVIDIA's validation of the callbacks runs wherever the bindings are installed."""
    creator_names = run_with_bindings(list_registered_creators, plugin_type, plugin_graphs / "plugins.json")
    if creator_names is None:
        pytest.skip("these bindings are too old for ahead-of-time plugins")
    assert set() < set(read_plugin_nodes(plugin_graphs)) <= creator_names


def measure_enqueue_errors(host_library, directory):
    """Return the maximum errors of `overlap_add` against its reference: enqueued, and replayed from a CUDA graph."""
    import cupy
    import torch

    from plugins.adapter.ptx import compile_ptx
    from plugins.upsample import overlap_add
    from runtime.backends import tensorrt_plugin

    torch.manual_seed(0)
    operands = torch.randn(1, 2, 2, 5, 7, 16), torch.rand(1, 2, 2, 5, 7)
    (expected,) = overlap_add.reference(*operands, scale=2)
    kernel = compile_ptx(overlap_add.specialize(*operands, scale=2))
    inputs = [("float32", operand.shape) for operand in operands]

    host = PythonPluginHost(host_library)
    write_compiled_kernels([kernel], directory / "plugins.json")
    tensorrt_plugin.register_plugin_creators(directory / "plugins.json")
    built = host.build_v3(kernel.entry, inputs)
    # Another bundle's plugin of the same name must not replace it.
    write_compiled_kernels([replace(kernel, ptx="not PTX")], directory / "other.json")
    tensorrt_plugin.register_plugin_creators(directory / "other.json")
    enqueue = host.load_v3(kernel.entry, built, len(inputs))

    def measure_error(run):
        output.fill(np.nan)
        run()
        return float(np.abs(output.get() - expected.numpy()).max())

    with cupy.cuda.Stream(non_blocking=True) as stream:
        output = cupy.empty(tuple(expected.shape), np.float32)
        tensors = [*(cupy.asarray(operand.numpy()) for operand in operands), output]
        addresses = [tensor.data.ptr for tensor in tensors]
        enqueued = measure_error(lambda: enqueue(addresses, stream.ptr))
        stream.begin_capture()
        enqueue(addresses, stream.ptr)
        graph = stream.end_capture()
        return enqueued, measure_error(graph.launch)


@pytest.mark.gpu
def test_enqueue_and_cuda_graph_replay_match_reference(run_with_bindings, host_library, tmp_path):
    enqueued, replayed = run_with_bindings(measure_enqueue_errors, host_library, tmp_path)
    assert enqueued < 1e-5 and replayed < 1e-5


def count_module_loads_before_enqueue(kernels_file):
    from runtime.backends import tensorrt_plugin
    from tests.support.software_gpu import gpu

    v3_plugin = tensorrt_plugin.PtxPlugin(json.loads(kernels_file.read_bytes())[0])
    v3_plugin.on_shape_change([], [])
    return [call.name for call in gpu.calls].count("cuModuleLoadData")


def test_module_is_loaded_before_the_first_enqueue(software_gpu, run_with_bindings, plugin_graphs):
    """TensorRT may capture the first enqueue while it times tactics."""
    assert run_with_bindings(count_module_loads_before_enqueue, plugin_graphs / "plugins.json") == 1
