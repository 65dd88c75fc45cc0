"""PyTorch references for the first and last pass. Each loop processes all chunks in parallel, in FP32."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..scan.recurrence import run_recurrence
from ..scan.reference import create_zero_states


def mamba_summaries(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, *unused: None, softplus: bool, chunk: int
) -> tuple[Tensor]:
    dt, dt_u, b = _prepare_steps(u, delta, b, bias, softplus, chunk)
    (ends,) = run_recurrence(create_zero_states(dt, a.shape[1]), a, dt, dt_u, b, keep_steps=False)
    return (torch.cat([ends, dt.sum(0)], -2)[:, :-1],)


def mamba_outputs(
    u: Tensor,
    delta: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor,
    skip: Tensor | None,
    z: Tensor | None,
    starts: Tensor | None,
    *,
    softplus: bool,
    chunk: int,
    return_last_state: bool,
) -> tuple[Tensor, ...]:
    dt, dt_u, b = _prepare_steps(u, delta, b, bias, softplus, chunk)
    if starts is None:
        starts = create_zero_states(dt, a.shape[1])
    # An identity gather: TensorRT-RTX 1.7 fails to build a loop's matmul whose operand is only a rearranged slice.
    c = _split_steps(c.float(), chunk).index_select(0, torch.arange(chunk, device=c.device)).unsqueeze(-2)
    ends, y = run_recurrence(starts, a, dt, dt_u, b, c, keep_steps=True)
    y = y.flatten(3).permute(1, 3, 2, 0).flatten(2)[..., : u.shape[-1]]
    if skip is not None:
        y = y + skip[:, None] * u.float()
    if z is not None:
        y = y * F.silu(z.float())
    y = y.to(u.dtype).contiguous()
    return (y, ends[:, -1]) if return_last_state else (y,)


def _prepare_steps(
    u: Tensor, delta: Tensor, b: Tensor, bias: Tensor | None, softplus: bool, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dt and dt * u as [step, batch, chunk, group, 1, D], and B as [step, batch, chunk, group, N, 1]."""
    dt = delta.float() if bias is None else delta.float() + bias[:, None]
    if softplus:
        dt = F.softplus(dt)
    dt, dt_u = (_split_steps(x.unflatten(1, (b.shape[1], -1)), chunk).unsqueeze(-2) for x in (dt, dt * u.float()))
    return dt, dt_u, _split_steps(b.float(), chunk).unsqueeze(-1)


def _split_steps(sequence: Tensor, chunk: int) -> Tensor:
    """Rearrange [batch, group, row, token] to [step, batch, chunk, group, row]. Zero padding keeps the last state."""
    if padding := -sequence.shape[-1] % chunk:
        sequence = F.pad(sequence, (0, padding))
    return sequence.unflatten(-1, (-1, chunk)).permute(4, 0, 3, 1, 2).contiguous()
