"""The recurrence of the scans' references: a Python loop in eager mode, and one ONNX Scan node when exported.

An export gets a placeholder node, for `expand_placeholders`. Under `emit_scan_nodes` it gets the Scan node itself, from
PyTorch's scan operator, which is slower to export.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ..adapter.compiled_kernel import NAMESPACE

PLACEHOLDER = "Recurrence"

_emits_scan_nodes = ContextVar("emits_scan_nodes", default=False)


@contextlib.contextmanager
def emit_scan_nodes() -> Iterator[None]:
    """Export recurrences in a form that needs no `expand_placeholders`."""
    token = _emits_scan_nodes.set(True)
    try:
        yield
    finally:
        _emits_scan_nodes.reset(token)


def run_recurrence(
    state: Tensor,
    a: Tensor,
    dt: Tensor,
    update: Tensor,
    b: Tensor | None = None,
    c: Tensor | None = None,
    *,
    keep_steps: bool,
) -> list[Tensor]:
    """Iterate state = exp(dt * a) * state + update * b along the first axis of `dt`, `update`, `b` and `c`.

    Return the last state and, with `keep_steps`, each step's stacked result: the state, or c @ state if `c` is passed.
    """
    sequences = [sequence for sequence in (dt, update, b, c) if sequence is not None]

    def run_step(state: Tensor, *operands: Tensor) -> list[Tensor]:
        dt, update, *b_and_c, a = operands
        state = torch.exp(dt * a) * state + (update * b_and_c[0] if b_and_c else update)
        return [state, state if c is None else b_and_c[1] @ state] if keep_steps else [state]

    if _emits_scan_nodes.get():
        return _call_scan_operator(run_step, state, sequences, a)
    if torch.onnx.is_in_onnx_export():
        steps_shape = (len(dt), *(state if c is None else dt[0]).shape)
        shapes = [state.shape, steps_shape] if keep_steps else [state.shape]
        name, dtypes = f"{NAMESPACE}::{PLACEHOLDER}", [state.dtype] * len(shapes)
        attributes: dict[str, Any] = {"keep_steps": keep_steps}
        return list(
            torch.onnx.ops.symbolic_multi_out(name, [state, a, *sequences], attributes, dtypes=dtypes, shapes=shapes)
        )
    results = []
    for step in zip(*sequences, strict=True):
        state, *result = run_step(state, *step, a)
        results += result
    return [state, torch.stack(results)] if keep_steps else [state]


def _call_scan_operator(
    run_step: Callable[..., list[Tensor]], state: Tensor, sequences: list[Tensor], a: Tensor
) -> list[Tensor]:
    """Call the operator behind `torch._higher_order_ops.scan`, which would run Dynamo on `run_step` at each call."""

    def copy_tensors(tensors: list[Tensor]) -> list[Tensor]:
        """A step's outputs must not alias, and the state's strides must not change. The exporter removes the copies."""
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]

    state, a, *sequences = (tensor.detach() for tensor in (state, a, *sequences))
    scan = torch.ops.higher_order.scan
    return list(scan(lambda *operands: copy_tensors(run_step(*operands)), copy_tensors([state]), sequences, (a,)))


def expand_placeholders(graph: ir.Graph) -> None:
    """Replace each placeholder node that `run_recurrence` left in `graph` with an ONNX Scan node."""
    for node in list(graph):
        if (node.domain, node.op_type) == (NAMESPACE, PLACEHOLDER):
            scan = _create_scan_node(node)
            ir.convenience.replace_nodes_and_values(graph, node, [node], [scan], node.outputs, scan.outputs)
    if all(node.domain != NAMESPACE for node in graph):
        graph.opset_imports.pop(NAMESPACE, None)


def _create_scan_node(placeholder: ir.Node) -> ir.Node:
    initial_state, a, *sequences = (operand for operand in placeholder.inputs if operand is not None)
    nodes: list[ir.Node] = []

    def create_value(name: str, shape: ir.Shape | None = None, first_axis: int = 0) -> ir.Value:
        return ir.val(f"{placeholder.name}_{name}", ir.DataType.FLOAT, shape and ir.Shape(shape[first_axis:]))

    def add_node(op_type: str, *inputs: ir.Value) -> ir.Value:
        output = create_value(f"{op_type}{len(nodes)}")
        nodes.append(ir.node(op_type, inputs, outputs=[output], name=output.name))
        return output

    previous = create_value("state", initial_state.shape)
    step = [create_value(f"step{index}", sequence.shape, first_axis=1) for index, sequence in enumerate(sequences)]
    dt, update, *b_and_c = step
    decayed = add_node("Mul", add_node("Exp", add_node("Mul", dt, a)), previous)
    if b_and_c:
        update = add_node("Mul", update, b_and_c[0])
    state = add_node("Add", decayed, update)
    outputs = [state]
    if placeholder.attributes.get_int("keep_steps"):
        outputs.append(add_node("MatMul", b_and_c[1], state) if len(b_and_c) == 2 else add_node("Identity", state))
    body = ir.Graph([previous, *step], outputs, nodes=nodes, name=f"{placeholder.name}_body")
    results = [create_value(f"result{index}") for index in range(len(outputs))]
    attributes = {"body": body, "num_scan_inputs": len(step)}
    return ir.node("Scan", [initial_state, *sequences], attributes, outputs=results, name=placeholder.name)  # type: ignore[arg-type]
