"""Traces the tensors between convolutions, to count the reformats between INT8 and floating point.

The model follows TensorRT's layer fusion. A convolution, its bias, a skip connection and the activation form one
kernel. That kernel writes INT8 only if the skip connection and every consumer of the output go through a Q/DQ pair.
At any other INT8 boundary, a reformat changes the tensor's type and memory format in a full pass over it.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from .simulation import find_convolutions

COPY_OPS = ("clone", "_to_copy", "_unsafe_view")
ACTIVATION_OPS = ("relu", "leaky_relu")


@dataclass(eq=False)
class TensorEdge:
    """One tensor and all of its reshapes. The strings are names of convolutions."""

    element_count: int
    producer: str | None = None
    consumers: set[str] = field(default_factory=set)
    has_float_consumer: bool = False
    qdq_owner: str | None = None  # the consumer whose input Q/DQ a skip connection can share, through `shared_input`
    skip_target: "TensorEdge | None" = None  # its producer adds that skip connection; None if a float layer does
    skip_source: "TensorEdge | None" = None  # the skip connection that this edge's producer adds


@dataclass(frozen=True)
class Dataflow:
    edges: list[TensorEdge]
    mac_counts: dict[str, int]  # multiply-accumulates, by convolution name

    def find_shared_qdq_layers(self, int8_layers: Collection[str]) -> set[str]:
        """Return the `int8_layers` whose skip connection should share their Q/DQ, since one of its ends is INT8."""
        return {edge.qdq_owner for edge in self.edges if edge.qdq_owner and _should_share_qdq(edge, int8_layers)}

    def list_reformats(self, int8_layers: Collection[str], shared_qdq_layers: Collection[str]) -> list[int]:
        """Return the element count of each reformat, given `int8_layers` and `shared_qdq_layers`."""
        return [
            edge.element_count
            for edge in self.edges
            for _ in range(_count_reformats(edge, int8_layers, shared_qdq_layers))
        ]

    def select_profitable_layers(self, layer_names: Iterable[str], reformat_macs_per_element: float) -> list[str]:
        """Return the `layer_names` whose INT8 saving exceeds the cost of the reformats that they add.

        INT8 halves a convolution's time. Single layers and connected components are removed greedily, while that
        increases the net saving.
        """

        def compute_saving(int8_layers: Collection[str]) -> float:
            saved_macs = sum(self.mac_counts[name] for name in int8_layers) / 2
            reformats = self.list_reformats(int8_layers, self.find_shared_qdq_layers(int8_layers))
            return saved_macs - reformat_macs_per_element * sum(reformats)

        ordered = list(layer_names)
        selected = set(ordered)
        while selected:
            groups = [*({name} for name in ordered if name in selected), *self._find_components(selected)]
            best_subset = max((selected - group for group in groups), key=compute_saving)
            if compute_saving(best_subset) <= compute_saving(selected):
                break
            selected = best_subset
        return [name for name in ordered if name in selected]

    def _find_components(self, int8_layers: set[str]) -> list[set[str]]:
        """Partition `int8_layers` into the components that the edges connect."""
        components: list[set[str]] = []
        for edge in self.edges:
            if endpoints := int8_layers & {edge.producer, *edge.consumers}:
                adjacent = [component for component in components if component & endpoints]
                components = [component for component in components if component not in adjacent]
                components.append(endpoints.union(*adjacent))
        return components


def _should_share_qdq(edge: TensorEdge, int8_layers: Collection[str]) -> bool:
    has_int8_target = edge.skip_target is not None and edge.skip_target.producer in int8_layers
    return edge.qdq_owner in int8_layers and (edge.producer in int8_layers or has_int8_target)


def _count_reformats(edge: TensorEdge, int8_layers: Collection[str], shared_qdq_layers: Collection[str]) -> int:
    is_shared = edge.qdq_owner in shared_qdq_layers
    has_float_skip = edge.skip_source is not None and edge.skip_source.qdq_owner not in shared_qdq_layers
    needs_float = (
        edge.has_float_consumer
        or not edge.consumers  # a network output
        or any(consumer not in int8_layers for consumer in edge.consumers)
        or (edge.qdq_owner is not None and not is_shared)
    )
    is_stored_as_int8 = edge.producer in int8_layers and not has_float_skip and not needs_float

    after_producer = edge.producer in int8_layers and not is_stored_as_int8
    before_consumers = any(consumer in int8_layers for consumer in edge.consumers) and not is_stored_as_int8
    before_skip = is_shared and (edge.skip_target is None or edge.skip_target.producer not in int8_layers)
    return after_producer + before_consumers + before_skip


def trace_dataflow(fused: nn.Module, run_forward: Callable[[], object]) -> Dataflow:
    """Trace `fused` during `run_forward`, which must call it exactly once."""
    tracer = _DataflowTracer()
    hooks = []
    for name, layer in find_convolutions(fused).items():
        hooks.append(layer.register_forward_pre_hook(partial(tracer.record_input, name)))
        hooks.append(layer.register_forward_hook(partial(tracer.record_output, name)))
        hooks.append(layer.shared_input.register_forward_hook(partial(tracer.record_skip, name)))
    with tracer:
        run_forward()
    for hook in hooks:
        hook.remove()
    return Dataflow(tracer.edges, tracer.mac_counts)


class _DataflowTracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.edges: list[TensorEdge] = []
        self.mac_counts: dict[str, int] = {}
        self._tensor_edges = WeakTensorKeyDictionary()
        self._skip_edges = WeakTensorKeyDictionary()  # for the outputs of `shared_input`, and their reshapes
        self._is_in_convolution = False

    def record_input(self, name: str, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        x = inputs[0]
        (self._tensor_edges.get(x) or self._add_edge(x, producer=None)).consumers.add(name)
        self._is_in_convolution = True

    def record_output(self, name: str, layer: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        self._is_in_convolution = False
        self._add_edge(output, producer=name)
        # Each output element (input element, if transposed) is multiplied with one slice of the weight.
        element_count = inputs[0].numel() if layer.transposed else output.numel()
        self.mac_counts[name] = element_count * layer.weight.numel() // len(layer.weight)

    def record_skip(self, name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        edge = self._tensor_edges.get(output) or self._add_edge(output, producer=None)
        edge.qdq_owner = name
        skip = output.view_as(output)  # a distinct tensor, so that its consumers do not count as the edge's
        del self._tensor_edges[skip]
        self._skip_edges[skip] = edge
        return skip

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._is_in_convolution:
            return result
        op_name = function.overloadpacket.__name__
        operands = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        edge = self._tensor_edges.get(operands[0]) if operands else None
        is_from_convolution = edge is not None and edge.producer is not None

        is_reshape = function.is_view and isinstance(result, Tensor) and result.numel() == operands[0].numel()
        if is_reshape or op_name in COPY_OPS or (op_name in ACTIVATION_OPS and is_from_convolution):
            for edges in (self._tensor_edges, self._skip_edges):
                if operands[0] in edges:
                    edges[result] = edges[operands[0]]
        elif op_name == "add" and edge and is_from_convolution and operands[-1] in self._skip_edges:
            source = self._skip_edges[operands[-1]]
            source.skip_target = edge
            edge.skip_source = source
            self._tensor_edges[result] = edge
        else:
            for operand in operands:
                if operand in self._tensor_edges:
                    self._tensor_edges[operand].has_float_consumer = True
        return result

    def _add_edge(self, tensor: Tensor, producer: str | None) -> TensorEdge:
        edge = TensorEdge(tensor.numel(), producer)
        self._tensor_edges[tensor] = edge
        self.edges.append(edge)
        return edge
