"""`selective_scan_fn`: its argument checks, its choice of lowering, and its gradient."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapter.op import Lowering, run_reference
from ..adapter.torch_op import launch_eagerly
from ..scan.recurrence import emit_scan_nodes
from .ops import compute_chunk_length, run_passes

SUPPORTED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class ScanTarget(NamedTuple):
    lowering: Lowering
    sm_count: int | None = None
    for_cpu: bool = False


_active_target: ContextVar[ScanTarget | None] = ContextVar("scan_target", default=None)


@contextlib.contextmanager
def use_lowering(lowering: Lowering, sm_count: int | None = None, for_cpu: bool = False) -> Iterator[None]:
    """Run this thread's `selective_scan_fn` calls through `lowering`, such as a `PluginNodeLowering`.

    Chunks are sized for kernels on `sm_count` SMs, or with `for_cpu` for a CPU, or else for standard ops on a GPU.
    """
    token = _active_target.set(ScanTarget(lowering, sm_count, for_cpu))
    try:
        yield
    finally:
        _active_target.reset(token)


@torch.compiler.disable
def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """Compute Mamba's selective scan, in FP32 whatever the arguments' dtypes. At each token:

        dt    = delta + delta_bias, then its softplus if `delta_softplus`
        state = exp(dt * A) * state + dt * u * B
        y     = (C @ state + D * u) * silu(z)

    u, delta, z    [batch, channels, length]
    A              [channels, states], real
    B, C           [batch, states, length], or [batch, groups, states, length], where groups divides channels
    D, delta_bias  [channels]

    Return y, with the shape and dtype of `u`. With `return_last_state`, return y and the FP32 state after the last
    token, [batch, channels, states].
    """
    # A `TorchFunctionMode` sees the scan as one call. The exporter's own modes must see the calls inside it.
    if torch.overrides.has_torch_function((u, delta)) and not torch.compiler.is_exporting():
        arguments: Any = u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state
        return torch.overrides.handle_torch_function(selective_scan_fn, (u, delta), *arguments)
    _check_arguments(u=u, delta=delta, A=A, B=B, C=C, D=D, z=z, delta_bias=delta_bias)
    b, c = (x.unsqueeze(1) if x.dim() == 3 else x for x in (B, C))
    group_count = math.lcm(b.shape[1], c.shape[1])
    b, c = (x if x.shape[1] == group_count else x.repeat_interleave(group_count // x.shape[1], 1) for x in (b, c))
    a = A.unflatten(0, (group_count, -1)).mT.float().contiguous()
    bias, skip = (None if x is None else x.float() for x in (delta_bias, D))
    inputs = [
        x.float() if x is not None and x.dtype == torch.bfloat16 else x for x in (u, delta, a, b, bias, c, skip, z)
    ]

    def run_scan(target: ScanTarget, *tensors: Any) -> tuple[Tensor, ...]:
        chunk = compute_chunk_length(u.shape, a.shape, target.sm_count, target.for_cpu)
        with _disable_autocast(u.device.type):
            softplus, keep_state = bool(delta_softplus), bool(return_last_state)
            return run_passes(target.lowering, *tensors, softplus=softplus, chunk=chunk, return_last_state=keep_state)

    target = _active_target.get() or _choose_default_target(u.device)
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    if needs_gradient and not torch.compiler.is_exporting():
        differentiable = ScanTarget(run_reference, for_cpu=u.is_cpu)
        y, *last_state = RecomputedScan.apply(partial(run_scan, target), partial(run_scan, differentiable), *inputs)
    else:
        y, *last_state = run_scan(target, *inputs)
    y = y.to(u.dtype)
    return (y, last_state[0].mT.flatten(1, 2).contiguous()) if return_last_state else y


class RecomputedScan(torch.autograd.Function):
    """Runs `run_forward` without storing states. The backward pass differentiates `run_differentiable` instead."""

    @staticmethod
    def forward(ctx: Any, run_forward: Callable[..., Any], run_differentiable: Callable[..., Any], *inputs: Any) -> Any:
        ctx.run_differentiable = run_differentiable
        ctx.save_for_backward(*inputs)
        # Autograd forbids in-place changes to a view that a function returns.
        return tuple(output.detach() for output in run_forward(*inputs))

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view per argument keeps the gradients separate if one tensor is passed twice.
            inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
            outputs = ctx.run_differentiable(*inputs)
            pairs = zip(outputs, output_gradients, strict=True)
            total = torch.stack([(output * gradient).sum().float() for output, gradient in pairs]).sum()
        variables = [x for x in inputs if x is not None and x.requires_grad]
        gradients = iter(torch.autograd.grad(total, variables, create_graph=create_graph))
        return tuple(next(gradients) if is_needed else None for is_needed in ctx.needs_input_grad)


def _choose_default_target(device: torch.device) -> ScanTarget:
    if torch.compiler.is_exporting():
        return ScanTarget(emit_scan_nodes()(run_reference))
    if device.type == "cuda":
        return ScanTarget(launch_eagerly, torch.cuda.get_device_properties(device).multi_processor_count)
    return ScanTarget(run_reference, for_cpu=device.type == "cpu")


def _disable_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """Keep the references' matmuls in FP32. An unconditional context would add a subgraph to every export."""
    is_enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_enabled else contextlib.nullcontext()


def _check_arguments(**arguments: Any) -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "selective_scan_fn does not support torch.jit.trace; call torch.onnx.export with dynamo=True"
        )
    tensors = {name: x for name, x in arguments.items() if x is not None or name not in ("D", "z", "delta_bias")}
    u, a = tensors["u"], tensors["A"]
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in SUPPORTED_DTYPES:
            actual = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"selective_scan_fn: {name} must be a float32, float16 or bfloat16 tensor, got {actual}")
        if tensor.device != u.device:
            raise ValueError(f"selective_scan_fn: {name} is on {tensor.device}, but u is on {u.device}")
    if u.dim() != 3 or a.dim() != 2 or 0 in (*u.shape, *a.shape):
        raise ValueError(
            "selective_scan_fn: expected non-empty u [batch, channels, length] and A [channels, states], "
            f"got {list(u.shape)} and {list(a.shape)}"
        )
    batch_size, channels, length = u.shape
    expected_shapes = {"A": (channels, a.shape[1]), "D": (channels,), "delta_bias": (channels,)}
    for name in ("B", "C"):
        shape = tensors[name].shape
        if len(shape) == 2:
            raise NotImplementedError(
                f"selective_scan_fn: a time-invariant {name}, here {list(shape)}, is not supported; "
                "expand it to [batch, channels, states, length]"
            )
        groups = shape[1:2] if len(shape) == 4 else ()
        if groups and (groups[0] == 0 or channels % groups[0]):
            raise ValueError(f"selective_scan_fn: {name}'s {groups[0]} groups must divide u's {channels} channels")
        expected_shapes[name] = (batch_size, *groups, a.shape[1], length)
    for name, tensor in tensors.items():
        if tensor.shape != (expected := expected_shapes.get(name, u.shape)):
            raise ValueError(
                f"selective_scan_fn: {name} has shape {list(tensor.shape)}, expected {list(expected)} "
                f"for u {list(u.shape)} and A {list(a.shape)}"
            )
