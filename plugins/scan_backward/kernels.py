"""Triton kernels for the scan's backward pass, chunked like the forward pass: one program per chunk and direction.

The adjoint is the gradient of the loss with respect to the state. It runs in reverse:

    adjoint = decay * (adjoint + C * dy)

Except in dt, the prefix d denotes a gradient: dz is the gradient with respect to z. Everything is FP32.
"""

import triton
import triton.language as tl

from ..device_math import LOG2_E
from ..scan.kernels import compute_token_index
from ..scan.layout import DIRECTIONS


@triton.jit
def adjoint_summaries(
    dt_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    U: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    MACPI: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    PROJ_COLUMNS: tl.constexpr,
    B_COLUMN: tl.constexpr,
    C_COLUMN: tl.constexpr,
    CHUNK: tl.constexpr,
    PADDED_N: tl.constexpr,
) -> None:
    """Scan a chunk in reverse from a zero adjoint: adjoint = (adjoint + C * dy) * exp(dt * A).

    dt       [sequence, token, direction, D]
    proj     [sequence, token, direction, PROJ_COLUMNS]
    dy       [sequence, token, D]
    weights  [direction, WEIGHT_ROWS, D]
    out      [sequence, chunk, direction, N + 1, D]: the adjoint, then the sum of dt; from the last chunk to the second
    """
    LENGTH: tl.constexpr = U * U * H * W
    DT_SUM_ROW: tl.constexpr = N
    chunk = tl.num_programs(0) - tl.program_id(0)
    sequence = tl.program_id(1)
    direction = tl.program_id(2)
    n = tl.arange(0, PADDED_N)[:, None]
    channel = tl.arange(0, D)[None, :]
    a = tl.load(weights_ptr + (direction * WEIGHT_ROWS + n) * D + channel, mask=n < N, other=0.0) * LOG2_E
    adjoint = tl.zeros([PADDED_N, D], tl.float32)
    dt_sum = tl.zeros([1, D], tl.float32)
    step = tl.minimum((chunk + 1) * CHUNK, LENGTH)
    while step > chunk * CHUNK:
        step -= 1
        token = sequence * LENGTH + compute_token_index(step, direction, U=U, H=H, W=W, MACPI=MACPI)
        row_index = token * DIRECTIONS + direction
        dt = tl.load(dt_ptr + row_index * D + channel)
        c = tl.load(proj_ptr + row_index * PROJ_COLUMNS + C_COLUMN + n, mask=n < N, other=0.0)
        adjoint = (adjoint + c * tl.load(dy_ptr + token * D + channel)) * tl.exp2(dt * a)
        dt_sum += dt
    out_ptr += ((sequence * tl.num_programs(0) + tl.program_id(0)) * DIRECTIONS + direction) * ((N + 1) * D)
    tl.store(out_ptr + n * D + channel, adjoint, mask=n < N)
    tl.store(out_ptr + DT_SUM_ROW * D + channel, dt_sum)


