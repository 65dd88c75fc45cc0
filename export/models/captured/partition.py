"""Splits a graph into the segments that calibration can keep in FP32, and finds the nodes that always need FP32."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .graph import ONNX_OP, Graph, Node
from .onnx_nodes import supports_fp16

MIN_SEGMENT_COUNT = 8
FP16 = torch.finfo(torch.float16)


@dataclass(frozen=True)
class Step:
    node: Node
    needs_fp32: bool
    layer: str | None  # the name of the node's `Convolution`, if it can be one
    last_uses: list[str]  # the values that are dead after it


@dataclass(frozen=True)
class Segment:
    name: str
    inputs: list[str]
    steps: list[Step]
    outputs: list[str]  # floating-point ones first, and of those the last computed


def partition_graph(graph: Graph) -> list[Segment]:
    """Return the segments of `graph`. They and their layers are named after its modules, whatever its tile."""
    nodes = graph.nodes
    last_uses = {name: index for index, node in enumerate(nodes) for name in node.inputs}
    last_uses |= dict.fromkeys(graph.outputs, len(nodes))
    fp32_indices = _find_fp32_nodes(graph)
    max_matmuls = math.ceil(sum(node.is_matmul for node in nodes) / MIN_SEGMENT_COUNT)
    segments = []
    segment_names = Counter[str]()
    for indices in _split_range(nodes, range(len(nodes)), max_matmuls):
        layer_names = Counter[str]()
        steps = []
        for index in indices:
            node = nodes[index]
            layer = _make_unique_name(f"conv.{node.scope}", layer_names) if _is_layer(node, graph) else None
            dead_names = [name for name in set(node.inputs) if last_uses[name] == index]
            steps.append(Step(node, index in fp32_indices, layer, dead_names))
        values = [value for step in steps for value in step.node.outputs]
        known_names = {value.name for value in values} | graph.constants.keys()
        inputs = dict.fromkeys(name for step in steps for name in step.node.inputs if name not in known_names)
        outputs = [value for value in reversed(values) if last_uses.get(value.name, 0) >= indices.stop]
        outputs.sort(key=lambda value: value.dtype != "float32")
        name = _make_unique_name(_find_common_scope([step.node for step in steps]), segment_names)
        segments.append(Segment(name, list(inputs), steps, [value.name for value in outputs]))
    return segments


def _split_range(nodes: list[Node], indices: range, max_matmuls: int) -> Iterator[range]:
    """Bisect `indices` at the outermost module boundaries, until no range has more than `max_matmuls`."""
    counts = list(itertools.accumulate(nodes[index].is_matmul for index in indices))
    if counts[-1] <= max_matmuls:
        yield indices
        return

    def rank_boundary(offset: int) -> tuple[int, int, int]:
        scopes = [node.scope.split(".") for node in nodes[indices[offset] - 1 : indices[offset] + 1]]
        return _count_common_names(scopes), abs(2 * counts[offset - 1] - counts[-1]), -offset

    offsets = (offset for offset in range(1, len(indices)) if 0 < counts[offset - 1] < counts[-1])
    offset = min(offsets, key=rank_boundary)
    yield from _split_range(nodes, indices[:offset], max_matmuls)
    yield from _split_range(nodes, indices[offset:], max_matmuls)


def _find_common_scope(nodes: list[Node]) -> str:
    """Return the path of the module that holds the matmuls of `nodes`, followed by its child that holds the first."""
    scopes = [node.scope.split(".") for node in nodes if node.is_matmul] or [[]]
    return ".".join(scopes[0][: _count_common_names(scopes) + 1]) or "network"


def _count_common_names(scopes: list[list[str]]) -> int:
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*scopes, strict=False))))


def _make_unique_name(scope: str, counts: Counter[str]) -> str:
    name = re.sub(r"\W+", "_", scope).strip("_")
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}__{counts[name]}"


def _is_layer(node: Node, graph: Graph) -> bool:
    """Return whether `node` is a convolution that `export.models.fusing.Convolution` implements."""
    if node.op_name != "convolution":
        return False
    _, weight, bias, stride, padding, dilation, transposed, _, groups = node.arguments
    has_constant_weights = all(operand["value"] in graph.constants for operand in (weight, bias) if operand)
    is_plain = not transposed and groups == 1 and len(stride) == len(padding) == len(dilation) > 1
    return has_constant_weights and is_plain and not any(pad % gap for pad, gap in zip(padding, dilation, strict=True))


def _find_fp32_nodes(graph: Graph) -> set[int]:
    """Return the indices of the first matmuls, and of the nodes that compute on FP32 values, up to the next matmul.

    FP32 values are the image, sampling grids, spectra, and results from constants outside FP16's range.
    """
    indices = set()
    fp32_names = {value.name for value in graph.inputs}
    fp32_names |= {name for name, tensor in graph.constants.items() if _exceeds_fp16(tensor)}
    feature_names: set[str] = set()  # all that depends on a matmul
    for index, node in enumerate(graph.nodes):
        inputs, outputs = node.inputs, [value.name for value in node.outputs]
        scalars = [x for x in node.arguments if isinstance(x, float) and not node.op_name.endswith("_norm")]
        is_complex = any(value.dtype.startswith("complex") for value in node.outputs)
        if node.is_matmul:
            if feature_names.isdisjoint(inputs):
                indices.add(index)
        elif is_complex or fp32_names.intersection(inputs) or any(_exceeds_fp16(torch.tensor(x)) for x in scalars):
            indices.add(index)
            fp32_names.update(outputs)
        if node.op == ONNX_OP and not supports_fp16(node.arguments[0]):
            indices.add(index)
        if node.is_matmul or feature_names.intersection(inputs):
            feature_names.update(outputs)

    grid_names = set()
    for index, node in reversed(list(enumerate(graph.nodes))):
        if node.op_name.startswith("grid_sampler") or (node.op == ONNX_OP and node.arguments[0][0] == "GridSample"):
            indices.add(index)
            grid_names.add(node.inputs[1])
        elif not node.is_matmul and any(value.name in grid_names for value in node.outputs):
            indices.add(index)
            grid_names.update(node.inputs)
    return indices


def _exceeds_fp16(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return False
    amax = float(tensor.nan_to_num(0, 0, 0).abs().max())
    return amax > FP16.max or 0 < amax < FP16.smallest_normal
