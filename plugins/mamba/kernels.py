"""The Triton kernel for the first and last pass of the channels-first selective scan. `carry_states` is the second."""

import triton
import triton.language as tl

from ..device_math import LOG2_E, silu, softplus
from ..scan.kernels import advance_state, split_columns, sum_over_lanes


@triton.jit
def join_columns(columns: tl.tuple) -> tl.tensor:
    """Concatenate one, two, four or eight [threads, 1] `columns`: the inverse of `split_columns`."""
    for _ in tl.static_range(3):
        if len(columns) > 1:
            joined = ()
            for index in tl.static_range(len(columns) // 2):
                even = columns[index]
                joined += (tl.join(even, columns[index + len(columns) // 2]).reshape(even.shape[0], 2 * even.shape[1]),)
            columns = joined
    return columns[0]


@triton.jit
def load_tiles(ptr: tl.tensor, offsets: tl.tensor, length: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Load `offsets`, [threads, tokens], from each of CHANNELS consecutive rows of `length` tokens."""
    tiles = ()
    for k in tl.static_range(CHANNELS):
        tiles += (tl.load(ptr + offsets + k * length),)
    return tiles


@triton.jit
def transpose_tiles(tiles: tl.tuple) -> tl.tuple:
    """Convert one or two channels' [threads, tokens] `tiles` to one FP32 [threads, channels] tensor per token."""
    tokens = split_columns(tiles[0].to(tl.float32))
    if len(tiles) == 2:
        second = split_columns(tiles[1].to(tl.float32))
        pairs = ()
        for t in tl.static_range(len(tokens)):
            pairs += (join_columns((tokens[t], second[t])),)
        tokens = pairs
    return tokens


@triton.jit
def scan_tiles(
    u_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    c_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    z_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    y_ptr: tl.tensor,
    last_state_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    batch_size: int,
    tile_count: int,
    chunk_count: int,
    tiles_per_chunk: int,
    G: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Scan the first `chunk_count` chunks of every channel, in G groups of D channels. At each token:

        dt    = delta + bias, then its softplus with SOFTPLUS
        state = exp(dt * A) * state + dt * u * B
        y     = (C @ state + skip * u) * silu(z)

    u, delta, z, y  [batch, G * D, tile_count * TILE]
    a               [G, N, D], FP32
    b, c            [batch, G, N, tile_count * TILE]
    bias, skip      [G * D], FP32
    starts          [batch, chunk, G, N, D], FP32; zeros if it is None
    last_state      [batch, G, N, D], FP32
    summaries       [batch, chunk, G, N + 1, D], FP32: the chunk's final state, then its sum of dt

    LANES adjacent threads compute one chunk of CHANNELS channels, and each keeps 1 / LANES of their states in
    registers. Tokens are the contiguous axis, so a thread loads a tile of TILE tokens at once, and advances one state
    at a time through the tile. The four sizes are constants in a plugin, and run-time values in eager mode, where a
    new length then reuses the compiled kernel.
    """
    THREADS_PER_GROUP: tl.constexpr = D // CHANNELS
    STATES_PER_LANE: tl.constexpr = (N + LANES - 1) // LANES
    length = tile_count * TILE
    # With one row per thread, a column is one value per thread, and broadcasting it moves no data.
    thread = tl.program_id(0) * THREADS + tl.arange(0, THREADS)[:, None]
    lane = thread % LANES
    # Surplus threads and states repeat the last one, and store the same values, so they need no masks.
    task = tl.minimum(thread // LANES, batch_size * chunk_count * (G * THREADS_PER_GROUP) - 1)
    state_index = task // THREADS_PER_GROUP  # over (batch, chunk, group)
    group = state_index % G
    chunk = state_index // G % chunk_count
    sequence = state_index // G // chunk_count * G + group  # over (batch, group)
    first_channel = task % THREADS_PER_GROUP * CHANNELS
    channel = first_channel + tl.arange(0, CHANNELS)[None, :]

    zero = tl.zeros(channel.shape, tl.float32)
    bias = zero if bias_ptr is None else tl.load(bias_ptr + group * D + channel)
    skip = zero if skip_ptr is None else tl.load(skip_ptr + group * D + channel)
    skip = tl.where(lane == 0, skip, 0.0)  # the lanes' results are summed
    a_ptr += group * (N * D) + channel
    if starts_ptr is not None:
        starts_ptr += state_index * (N * D) + channel
    dt_sum = zero
    rows = ()
    a = ()
    states = ()
    for n in tl.static_range(STATES_PER_LANE):
        row = n if LANES == 1 else tl.minimum(lane * STATES_PER_LANE + n, N - 1)
        rows += (row,)
        a += (tl.load(a_ptr + row * D) * LOG2_E,)
        states += (zero if starts_ptr is None else tl.load(starts_ptr + row * D),)

    channel_offsets = (sequence * D + first_channel) * length + tl.arange(0, TILE)[None, :]
    state_offsets = sequence * N * length + tl.arange(0, TILE)[None, :]
    first_tile = chunk * tiles_per_chunk
    next_u = load_tiles(u_ptr, channel_offsets + first_tile * TILE, length, CHANNELS)
    next_delta = load_tiles(delta_ptr, channel_offsets + first_tile * TILE, length, CHANNELS)
    step = 0
    while step < tiles_per_chunk:
        is_valid = first_tile + step < tile_count  # the last chunk may be shorter
        token = tl.minimum(first_tile + step, tile_count - 1) * TILE
        u = transpose_tiles(next_u)
        delta = transpose_tiles(next_delta)
        step += 1
        # Prefetch the next tile: there are too few warps to hide the latency otherwise.
        next_offsets = channel_offsets + tl.minimum(first_tile + step, tile_count - 1) * TILE
        next_u = load_tiles(u_ptr, next_offsets, length, CHANNELS)
        next_delta = load_tiles(delta_ptr, next_offsets, length, CHANNELS)

        dts = ()
        dt_us = ()
        ys = ()
        for t in tl.static_range(TILE):
            dt = softplus(delta[t] + bias) if SOFTPLUS else delta[t] + bias
            if last_state_ptr is not None:
                dt = tl.where(is_valid, dt, 0.0)  # which leaves the state unchanged
            dt_sum += dt
            dts += (dt,)
            dt_us += (dt * u[t],)
            ys += (skip * u[t],)

        b_tile_ptr = b_ptr + (state_offsets + token)
        if y_ptr is not None:
            c_tile_ptr = c_ptr + (state_offsets + token)
        next_states = ()
        for n in tl.static_range(STATES_PER_LANE):
            b = split_columns(tl.load(b_tile_ptr + rows[n] * length).to(tl.float32))
            if y_ptr is not None:
                c_tile = tl.load(c_tile_ptr + rows[n] * length).to(tl.float32)
                c = split_columns(tl.where(lane * STATES_PER_LANE + n < N, c_tile, 0.0) if N % LANES else c_tile)
            state = states[n]  # type: ignore[var-annotated]
            next_ys = ()
            for t in tl.static_range(TILE):
                state = advance_state(state, dts[t], a[n], dt_us[t], b[t])
                if y_ptr is not None:
                    next_ys += (ys[t] + state * c[t],)
            next_states += (state,)
            ys = next_ys
        states = next_states

        if y_ptr is not None:
            offsets = channel_offsets + token
            for k in tl.static_range(CHANNELS):
                columns = ()
                for t in tl.static_range(TILE):
                    columns += (split_columns(ys[t])[k],)
                y = join_columns(columns)
                if LANES > 1:
                    y = sum_over_lanes(y, LANES)
                if z_ptr is not None:
                    y *= silu(tl.load(z_ptr + offsets + k * length).to(tl.float32))
                tl.store(y_ptr + offsets + k * length, y, mask=is_valid & (lane == 0))

    if summaries_ptr is not None:
        summaries_ptr += state_index * ((N + 1) * D) + channel
        tl.store(summaries_ptr + N * D, dt_sum)  # the same in every lane
        for n in tl.static_range(STATES_PER_LANE):
            tl.store(summaries_ptr + rows[n] * D, states[n])
    if last_state_ptr is not None:
        last_state_ptr += sequence * (N * D) + channel
        for n in tl.static_range(STATES_PER_LANE):
            tl.store(last_state_ptr + rows[n] * D, states[n], mask=chunk == chunk_count - 1)