@triton.jit
def scan_gradients(
    z_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    adjoints_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    ddt_ptr: tl.tensor,
    dbc_ptr: tl.tensor,
    da_ptr: tl.tensor,
    U: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    MACPI: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    PROJ_COLUMNS: tl.constexpr,
    B_COLUMN: tl.constexpr,
    C_COLUMN: tl.constexpr,
    CHUNK: tl.constexpr,
    PADDED_N: tl.constexpr,
) -> None:
    """Scan a chunk forward for the states, then in reverse for the adjoints, without storing either.

        dC     = the sum over channels of state * dy
        dB     = the sum over channels of adjoint * dt * z
        dz     = dt * (B @ adjoint)
        ddt    = z * (B @ adjoint) + A @ dlog_decay
        dA     = the sum over steps of dt * dlog_decay

    Only dlog_decay needs both loops. It is the next step's, plus what the step read from the state (C * dy * state),
    minus what it wrote (adjoint * B * dt * z), so each loop can add its own term.

    z, dy             [sequence, token, D]
    dt, dz, ddt       [sequence, token, direction, D]
    proj              [sequence, token, direction, PROJ_COLUMNS]
    weights           [direction, WEIGHT_ROWS, D]
    starts, adjoints  [sequence, chunk, direction, N, D], the adjoints in reverse chunk order; None for a single chunk
    dbc               [sequence, token, direction, 2 * N]: dB, then dC
    da                [sequence, chunk, direction, N, D]
    """
    LENGTH: tl.constexpr = U * U * H * W
    STATE_SIZE: tl.constexpr = DIRECTIONS * N * D
    B_TO_C: tl.constexpr = C_COLUMN - B_COLUMN
    DC_COLUMN: tl.constexpr = N
    chunk = tl.program_id(0)
    sequence = tl.program_id(1)
    direction = tl.program_id(2)
    chunk_count = tl.num_programs(0)
    n = tl.arange(0, PADDED_N)[:, None]
    channel = tl.arange(0, D)[None, :]
    state_offset = (direction * N + n) * D + channel
    a = tl.load(weights_ptr + (direction * WEIGHT_ROWS + n) * D + channel, mask=n < N, other=0.0)
    da = tl.zeros([PADDED_N, D], tl.float32)
    dt_sum = tl.zeros([1, D], tl.float32)
    state = da
    adjoint = da
    if starts_ptr is not None:
        state = tl.load(
            starts_ptr + (sequence * chunk_count + chunk) * STATE_SIZE + state_offset, mask=n < N, other=0.0
        )
        reversed_chunk = (sequence + 1) * chunk_count - 1 - chunk
        adjoint = tl.load(adjoints_ptr + reversed_chunk * STATE_SIZE + state_offset, mask=n < N, other=0.0)

    step = chunk * CHUNK
    while step < tl.minimum((chunk + 1) * CHUNK, LENGTH):
        token = sequence * LENGTH + compute_token_index(step, direction, U=U, H=H, W=W, MACPI=MACPI)
        row_index = token * DIRECTIONS + direction
        dt = tl.load(dt_ptr + row_index * D + channel)
        z = tl.load(z_ptr + token * D + channel)
        b_ptr = proj_ptr + row_index * PROJ_COLUMNS + B_COLUMN + n
        state = tl.exp2(dt * LOG2_E * a) * state + dt * z * tl.load(b_ptr, mask=n < N, other=0.0)
        dt_sum += dt
        state_dy = state * tl.load(dy_ptr + token * D + channel)
        tl.store(dbc_ptr + row_index * (2 * N) + DC_COLUMN + n, tl.sum(state_dy, 1, keep_dims=True), mask=n < N)
        read_term = state_dy * tl.load(b_ptr + B_TO_C, mask=n < N, other=0.0)
        da += dt_sum * read_term
        tl.store(ddt_ptr + row_index * D + channel, tl.sum(read_term * a, 0, keep_dims=True))
        step += 1
    tl.debug_barrier()  # ddt is read back, possibly by other threads

    da += dt_sum * adjoint * state
    ddt_from_decay = tl.sum(adjoint * state * a, 0, keep_dims=True)
    while step > chunk * CHUNK:
        step -= 1
        token = sequence * LENGTH + compute_token_index(step, direction, U=U, H=H, W=W, MACPI=MACPI)
        row_index = token * DIRECTIONS + direction
        dt = tl.load(dt_ptr + row_index * D + channel)
        z = tl.load(z_ptr + token * D + channel)
        b_ptr = proj_ptr + row_index * PROJ_COLUMNS + B_COLUMN + n
        adjoint += tl.load(b_ptr + B_TO_C, mask=n < N, other=0.0) * tl.load(dy_ptr + token * D + channel)
        tl.store(dbc_ptr + row_index * (2 * N) + n, tl.sum(adjoint * (dt * z), 1, keep_dims=True), mask=n < N)
        adjoint_b = adjoint * tl.load(b_ptr, mask=n < N, other=0.0)
        ddt_z = tl.sum(adjoint_b, 0, keep_dims=True)
        write_term = adjoint_b * (dt * z)
        da -= dt_sum * write_term
        ddt_from_decay += tl.load(ddt_ptr + row_index * D + channel) - tl.sum(write_term * a, 0, keep_dims=True)
        tl.debug_barrier()
        tl.store(ddt_ptr + row_index * D + channel, ddt_from_decay + ddt_z * z)
        tl.store(dz_ptr + row_index * D + channel, ddt_z * dt)
        adjoint *= tl.exp2(dt * LOG2_E * a)
        dt_sum -= dt
    tl.store(da_ptr + (sequence * chunk_count + chunk) * STATE_SIZE + state_offset, da, mask=n < N)
