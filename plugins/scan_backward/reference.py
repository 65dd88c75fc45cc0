"""PyTorch references for the scan's backward pass. Each loop processes all chunks in parallel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..scan.layout import ScanLayout
from ..scan.reference import compute_chunked_tokens, create_zero_states, gather_rows, restore_token_order


class BackwardStepInputs(NamedTuple):
    """The backward pass's equivalent of `StepInputs`. dt and dy are zero in padding steps."""

    row_indices: np.ndarray
    dt: Tensor  # [..., 1, D]
    b: Tensor  # [..., N, 1]
    c: Tensor  # [..., N, 1]
    dy: Tensor  # [..., 1, D]


def adjoint_summaries(
    dt: Tensor, proj: Tensor, dy: Tensor, weights: Tensor, *, order: str, states: int, chunk: int
) -> tuple[Tensor]:
    layout = ScanLayout.from_weights_shape(weights.shape, states)
    _, dt, _, c, dy = _gather_step_inputs(dt, proj, dy, layout, order=order, chunk=chunk)
    a = weights[:, layout.a_rows]
    adjoint = create_zero_states(dt, states)
    for step in reversed(range(chunk)):
        adjoint.addcmul_(c[step], dy[step]).mul_((dt[step] * a).exp_())
    return (torch.cat([adjoint, dt.sum(0)], -2)[:, 1:].flip(1),)


def scan_gradients(
    z: Tensor,
    dt: Tensor,
    proj: Tensor,
    dy: Tensor,
    weights: Tensor,
    starts: Tensor | None,
    adjoints: Tensor | None,
    *,
    order: str,
    states: int,
    chunk: int,
) -> tuple[Tensor, ...]:
    layout = ScanLayout.from_weights_shape(weights.shape, states)
    token_shape = z.shape[:-1]
    row_indices, dt, b, c, dy = _gather_step_inputs(dt, proj, dy, layout, order=order, chunk=chunk)
    z = gather_rows(z, row_indices // 4, z.shape[-1]).unsqueeze(-2)
    a = weights[:, layout.a_rows]
    dt_z = dt * z

    state = create_zero_states(dt, states) if starts is None else starts
    decays = []
    decayed = []
    dc = []
    for step in range(chunk):
        decays.append((dt[step] * a).exp_())
        decayed.append(decays[-1] * state)
        state = torch.addcmul(decayed[-1], dt_z[step], b[step])
        dc.append((state * dy[step]).sum(-1))

    adjoint = create_zero_states(dt, states) if adjoints is None else adjoints.flip(1)
    da = create_zero_states(dt, states)
    ddt_z = torch.empty_like(dt)
    ddt = torch.empty_like(dt)
    db = torch.empty_like(b)
    for step in reversed(range(chunk)):
        adjoint.addcmul_(c[step], dy[step])
        db[step] = (adjoint * dt_z[step]).sum(-1, keepdim=True)
        ddt_z[step] = (adjoint * b[step]).sum(-2, keepdim=True)
        dlog_decay = decayed.pop().mul_(adjoint)
        da.addcmul_(dlog_decay, dt[step])
        ddt[step] = dlog_decay.mul_(a).sum(-2, keepdim=True)
        adjoint *= decays.pop()

    dz = ddt_z * dt
    ddt += ddt_z * z
    dbc = torch.cat([db.squeeze(-1), torch.stack(dc)], -1)
    per_token = (restore_token_order(per_step, row_indices).reshape(*token_shape, -1) for per_step in (dz, ddt, dbc))
    return *per_token, da


def _gather_step_inputs(
    dt: Tensor, proj: Tensor, dy: Tensor, layout: ScanLayout, *, order: str, chunk: int
) -> BackwardStepInputs:
    channels = dy.shape[-1]
    tokens = compute_chunked_tokens(tuple(dy.shape[:-1]), order, chunk)
    row_indices = tokens * 4 + np.arange(4)
    _, sequence_count, chunk_count, _ = tokens.shape
    length = dy.numel() // (channels * sequence_count)
    position = torch.arange(chunk_count * chunk, device=dy.device).reshape(chunk_count, chunk).T
    is_valid = (position < length)[:, None, :, None, None, None]
    rows = gather_rows(proj, row_indices, proj.shape[-1] // 4)
    return BackwardStepInputs(
        row_indices=row_indices,
        dt=gather_rows(dt, row_indices, channels).unsqueeze(-2) * is_valid,
        b=rows[..., layout.b_columns, None],
        c=rows[..., layout.c_columns, None],
        dy=gather_rows(dy, tokens, channels).unsqueeze(-2) * is_valid,
    )
