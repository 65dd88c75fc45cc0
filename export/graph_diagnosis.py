"""Checks a captured graph against its reference, and finds the op that made its ONNX export fail."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from runtime.errors import InputError, ParityError
from runtime.manifest import EngineSignature

from . import parity
from .models.captured.graph import FUNCTIONS, Graph, Node, Value
from .models.captured.network import CapturedNetwork
from .onnx_graph import export_onnx


@torch.no_grad()
def verify_graph(network: CapturedNetwork, inputs: parity.Batch, expected: parity.Batch) -> None:
    """Raise unless the graph of `network` reproduces `expected` on `inputs`, which it was not recorded with."""
    if not all(np.isfinite(output).all() for output in expected.values()):
        raise InputError(f"{network.name} returns NaN or infinity on a synthetic scene; check its weights and --tile")
    outputs = network(*map(torch.tensor, inputs.values()))
    measured = parity.compute_parity({name: y.numpy() for name, y in zip(expected, outputs, strict=True)}, expected)
    if not parity.is_within_tolerance(measured, "fp32"):
        hint = "mixes the samples of a batch, so use --batch 1, or it " if network.size[0] > 1 else ""
        raise ParityError(
            f"the recorded graph differs from {network.name} on another input: "
            f"{parity.format_parity(measured, 'fp32')}. The network {hint}keeps state between calls, draws random "
            "numbers, or computes outside PyTorch or FP32"
        )


def explain_export_error(graph: Graph, error: Exception) -> InputError | None:
    """Export one node of each op of `graph` alone, and return an error for the first that fails."""
    values = {value.name: value for value in graph.inputs + [x for node in graph.nodes for x in node.outputs]}
    nodes = {(node.op, node.source): node for node in graph.nodes if node.op not in FUNCTIONS}
    words = set(re.findall(r"[a-z0-9]+", _get_root_cause(error)))  # it may name an op's decomposition
    for node in sorted(nodes.values(), key=lambda node: words.isdisjoint(node.op_name.split("_"))):
        signature = EngineSignature("", {"unused": [1]}, {})
        try:
            with tempfile.TemporaryDirectory() as directory:
                export_onnx(_SingleNode(node, values, graph.constants), signature, Path(directory, "node.onnx"))
        except torch.onnx.OnnxExporterError as node_error:
            reason = _get_root_cause(node_error)
            return InputError(f"cannot export `{node.op_name}` at {node.source} to ONNX ({reason}); use another op")
    return None


def _get_root_cause(error: BaseException) -> str:
    return _get_root_cause(error.__cause__) if error.__cause__ else str(error).strip().partition("\n")[0][:200]


class _SingleNode(nn.Module):
    def __init__(self, node: Node, values: Mapping[str, Value], constants: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._node = node
        for name in node.inputs:
            value = values.get(name)
            self.register_buffer(
                name, torch.zeros(value.shape, dtype=getattr(torch, value.dtype)) if value else constants[name]
            )

    def forward(self, unused: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._node.run(self.get_buffer))
