"""The ONNX graph for the native plugin library. Each kernel is an `LftrtKernel` node, with these attributes:

entry            the name of the PTX's entry
ptx              the kernel, whose parameters are pointers to the inputs, then to the outputs
inputs, outputs  each tensor's type, format and shape, as in "float16 LINEAR 1 5 5 32 32 64;float32 LINEAR 64;"
launch           the grid's three sizes, the threads per block, and the bytes of dynamic shared memory
"""

from collections.abc import Iterable
from pathlib import Path

import onnx

from ..adapter.compiled_kernel import NAMESPACE, CompiledKernel, Operand

OP_TYPE = "LftrtKernel"
DOMAIN = "trt.plugins"  # the only one in which ONNX Runtime's TensorRT provider accepts plugin nodes
OPS_METADATA = f"{OP_TYPE} nodes with their PTX, for TensorRT with the library that `lftrt plugin-library` builds"


def write_native_graph(plugin_graph_file: Path, kernels: Iterable[CompiledKernel], output_file: Path) -> None:
    """Copy `plugin_graph_file` to `output_file`, with each plugin node carrying the one of `kernels` that it names."""
    model = onnx.load_from_string(plugin_graph_file.read_bytes())
    kernels_by_entry = {kernel.entry: kernel for kernel in kernels}
    for node in model.graph.node:
        if node.domain == NAMESPACE:
            node.CopyFrom(make_native_node(kernels_by_entry[node.op_type], node.input, node.output, node.name))
    for opset in model.opset_import:
        if opset.domain == NAMESPACE:
            opset.domain = DOMAIN
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | {"ops": OPS_METADATA})
    output_file.write_bytes(model.SerializeToString())


def make_native_node(
    kernel: CompiledKernel, inputs: Iterable[str], outputs: Iterable[str], name: str
) -> onnx.NodeProto:
    """Return the node `name`, which launches `kernel` on the tensors named by `inputs` and `outputs`."""
    node = onnx.helper.make_node(OP_TYPE, list(inputs), list(outputs), name, domain=DOMAIN)
    attributes = {
        "entry": kernel.entry,
        "ptx": kernel.ptx,
        "inputs": _format_operands(kernel.inputs),
        "outputs": _format_operands(kernel.outputs),
        "launch": [*kernel.grid, kernel.threads, kernel.shared_bytes],
    }
    node.attribute.extend(onnx.helper.make_attribute(key, value) for key, value in attributes.items())
    return node


def _format_operands(operands: Iterable[Operand]) -> str:
    return "".join(f"{operand.dtype} {operand.format} {' '.join(map(str, operand.shape))};" for operand in operands)
