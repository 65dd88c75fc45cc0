"""A node of a user's ONNX file as a PyTorch function: ONNX Runtime executes it, and an export emits it unchanged."""

import base64
import functools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from plugins.adapter.compiled_kernel import NAMESPACE
from runtime.backends.onnxruntime import LOG_SEVERITY_ERROR
from runtime.environment import import_optional
from runtime.errors import BackendError

PLACEHOLDER = "OnnxNode"
FP16_TYPE = "tensor(float16)"

# The op type, the opset, a base64 ONNX model of that one node, and the shape and dtype name of each output.
Definition = Sequence[Any]


def create_session(model: bytes) -> Any:
    onnxruntime = import_optional("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # each session would otherwise start its own threads
    options.enable_cpu_mem_arena = False
    options.log_severity_level = LOG_SEVERITY_ERROR + 1  # a failure is also raised
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def execute_model(encoded_model: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run the base64 `encoded_model` in FP32 on the CPU."""
    session = _get_cached_session(encoded_model)
    arrays = [(x.float() if x.is_floating_point() else x).detach().cpu().contiguous().numpy() for x in inputs]
    feed = dict(zip((value.name for value in session.get_inputs()), arrays, strict=True))
    return [torch.from_numpy(array) for array in session.run(None, feed)]


def run_onnx_node(definition: Definition, *inputs: Tensor) -> list[Tensor]:
    """Run the node of `definition`. Its floating-point outputs have the dtype of its floating-point `inputs`."""
    if has_torch_function(inputs) and not torch.compiler.is_exporting():
        return handle_torch_function(run_onnx_node, inputs, definition, *inputs)
    op_type, _, encoded_model, specs = definition
    float_dtype = next((x.dtype for x in inputs if x.is_floating_point()), torch.float32)
    shapes = [shape for shape, _ in specs]
    dtypes = [float_dtype if name == "float32" else getattr(torch, name) for _, name in specs]
    if torch.onnx.is_in_onnx_export():
        attributes = {"model": encoded_model}
        emit_node = torch.onnx.ops.symbolic_multi_out
        return list(
            emit_node(f"{NAMESPACE}::{PLACEHOLDER}", inputs, attributes, dtypes=dtypes, shapes=shapes, version=1)
        )
    if torch.compiler.is_exporting():
        raise BackendError(f"the torch backend cannot compile an ONNX file's {op_type} node")
    if inputs[0].is_meta:
        return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    outputs = execute_model(encoded_model, inputs)
    return [output.to(inputs[0].device, dtype) for output, dtype in zip(outputs, dtypes, strict=True)]


def supports_fp16(definition: Definition) -> bool:
    """Return whether the node of `definition` stays valid if all its floating-point inputs and outputs become FP16."""
    op_type, opset, encoded_model, _ = definition
    graph = onnx.load_from_string(base64.b64decode(encoded_model)).graph
    (node,) = graph.node
    float_names = {value.name for value in graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    formals = onnx.defs.get_schema(op_type, opset).inputs
    types = [
        formals[min(index, len(formals) - 1)].types for index, name in enumerate(node.input) if name in float_names
    ]
    has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
    return not has_subgraph and all(FP16_TYPE in allowed for allowed in types)


def expand_onnx_placeholders(model: ir.Model) -> None:
    """Replace each placeholder that `run_onnx_node` left in `model` with the node that it holds."""
    placeholders = [node for node in model.graph if (node.domain, node.op_type) == (NAMESPACE, PLACEHOLDER)]
    for index, placeholder in enumerate(placeholders):
        graph = ir.from_proto(
            onnx.load_from_string(base64.b64decode(placeholder.attributes["model"].as_string()))
        ).graph
        for formal, actual in zip(graph.inputs, placeholder.inputs, strict=True):
            assert actual
            formal.replace_all_uses_with(actual)
        (node,) = graph
        outputs = list(graph.outputs)
        graph.outputs.clear()
        graph.remove(node)
        for value in node.outputs:
            value.name = f"onnx_{index}_{value.name}"
        node.metadata_props.update(placeholder.metadata_props)
        ir.convenience.replace_nodes_and_values(
            model.graph, placeholder, [placeholder], [node], placeholder.outputs, outputs
        )
    if placeholders:
        passes.NameFixPass()(model)


@functools.lru_cache(maxsize=4096)
def _get_cached_session(encoded_model: str) -> Any:
    return create_session(base64.b64decode(encoded_model))
