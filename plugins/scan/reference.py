"""PyTorch references for the scan's three passes. Each loop processes all chunks in parallel."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .layout import ScanLayout
from .recurrence import run_recurrence


class StepInputs(NamedTuple):
    """A scan's inputs in scan order. Each is [step, sequence, chunk, direction, ...]."""

    row_indices: np.ndarray  # the row of y, as [token * direction, D], that each step produces
    dt: Tensor  # [..., 1, D]
    dt_z: Tensor  # dt * z, [..., 1, D]
    b: Tensor  # [..., N, 1]
    c: Tensor  # [..., 1, N]


def scan_summaries(
    z: Tensor, proj: Tensor, weights: Tensor, starts: None, *, order: str, states: int, chunk: int
) -> tuple[Tensor]:
    layout = ScanLayout.from_weights_shape(weights.shape, states)
    steps = _gather_step_inputs(z, proj, weights, layout, order=order, chunk=chunk)
    a = weights[:, layout.a_rows]
    (ends,) = run_recurrence(
        create_zero_states(steps.dt, states), a, dt=steps.dt, update=steps.dt_z, b=steps.b, keep_steps=False
    )
    return (torch.cat([ends, steps.dt.sum(0)], -2)[:, :-1],)


def scan_carry(summaries: Tensor, weights: Tensor) -> tuple[Tensor]:
    states = summaries.shape[-2] - 1
    a = weights[:, :states]
    ends, dt_sums = summaries.transpose(0, 1).split(states, -2)
    zero = create_zero_states(dt_sums, states)
    _, starts = run_recurrence(zero, a, dt=dt_sums, update=ends, keep_steps=True)
    return (torch.cat([zero[None], starts]).transpose(0, 1),)


def scan_outputs(
    z: Tensor, proj: Tensor, weights: Tensor, starts: Tensor | None, *, order: str, states: int, chunk: int
) -> tuple[Tensor]:
    layout = ScanLayout.from_weights_shape(weights.shape, states)
    steps = _gather_step_inputs(z, proj, weights, layout, order=order, chunk=chunk)
    if starts is None:
        starts = create_zero_states(steps.dt, states)
    _, y = run_recurrence(
        starts, weights[:, layout.a_rows], dt=steps.dt, update=steps.dt_z, b=steps.b, c=steps.c, keep_steps=True
    )
    y = restore_token_order(y, steps.row_indices).reshape(*z.shape[:-1], 4, -1)
    y = y + weights[:, layout.skip_row] * z.float().unsqueeze(-2)
    return (y.flatten(-2).to(z.dtype),)


def compute_token_orders(shape: tuple[int, ...], order: str) -> np.ndarray:
    """Return the index, in (batch, u, v, h, w) order, of the token at each [sequence, step, direction] of `order`."""
    batch, rows, columns, height, width = shape
    tokens = np.arange(np.prod(shape)).reshape(shape)
    if order == "intra":
        tokens = tokens.reshape(batch * rows * columns, 1, 1, height, width)
    axes = [(0, 3, 4, 1, 2), (0, 4, 3, 2, 1)] if order == "macpi" else [(0, 1, 2, 3, 4), (0, 2, 1, 4, 3)]
    forward = [tokens.transpose(permutation).reshape(len(tokens), -1) for permutation in axes]
    return np.stack([*forward, *(steps[:, ::-1] for steps in forward)], -1)


def compute_chunked_tokens(shape: tuple[int, ...], order: str, chunk: int) -> np.ndarray:
    """Return token indices as [step, sequence, chunk, direction], padded by repeating each sequence's last token."""
    tokens = compute_token_orders(shape, order)
    tokens = np.pad(tokens, ((0, 0), (0, -tokens.shape[1] % chunk), (0, 0)), "edge")
    return tokens.reshape(len(tokens), -1, chunk, 4).transpose(2, 0, 1, 3)


def restore_token_order(per_step: Tensor, row_indices: np.ndarray) -> Tensor:
    """Reorder `per_step` to one row per token and direction.

    Padding steps come last, so the first occurrence of each index in `row_indices` is the valid one.
    """
    _, first_occurrences = np.unique(row_indices, return_index=True)
    return gather_rows(per_step, first_occurrences, per_step.shape[-1])


def gather_rows(tensor: Tensor, indices: np.ndarray, width: int) -> Tensor:
    """Return the rows `indices` of `tensor` reshaped to [-1, `width`]."""
    rows = torch.from_numpy(np.ascontiguousarray(indices, np.int32)).to(tensor.device)
    return F.embedding(rows, tensor.reshape(-1, width))


def create_zero_states(dt: Tensor, states: int) -> Tensor:
    """Return zeros of shape [sequence, chunk, direction, N, D], with the dtype and device of `dt`."""
    return dt.new_zeros(*dt.shape[1:-2], states, dt.shape[-1])


def _gather_step_inputs(
    z: Tensor, proj: Tensor, weights: Tensor, layout: ScanLayout, *, order: str, chunk: int
) -> StepInputs:
    tokens = compute_chunked_tokens(tuple(z.shape[:-1]), order, chunk)
    row_indices = tokens * 4 + np.arange(4)
    rows = gather_rows(proj, row_indices, proj.shape[-1] // 4).float().unsqueeze(-2)
    r = rows[..., layout.r_columns]
    b = rows[..., layout.b_columns]
    c = rows[..., layout.c_columns]
    # One block-diagonal matmul for the four directions; broadcasting would give a batch of tiny matmuls.
    dt_weights = torch.eye(4, device=z.device)[:, None, :, None] * weights[:, layout.dt_weight_rows, None]
    dt = r.flatten(-3) @ dt_weights.reshape(4 * layout.rank, -1) + weights[:, layout.dt_bias_row].flatten()
    # This is softplus; ONNX Runtime's Softplus op is not vectorized.
    dt = (dt.relu() - dt.abs().sigmoid().log()).reshape(*tokens.shape, 1, -1)
    dt_z = dt * gather_rows(z, tokens, z.shape[-1]).float().unsqueeze(-2)
    return StepInputs(row_indices=row_indices, dt=dt, dt_z=dt_z, b=b.transpose(-1, -2), c=c)
