"""The four-direction selective scan and its backward pass, compiled for this CPU. All arrays are contiguous FP32.

z              [token, D], D a multiple of LANES
y, dz          [4, token, D]: one per direction, so that directions can run in parallel. y excludes the skip term
r, b, c        rows of proj, [token, 4, R + 2 N]
dt             softplus(dt_weights[R] + r @ dt_weights[:R]), with dt_weights [4, R + 1, D]
state_matrix   [4, N, D]: A, negative
token_indices  [4, sequence, step]: the token that each direction reads at each step (integers)
saved_states   [4, D / LANES, sequence, segment, N, LANES]: the states before every SEGMENT_LENGTH steps
"""

from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from .simd import LANES, LOG2_E, exp2, load, maximum, reduce_sum, store

SEGMENT_LENGTH = 12  # steps whose states the backward pass recomputes at once; they fit in the L1 cache


class CpuScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, proj: Tensor, dt_weights: Tensor, state_matrix: Tensor, token_indices: np.ndarray
    ) -> Tensor:
        operands = [tensor.contiguous() for tensor in (z, proj, dt_weights, state_matrix)]
        _, sequence_count, length = token_indices.shape
        _, state_count, width = state_matrix.shape
        y = z.new_empty(4, *z.shape)
        saved_states = z.new_empty(4, width // LANES, sequence_count, -(-length // SEGMENT_LENGTH), state_count, LANES)
        _use_torch_thread_count()
        _run_forward(*_to_arrays(*operands), token_indices, *_to_arrays(saved_states, y))
        ctx.token_indices = token_indices
        ctx.save_for_backward(*operands, saved_states)
        return y.sum(0)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *operands, saved_states = ctx.saved_tensors
        dz = dy.new_zeros(4, *dy.shape)
        gradients = [torch.zeros_like(operand) for operand in operands[1:]]
        inputs = *_to_arrays(*operands), ctx.token_indices, saved_states.numpy()
        _run_backward(inputs, dy.contiguous().numpy(), dz.numpy(), tuple(_to_arrays(*gradients)))
        return dz.sum(0), *gradients, None


def _use_torch_thread_count() -> None:
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != thread_count:  # Numba's first call sets the shared OpenMP runtime to every core
        torch.set_num_threads(thread_count)


def _to_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().numpy() for tensor in tensors]


@njit(inline="always")
def _compute_dt_and_slope(proj: Any, dt_weights: Any, token: int, direction: int, channel: int) -> Any:
    """Return dt, with the GPU kernels' softplus approximation, and the derivative of the softplus."""
    _, row_count, width = dt_weights.shape
    offset = direction * row_count * width + channel
    x = load(dt_weights, offset + (row_count - 1) * width)
    for r in range(row_count - 1):
        x += load(dt_weights, offset + r * width) * proj[token, direction, r]
    positive, negative = maximum(0.0, x), maximum(0.0, 0.0 - x)
    e = exp2((positive + negative) * -LOG2_E)
    p = ((e * -0.00853926052 + 0.0440899156) * e - 0.107682273) * e + 0.177452946
    p = (((p * e - 0.244954889) * e + 0.332754862) * e - 0.499974061) * e + 0.999999806
    return positive + p * e, exp2(negative * -LOG2_E) / (e + 1.0)


@njit(cache=True, parallel=True)
def _run_forward(
    z: Any, proj: Any, dt_weights: Any, state_matrix: Any, token_indices: Any, saved_states: Any, y: Any
) -> None:
    for direction in prange(4):
        _run_forward_direction(
            np.int64(direction), z, proj, dt_weights, state_matrix, token_indices, saved_states, y[direction]
        )


