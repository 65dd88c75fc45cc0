"""Exports and checks ONNX graphs with plugin nodes, without TensorRT."""

import onnx
import onnxruntime
import torch
from onnx import helper

from export.onnx_graph import export_onnx
from export.target import Target
from plugins.adapter.onnx_node import PluginNodeLowering
from tests.support.kernels import run_guarded


def export_with_plugins(model, network, dtype, graph, path):
    nodes = PluginNodeLowering()
    export_onnx(model.fuse(network, Target(dtype, nodes, 132)), graph, path)
    return onnx.load(path), nodes.plugins


def run_node_by_node(onnx_model, plugins, inputs):
    """Run `onnx_model` on `inputs`: a plugin node as its Triton kernel in `plugins`, any other in ONNX Runtime."""
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx_model.graph.initializer} | inputs
    for node in onnx_model.graph.node:
        feeds = {name: values[name] for name in node.input if name}
        if node.domain:
            plugin, node_inputs = plugins[node.op_type], (torch.tensor(values[name]) for name in node.input)
            tensors = [spec and next(node_inputs) for spec in plugin.inputs]
            # DHWC8 tensors are channels-last in memory.
            is_dhwc = plugin.launch.is_feature_map
            tensors = [t.movedim(1, -1) if s and is_dhwc(s) else t for t, s in zip(tensors, plugin.inputs, strict=True)]
            assert plugin.op.specialize(*tensors, **plugin.options).name == node.op_type
            assert next(node_inputs, None) is None
            outputs = zip(run_guarded(plugin.op, *tensors, **plugin.options), plugin.output_specs, strict=True)
            results = [(t.movedim(-1, 1) if is_dhwc(spec) else t).contiguous().numpy() for t, spec in outputs]
        else:
            input_infos = [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
                for name, value in feeds.items()
            ]
            output_infos = list(map(helper.make_empty_tensor_value_info, node.output))
            graph = helper.make_graph([node], "node", input_infos, output_infos)
            model = helper.make_model(graph, opset_imports=onnx_model.opset_import, ir_version=onnx_model.ir_version)
            results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
        values.update(zip(node.output, results, strict=True))
    return {output.name: values[output.name] for output in onnx_model.graph.output}


def remove_plugin_nodes(onnx_model):
    """Return the subgraph of `onnx_model` that TensorRT builds. Plugin inputs become outputs, and vice versa."""
    graph = onnx_model.graph
    value_infos = {value.name: value for value in [*graph.value_info, *graph.output]}
    standard_nodes = [node for node in graph.node if not node.domain]
    produced = {name for node in standard_nodes for name in node.output}
    consumed = {name for node in standard_nodes for name in node.input}
    plugins = [node for node in graph.node if node.domain]
    inputs = [value for value in graph.input if value.name in consumed]
    inputs += [value_infos[name] for node in plugins for name in node.output if name in consumed]
    required = {name for node in plugins for name in node.input} | {output.name for output in graph.output}
    weights = [tensor for tensor in graph.initializer if tensor.name in consumed]
    outputs = [value_infos[name] for name in sorted(required & produced)]
    subgraph = helper.make_graph(standard_nodes, "subgraph", inputs, outputs, weights)
    return helper.make_model(subgraph, opset_imports=onnx_model.opset_import, ir_version=onnx_model.ir_version)
