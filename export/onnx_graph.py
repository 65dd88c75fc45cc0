"""Exports a fused network to ONNX. Nodes are named `module/op/Type_n`, which is what profilers then show."""

import ast
import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import nn
from torch.fx.traceback import preserve_node_meta

from plugins.adapter.compiled_kernel import (
    DEFAULT_CONFIG,
    NAMESPACE,
    PTX_CAPABILITY,
    CompiledKernel,
    write_compiled_kernels,
)
from plugins.adapter.onnx_node import PluginNodeLowering
from plugins.native.graph import write_native_graph
from plugins.scan.recurrence import expand_placeholders
from runtime.backends.onnxruntime import PRECISIONS_KEY
from runtime.errors import InputError
from runtime.manifest import EngineSignature

from .graph_files import CANDIDATES_FILE, LINEAR_PLUGIN_GRAPH, NATIVE_GRAPH, PLUGIN_GRAPH, STANDARD_GRAPH
from .models.captured.onnx_nodes import expand_onnx_placeholders
from .target import FuseFunction, Platform, Target

OPSET = 19  # the first with FP16 QuantizeLinear; at 20, TensorRT was reported to compute GridSample wrongly
PRECISION_BY_DTYPE = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.INT8: "int8"}
EXPORTER_LOGGERS = ("torch.onnx", "onnxscript", "onnx_ir")
SCOPE_KEY = f"{NAMESPACE}.scope"
# The ops that a float network may have, and that TensorRT's ONNX parser lacks.
TENSORRT_MISSING_OPS = {
    *("AffineGrid", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "CenterCropPad", "Col2Im"),
    *("ConcatFromSequence", "Det", "MaxRoiPool", "MaxUnpool", "SequenceAt", "SequenceConstruct", "SplitToSequence"),
}


def write_graphs(
    fuse: FuseFunction,
    platform: Platform,
    graph: EngineSignature,
    output_directory: Path,
    file_names: Collection[str],
    metadata: Mapping[str, str] = {},
    *,
    skip_duplicates: bool = False,
) -> None:
    """Write the graphs in `file_names`, and the PTX of their plugins, to `output_directory`.

    With `skip_duplicates`, omit the linear plugin graph if the other plugin graph has only linear tensors.
    """
    if STANDARD_GRAPH in file_names:
        ops = "standard ONNX ops only, for ONNX Runtime or any other runtime"
        export_onnx(
            fuse(Target.from_platform(platform)), graph, output_directory / STANDARD_GRAPH, {**metadata, "ops": ops}
        )

    kernels: list[CompiledKernel] = []
    for file_name, dhwc8 in ((PLUGIN_GRAPH, True), (LINEAR_PLUGIN_GRAPH, False)):
        exported_formats = {operand.format for kernel in kernels for operand in kernel.operands}
        if file_name not in file_names or (skip_duplicates and exported_formats == {"LINEAR"}):
            continue
        nodes = PluginNodeLowering(dhwc8=dhwc8)
        ops = f"TensorRT plugins for sm_{PTX_CAPABILITY} or later, with PTX in {CANDIDATES_FILE}; use `lftrt rebuild`"
        export_onnx(
            fuse(Target.from_platform(platform, nodes)), graph, output_directory / file_name, {**metadata, "ops": ops}
        )
        kernels += [kernel for kernel in nodes.compile_all_configs() if kernel not in kernels]
    if kernels:
        write_compiled_kernels(kernels, output_directory / CANDIDATES_FILE)
    if NATIVE_GRAPH in file_names:
        source_file = PLUGIN_GRAPH if PLUGIN_GRAPH in file_names else LINEAR_PLUGIN_GRAPH
        defaults = [kernel for kernel in kernels if kernel.launch_shape == DEFAULT_CONFIG]
        write_native_graph(output_directory / source_file, defaults, output_directory / NATIVE_GRAPH)


def export_onnx(fused: nn.Module, graph: EngineSignature, path: Path, metadata: Mapping[str, str] = {}) -> None:
    for weight in fused.buffers():
        weight.data = weight.contiguous()  # ONNX has no memory layouts, and its passes hash raw bytes
    with _suppress_exporter_warnings(), preserve_node_meta():
        program = torch.onnx.export(
            fused.eval(),
            tuple(torch.zeros(shape) for shape in graph.inputs.values()),
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            opset_version=max(OPSET, *(getattr(module, "min_opset", 0) for module in fused.modules())),
            verbose=False,
            optimize=False,
        )
        assert program is not None
        _record_scopes(program)
        expand_onnx_placeholders(program.model)
        # Deduplicate first, so that the scan's two passes share their inputs, and shared transposes can cancel.
        passes.DeduplicateHashedInitializersPass()(program.model)
        passes.CommonSubexpressionEliminationPass()(program.model)
        program.optimize()
    model = program.model
    _rename_nodes(model.graph)
    expand_placeholders(model.graph)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain this machine's paths
    weight_types = {weight.dtype for weight in model.graph.initializers.values()}
    precisions = [name for dtype, name in PRECISION_BY_DTYPE.items() if dtype in weight_types]
    model.metadata_props.update({**metadata, PRECISIONS_KEY: ", ".join(precisions)})
    program.save(path, external_data=False)


def check_tensorrt_ops(path: Path) -> None:
    """Raise InputError if the graph at `path` has an op that TensorRT lacks. A node's name includes its source line."""
    for node in ir.load(path).graph.all_nodes():
        if node.op_type in TENSORRT_MISSING_OPS:
            raise InputError(
                f"TensorRT has no `{node.op_type}`, which the network needs at {node.name}; use another op there, or "
                "--backend torch or onnxruntime"
            )


@contextlib.contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings about torchvision and its own deprecations, which users cannot act on."""
    with contextlib.ExitStack() as cleanup, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, EXPORTER_LOGGERS):
            cleanup.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _record_scopes(program: torch.onnx.ONNXProgram) -> None:
    """Record the module and custom op of each node of `program`. Optimization breaks this mapping, so call it first."""
    assert program.exported_program is not None
    ops = {node.name: node.meta.get("custom", {}).get(NAMESPACE) for node in program.exported_program.graph.nodes}
    for node in program.model.graph:
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            *modules, fx_node_name = ast.literal_eval(scopes)
            node.metadata_props[SCOPE_KEY] = "/".join(filter(None, [*modules[-1:], ops.get(fx_node_name)]))


def _rename_nodes(graph: ir.Graph) -> None:
    """Name the nodes of `graph` by scope, and each tensor after its node: ONNX Runtime names fused nodes by tensor."""
    scope, counts = "", Counter[str]()
    for node in graph:
        scope = node.metadata_props.get(SCOPE_KEY, scope)  # a node that the optimizer added inherits the previous scope
        is_plugin = node.domain == NAMESPACE and "plugin_namespace" in node.attributes
        prefix = scope if is_plugin else f"{scope}/{node.op_type}".lstrip("/")
        node.name = f"{prefix}_{counts[prefix]}" if counts[prefix] else prefix
        counts[prefix] += 1
        for index, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"{node.name}:{index}"
