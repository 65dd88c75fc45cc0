"""Triton kernels for the selective scan.

It takes three passes: scan each chunk from zero, carry the states across chunks, then scan each chunk from its initial
state.
"""

import triton
import triton.language as tl

from ..device_math import LOG2_E, softplus
from .layout import DIRECTIONS, VECTOR_WIDTH


@triton.jit
def compute_token_index(
    step: tl.tensor, direction: tl.tensor, U: tl.constexpr, H: tl.constexpr, W: tl.constexpr, MACPI: tl.constexpr
) -> tl.tensor:
    """Return the index, in (u, v, h, w) order, of the token that `direction` reads at `step`.

    A light field has U x U views of H x W pixels. Consecutive steps traverse a view's pixels, or with `MACPI` a pixel's
    views. Odd directions swap u with v and h with w. Directions 2 and 3 are reversed.
    """
    step = tl.where(direction >= 2, U * U * H * W - 1 - step, step).to(tl.uint32)  # unsigned division is faster
    view = step % (U * U) if MACPI else step // (H * W)
    pixel = step // (U * U) if MACPI else step % (H * W)
    row_major = view * (H * W) + pixel
    transposed = (view % U * U + view // U) * (H * W) + pixel % H * W + pixel // H
    return tl.where(direction % 2 == 1, transposed, row_major).to(tl.int32)


@triton.jit
def load_rows(ptr: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tuple:
    rows = ()
    for row in tl.static_range(COUNT):
        rows += (tl.load(ptr + row * STRIDE),)
    return rows


@triton.jit
def load_vectors(ptr: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Load `COUNT` four-element vectors per thread, as 32-bit words: FP16 values would be unpacked and repacked."""
    WORDS: tl.constexpr = ptr.dtype.element_ty.primitive_bitwidth // 8
    return load_rows(ptr.to(tl.pointer_type(tl.uint32)) + tl.arange(0, WORDS)[None, :], COUNT, WORDS)


@triton.jit
def load_proj(
    proj_ptr: tl.tensor,
    token: tl.tensor,
    first_state: tl.tensor,
    PROJ_COLUMNS: tl.constexpr,
    B_COLUMN: tl.constexpr,
    C_COLUMN: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """Load the r of `token`, then this lane's part of B, then its part of C, as four-element vectors."""
    ptr = proj_ptr + token * (DIRECTIONS * PROJ_COLUMNS)
    if LANES == 1:
        vectors = load_vectors(ptr, PROJ_COLUMNS // VECTOR_WIDTH)
    else:
        VECTORS_PER_LANE: tl.constexpr = (C_COLUMN - B_COLUMN) // LANES // VECTOR_WIDTH
        vectors = load_vectors(ptr, B_COLUMN // VECTOR_WIDTH)
        vectors += load_vectors(ptr + first_state + B_COLUMN, VECTORS_PER_LANE)
        vectors += load_vectors(ptr + first_state + C_COLUMN, VECTORS_PER_LANE)
    return vectors


@triton.jit
def sum_over_lanes(y: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Replace each row of `y`, one per thread, with the sum over its group of `LANES` rows."""
    grouped = y.reshape(y.shape[0] // LANES, LANES, y.shape[1])
    return tl.broadcast_to(tl.sum(grouped, 1, keep_dims=True), grouped.shape).reshape(y.shape)


@triton.jit
def unpack_half2(word: tl.tensor) -> tl.tuple:
    """Return the two FP16 values in the 32-bit `word` as FP32."""
    low = word.to(tl.uint16)
    high = (word >> 16).to(tl.uint16)
    return low.to(tl.float16, bitcast=True).to(tl.float32), high.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def split_columns(matrix: tl.tensor) -> tl.tuple:
    """Return the one, two, four or eight columns of `matrix`, each [threads, 1]. No data moves between threads."""
    columns = (matrix,)
    for _ in tl.static_range(3):
        if len(columns) < matrix.shape[1]:
            evens = ()
            odds = ()
            for index in tl.static_range(len(columns)):
                even, odd = columns[index].reshape(matrix.shape[0], matrix.shape[1] // len(columns) // 2, 2).split()
                evens += (even,)
                odds += (odd,)
            columns = evens + odds
    return columns


@triton.jit
def unpack_vectors(vectors: tl.tuple) -> tl.tuple:
    """Return the values in `vectors`, from `load_vectors`, in order, as FP32 [threads, 1] columns."""
    values = ()
    for index in tl.static_range(len(vectors)):
        vector = vectors[index]
        if vector.shape[1] == 2:  # two words, so FP16
            low_word, high_word = split_columns(vector)
            values += unpack_half2(low_word) + unpack_half2(high_word)
        else:
            values += split_columns(vector.to(tl.float32, bitcast=True))
    return values


@triton.jit
def advance_state(state: tl.tensor, dt: tl.tensor, a: tl.tensor, dt_input: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return exp(dt * A) * state + dt_input * b, where `a` is A * log2(e)."""
    return tl.exp2(dt * a) * state + dt_input * b


@triton.jit
def scan_chunk(
    z_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    starts_ptr: tl.tensor,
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
    STORE_Y: tl.constexpr,
    R: tl.constexpr,
    DT_WEIGHT_ROW: tl.constexpr,
    DT_BIAS_ROW: tl.constexpr,
    SKIP_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Scan one chunk of BLOCK channels in all four directions. At each step:

        dt    = softplus(r @ dt_weights + dt_bias)
        state = exp(dt * A) * state + dt * z * B
        y     = C @ state + skip * z

    z        [sequence, token, D]
    proj     [sequence, token, direction, PROJ_COLUMNS]: r, B and C
    weights  [direction, WEIGHT_ROWS, D], FP32: A, dt_weights, dt_bias and skip
    starts   [sequence, chunk, direction, N, D], FP32; not read if it is None, or if one chunk is the whole sequence
    out      with STORE_Y, y: [sequence, token, direction, D]
             otherwise [sequence, chunk, direction, N + 1, D], FP32: the chunk's final state, then its sum of dt

    LANES adjacent threads compute two channels of one direction. Each keeps N / LANES of their states in registers.
    """
    LENGTH: tl.constexpr = U * U * H * W
    THREADS_PER_DIRECTION: tl.constexpr = BLOCK // 2 * LANES
    STATES_PER_LANE: tl.constexpr = N // LANES
    DT_SUM_ROW: tl.constexpr = N
    STARTS_AT_ZERO: tl.constexpr = starts_ptr is None or CHUNK >= LENGTH
    chunk = tl.program_id(0)
    sequence = tl.program_id(1)
    # With one row per thread, a column is one value per thread, and broadcasting it moves no data.
    thread = tl.arange(0, DIRECTIONS * THREADS_PER_DIRECTION)[:, None]
    direction = thread // THREADS_PER_DIRECTION
    channel = tl.program_id(2) * BLOCK + thread % THREADS_PER_DIRECTION // LANES * 2 + tl.arange(0, 2)[None, :]
    lane = thread % LANES
    first_state = lane * STATES_PER_LANE
    state_index = (sequence * tl.num_programs(0) + chunk) * DIRECTIONS + direction

    weights_ptr += direction * (WEIGHT_ROWS * D) + channel
    dt_weights = load_rows(weights_ptr + DT_WEIGHT_ROW * D, COUNT=R, STRIDE=D)
    dt_bias = tl.load(weights_ptr + DT_BIAS_ROW * D)
    skip = tl.load(weights_ptr + SKIP_ROW * D)
    zero = tl.zeros(channel.shape, tl.float32)
    dt_sum = zero
    a = ()
    states = ()
    for n in tl.static_range(STATES_PER_LANE):
        a += (tl.load(weights_ptr + (first_state + n) * D) * LOG2_E,)
        states += (zero if STARTS_AT_ZERO else tl.load(starts_ptr + (state_index * N + first_state + n) * D + channel),)
    if LANES > 1:
        skip = tl.where(lane == 0, skip, 0.0)  # the lanes' results are summed

    proj_ptr += direction * PROJ_COLUMNS
    first_token = sequence * LENGTH
    step = chunk * CHUNK
    stop = tl.minimum(step + CHUNK, LENGTH)
    next_token = first_token + compute_token_index(step, direction, U=U, H=H, W=W, MACPI=MACPI)
    next_z = tl.load(z_ptr + (next_token * D + channel))
    next_vectors = load_proj(proj_ptr, next_token, first_state, PROJ_COLUMNS, B_COLUMN, C_COLUMN, LANES)
    while step < stop:
        token = next_token
        z = next_z.to(tl.float32)
        proj = unpack_vectors(next_vectors)
        step += 1
        # Prefetch the next step: there are too few warps to hide the latency otherwise.
        next_token = first_token + compute_token_index(
            tl.minimum(step, stop - 1), direction, U=U, H=H, W=W, MACPI=MACPI
        )
        next_z = tl.load(z_ptr + (next_token * D + channel))
        next_vectors = load_proj(proj_ptr, next_token, first_state, PROJ_COLUMNS, B_COLUMN, C_COLUMN, LANES)

        dt = dt_bias
        for r in tl.static_range(R):
            dt += dt_weights[r] * proj[r]
        dt = softplus(dt)
        dt_sum += dt
        dt_z = dt * z
        y = skip * z
        next_states = ()
        for n in tl.static_range(STATES_PER_LANE):
            state = advance_state(states[n], dt, a[n], dt_z, proj[B_COLUMN + n])
            next_states += (state,)
            if STORE_Y:
                y += state * proj[B_COLUMN + STATES_PER_LANE + n]
        states = next_states
        if STORE_Y:
            y_ptr = out_ptr + ((token * DIRECTIONS + direction) * D + channel)
            if LANES == 1:
                tl.store(y_ptr, y)
            else:
                tl.store(y_ptr, sum_over_lanes(y, LANES), mask=lane == 0)

    if not STORE_Y:
        out_ptr += state_index * ((N + 1) * D) + channel
        for n in tl.static_range(STATES_PER_LANE):
            tl.store(out_ptr + (first_state + n) * D, states[n])
        tl.store(out_ptr + DT_SUM_ROW * D, dt_sum)  # the same in every lane


@triton.jit
def compose_affine_maps(
    decay: tl.tensor,
    end: tl.tensor,
    prefix_decay: tl.tensor,
    prefix_end: tl.tensor,
    right_decay: tl.tensor,
    right_end: tl.tensor,
    right_prefix_decay: tl.tensor,
    right_prefix_end: tl.tensor,
) -> tl.tuple:
    """Compose two adjacent ranges of chunk groups, each of which maps a state to `state * decay + end`.

    Each range also tracks its prefix, the map without its last group, which makes the scan exclusive.
    """
    joined_decay = decay * right_decay
    joined_end = end * right_decay + right_end
    joined_prefix_decay = decay * right_prefix_decay
    joined_prefix_end = end * right_prefix_decay + right_prefix_end
    return joined_decay, joined_end, joined_prefix_decay, joined_prefix_end


@triton.jit
def carry_states(
    summaries_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    DIRECTION_COUNT: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute starts[0] = 0; starts[chunk + 1] = exp(dt_sum[chunk] * A) * starts[chunk] + end[chunk].

    summaries  [sequence, CHUNKS - 1, direction, N + 1, D]: end, then dt_sum
    weights    [direction, WEIGHT_ROWS, D], of which only A is read
    starts     [sequence, CHUNKS, direction, N, D]

    All are FP32. Each thread composes GROUP_SIZE chunks serially, then the GROUPS groups are scanned in parallel.
    """
    DT_SUM_ROW: tl.constexpr = N
    sequence = tl.program_id(1)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]  # over (direction, state, channel)
    direction = column // (N * D) % DIRECTION_COUNT
    state_offset = column % (N * D)
    group = tl.arange(0, GROUPS)[:, None]
    a = tl.load(weights_ptr + direction * (WEIGHT_ROWS * D) + state_offset) * LOG2_E

    one = tl.full([GROUPS, BLOCK], 1.0, tl.float32)
    zero = tl.zeros([GROUPS, BLOCK], tl.float32)
    decay = one
    state = zero
    decays = ()
    states = ()
    for i in tl.static_range(GROUP_SIZE):
        previous_chunk = group * GROUP_SIZE + i - 1
        is_valid = (previous_chunk >= 0) & (previous_chunk < CHUNKS - 1)
        summary_index = (sequence * (CHUNKS - 1) + previous_chunk) * DIRECTION_COUNT + direction
        summary = summaries_ptr + summary_index * ((N + 1) * D)
        dt_sum = tl.load(summary + DT_SUM_ROW * D + column % D, mask=is_valid, other=0.0)
        factor = tl.exp2(dt_sum * a)
        decay = decay * factor
        state = state * factor + tl.load(summary + state_offset, mask=is_valid, other=0.0)
        decays += (decay,)
        states += (state,)

    if GROUPS > 1:
        _, _, _, incoming = tl.associative_scan((decay, state, one, zero), 0, compose_affine_maps)
    for i in tl.static_range(GROUP_SIZE):
        chunk = group * GROUP_SIZE + i
        start = states[i] + decays[i] * incoming if GROUPS > 1 else states[i]
        start_ptr = starts_ptr + (sequence * CHUNKS + chunk) * (DIRECTION_COUNT * N * D) + column
        tl.store(start_ptr, start, mask=chunk < CHUNKS)
