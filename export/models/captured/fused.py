"""The fused form of a captured network: its graph as modules, in a target's precision and with its scan lowering."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.fx.traceback import annotate
from torch.nn import functional as F

from plugins.adapter.compiled_kernel import NAMESPACE
from plugins.mamba import use_lowering

from ...target import Target
from ..fusing import Convolution
from .graph import ONNX_OP, SCAN_OP, Graph
from .network import CapturedNetwork
from .partition import Segment, Step


class FusedSegment(nn.Module):
    """Holds the layers and constants of `segment`. It also runs the same segment of a graph for another size."""

    def __init__(self, graph: Graph, segment: Segment, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        for step in segment.steps:
            if step.layer:
                _, weight, bias, stride, padding, dilation, *_ = step.node.arguments
                layer = Convolution(
                    graph.constants[weight["value"]],
                    self._get_dtype(step),
                    bias=bias and graph.constants[bias["value"]],
                    stride=stride,
                    padding=[pad // gap for pad, gap in zip(padding, dilation, strict=True)],
                )
                self.add_module(step.layer, layer)
                continue
            for name in filter(graph.constants.__contains__, step.node.inputs):
                self.register_buffer(self._get_buffer_name(step, name), self._cast_constant(graph, step, name))

    def forward(self, graph: Graph, segment: Segment, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(segment.inputs, inputs, strict=True))

        def get_operand(step: Step, name: str) -> Tensor:
            if name in values:
                return _cast_floats(values[name], self._get_dtype(step))
            buffer = self._buffers.get(self._get_buffer_name(step, name))
            return self._cast_constant(graph, step, name).to(inputs[0].device) if buffer is None else buffer

        for step in segment.steps:
            node = step.node
            with annotate({NAMESPACE: node.source}):  # so that profiles and the builders' errors name the line
                if step.layer:
                    results = [self.get_submodule(step.layer)(get_operand(step, node.inputs[0]), node.arguments[5])]
                else:
                    results = list(node.run(partial(get_operand, step)))
            values.update(zip((value.name for value in node.outputs), results, strict=True))
            for name in step.last_uses:
                values.pop(name, None)
        return tuple(values[name] for name in segment.outputs)

    def _get_dtype(self, step: Step) -> torch.dtype:
        return torch.float32 if step.needs_fp32 else self.dtype

    def _get_constant_dtype(self, step: Step) -> torch.dtype:
        return torch.float32 if step.node.op == SCAN_OP else self._get_dtype(step)  # like the scan's state

    def _get_buffer_name(self, step: Step, name: str) -> str:
        return f"{name}_fp{8 * self._get_constant_dtype(step).itemsize}"

    def _cast_constant(self, graph: Graph, step: Step, name: str) -> Tensor:
        return _cast_floats(graph.constants[name], self._get_constant_dtype(step))


class FusedGraph(nn.Module):
    def __init__(self, network: CapturedNetwork, target: Target) -> None:
        super().__init__()
        self._find_graph, self._get_segments = network.find_enclosing_graph, network.get_segments
        self._target = target
        graph = network.graph
        self.min_opset = max((node.arguments[0][1] for node in graph.nodes if node.op == ONNX_OP), default=0)
        self.parts = [f"part_{segment.name}" for segment in network.get_segments(graph)]
        for name, segment in zip(self.parts, network.get_segments(graph), strict=True):
            self.add_module(name, FusedSegment(graph, segment, target.dtype))

    def forward(self, luma: Tensor) -> tuple[Tensor, ...]:
        """Run the graph for the size of `luma`. Calibration's small patches are padded if the network needs that."""
        batch, *_, height, width = luma.shape
        graph = self._find_graph((batch, height, width))
        shape = graph.inputs[0].shape
        if is_padded := list(luma.shape) != shape:
            padded = F.pad(luma.flatten(0, 2), (0, shape[-1] - width, 0, shape[-2] - height), "replicate")
            luma = padded.unflatten(0, (batch, *shape[1:3]))[torch.arange(shape[0]) % batch]
        values = {graph.inputs[0].name: luma}
        segments = self._get_segments(graph)
        with use_lowering(self._target.lower, self._target.sm_count, self._target.for_cpu):
            for name, segment in zip(self.parts, segments, strict=True):
                results = self.get_submodule(name)(graph, segment, *(values[name] for name in segment.inputs))
                values.update(zip(segment.outputs, results, strict=True))
                for dead_name in (name for step in segment.steps for name in step.last_uses):
                    values.pop(dead_name, None)
        outputs = [_cast_floats(values[name], torch.float32) for name in graph.outputs]
        if is_padded:
            scales = [output.shape[-1] // shape[-1] for output in outputs]
            outputs = [x[:batch, ..., : height * s, : width * s] for x, s in zip(outputs, scales, strict=True)]
        return tuple(outputs)


def _cast_floats(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != dtype else tensor