@njit(cache=True)
def _run_forward_direction(
    direction: Any, z: Any, proj: Any, dt_weights: Any, state_matrix: Any, token_indices: Any, saved_states: Any, y: Any
) -> None:
    _, state_count, width = state_matrix.shape
    b_start = dt_weights.shape[1] - 1
    c_start = b_start + state_count
    state = np.empty((state_count, LANES), np.float32)
    for block, sequence in np.ndindex(saved_states.shape[1:3]):
        channel = block * LANES
        matrix_offset = direction * state_count * width + channel
        state[:] = 0
        for step, token in enumerate(token_indices[direction, sequence]):
            if step % SEGMENT_LENGTH == 0:
                saved_state = saved_states[direction, block, sequence, step // SEGMENT_LENGTH]
                for n in range(state_count):
                    store(saved_state, n * LANES, load(state, n * LANES))
            dt, _ = _compute_dt_and_slope(proj, dt_weights, token, direction, channel)
            dt_z = dt * load(z, token * width + channel)
            dt_log2e = dt * LOG2_E
            output = dt * 0.0
            for n in range(state_count):
                decay = exp2(dt_log2e * load(state_matrix, matrix_offset + n * width))
                next_state = decay * load(state, n * LANES) + dt_z * proj[token, direction, b_start + n]
                store(state, n * LANES, next_state)
                output += next_state * proj[token, direction, c_start + n]
            store(y, token * width + channel, output)


@njit(inline="always")
def _accumulate(array: Any, offset: int, vector: Any) -> None:
    store(array, offset, load(array, offset) + vector)


@njit(cache=True, parallel=True)
def _run_backward(inputs: Any, dy: Any, dz: Any, gradients: Any) -> None:
    z, proj, dt_weights, state_matrix, token_indices, saved_states = inputs
    dproj, ddt_weights, dstate_matrix = gradients
    for direction in prange(4):
        _run_backward_direction(
            np.int64(direction),
            z,
            proj,
            dt_weights,
            state_matrix,
            token_indices,
            saved_states,
            dy,
            dz[direction],
            dproj,
            ddt_weights,
            dstate_matrix,
        )


@njit(cache=True)
def _run_backward_direction(
    direction: Any,
    z: Any,
    proj: Any,
    dt_weights: Any,
    state_matrix: Any,
    token_indices: Any,
    saved_states: Any,
    dy: Any,
    dz: Any,
    dproj: Any,
    ddt_weights: Any,
    dstate_matrix: Any,
) -> None:
    """Propagate the adjoint, the gradient with respect to the state, in reverse: adjoint = decay * (adjoint + C dy)."""
    _, state_count, width = state_matrix.shape
    rank = dt_weights.shape[1] - 1
    b_start = rank
    c_start = rank + state_count
    stride = state_count * LANES  # from one step to the next, in `history` and `decays`
    history = np.empty((SEGMENT_LENGTH + 1, state_count, LANES), np.float32)
    decays = np.empty((SEGMENT_LENGTH, state_count, LANES), np.float32)
    dts, slopes = np.empty((SEGMENT_LENGTH, LANES), np.float32), np.empty((SEGMENT_LENGTH, LANES), np.float32)
    adjoints = np.empty((state_count, LANES), np.float32)
    for block, sequence in np.ndindex(saved_states.shape[1:3]):
        channel = block * LANES
        matrix_offset = direction * state_count * width + channel
        weight_offset = direction * (rank + 1) * width + channel
        adjoints[:] = 0
        for segment in range(saved_states.shape[3] - 1, -1, -1):
            segment_tokens = token_indices[
                direction, sequence, segment * SEGMENT_LENGTH : (segment + 1) * SEGMENT_LENGTH
            ]
            saved_state = saved_states[direction, block, sequence, segment]
            for n in range(state_count):
                store(history, n * LANES, load(saved_state, n * LANES))

            for step, token in enumerate(segment_tokens):
                dt, slope = _compute_dt_and_slope(proj, dt_weights, token, direction, channel)
                store(dts, step * LANES, dt)
                store(slopes, step * LANES, slope)
                dt_z = dt * load(z, token * width + channel)
                dt_log2e = dt * LOG2_E
                for n in range(state_count):
                    offset = step * stride + n * LANES
                    decay = exp2(dt_log2e * load(state_matrix, matrix_offset + n * width))
                    state = decay * load(history, offset) + dt_z * proj[token, direction, b_start + n]
                    store(decays, offset, decay)
                    store(history, offset + stride, state)
                    dproj[token, direction, c_start + n] += reduce_sum(state * load(dy, token * width + channel))

            for step in range(len(segment_tokens) - 1, -1, -1):
                token = segment_tokens[step]
                token_offset = token * width + channel
                dt = load(dts, step * LANES)
                dt_z = dt * load(z, token_offset)
                ddt_z = ddt = dt * 0.0
                for n in range(state_count):
                    offset = step * stride + n * LANES
                    adjoint = load(adjoints, n * LANES) + load(dy, token_offset) * proj[token, direction, c_start + n]
                    dproj[token, direction, b_start + n] += reduce_sum(adjoint * dt_z)
                    ddt_z += adjoint * proj[token, direction, b_start + n]
                    adjoint = adjoint * load(decays, offset)
                    store(adjoints, n * LANES, adjoint)
                    dlog_decay = adjoint * load(history, offset)
                    ddt += dlog_decay * load(state_matrix, matrix_offset + n * width)
                    _accumulate(dstate_matrix, matrix_offset + n * width, dlog_decay * dt)
                _accumulate(dz, token_offset, ddt_z * dt)

                dpreactivation = (ddt + ddt_z * load(z, token_offset)) * load(slopes, step * LANES)
                _accumulate(ddt_weights, weight_offset + rank * width, dpreactivation)
                for r in range(rank):
                    offset = weight_offset + r * width
                    dproj[token, direction, r] += reduce_sum(dpreactivation * load(dt_weights, offset))
                    _accumulate(ddt_weights, offset, dpreactivation * proj[token, direction, r])
