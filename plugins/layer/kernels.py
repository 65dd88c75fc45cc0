"""Triton kernels for everything between two scans.

The only kernel boundaries are at the depthwise convolutions, which read neighboring tokens.
"""

import triton
import triton.language as tl

from ..depthwise import PATCH_WIDTH, apply_depthwise, compute_patch_tokens, locate_patch
from ..device_math import gelu, silu
from ..scan.layout import DIRECTIONS
from ..tokens import compute_block_tokens, make_column_indices, project

EPSILON = tl.constexpr(1e-5)
NORM_SCALE_ROW = tl.constexpr(0)
NORM_SHIFT_ROW = tl.constexpr(1)


@triton.jit
def subtract_mean(
    x: tl.tensor, mean: tl.tensor, column: tl.tensor, USED_C: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return `x` - `mean` in the first `USED_C` of `WIDTH` channels, and zero in the rest."""
    return x - mean if USED_C == WIDTH else tl.where(column < USED_C, x - mean, 0.0)


@triton.jit
def normalize(x: tl.tensor, USED_C: tl.constexpr) -> tl.tensor:
    """Apply LayerNorm without its affine transform to the first `USED_C` channels of `x`; the rest are zero."""
    mean = tl.sum(x, 1, keep_dims=True) * (1 / USED_C)
    x = subtract_mean(x, mean, make_column_indices(0, x.shape[1]), USED_C=USED_C, WIDTH=x.shape[1])
    variance = tl.sum(x * x, 1, keep_dims=True) * (1 / USED_C)
    return x * tl.rsqrt(variance + EPSILON)


@triton.jit
def store_projections(
    z: tl.tuple, weight_ptr: tl.tensor, proj_ptr: tl.tensor, token: tl.tensor, PROJ: tl.constexpr
) -> None:
    """Store proj = z @ weight, which holds the scan's r, B and C. `z` is a tuple of column tiles."""
    BLOCK_N: tl.constexpr = z[0].shape[1]
    for start in range(0, PROJ, BLOCK_N):
        column = make_column_indices(start, BLOCK_N)
        proj = tl.zeros([1, BLOCK_N], tl.float32)
        for tile in tl.static_range(len(z)):
            # Columns past PROJ in the last tile wrap around, and are masked in the store.
            proj = project(z[tile], weight_ptr, row=tile * BLOCK_N, column=column % PROJ, WIDTH=PROJ, accumulator=proj)
        tl.store(proj_ptr + (token * PROJ + column), proj, mask=column < PROJ)


@triton.jit
def gate_expand(
    y_ptr: tl.tensor,
    x_ptr: tl.tensor,
    gate_weight_ptr: tl.tensor,
    gate_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_weight_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    expand_weight_ptr: tl.tensor,
    expand_bias_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    TOKENS: tl.constexpr,
    C: tl.constexpr,
    D: tl.constexpr,
    HIDDEN: tl.constexpr,
    USED_C: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute the MLP's hidden activations from the scan's output. `normed` is `normalize` over USED_C channels.

        gate   = silu(normed(x) @ gate_weight + gate_bias)
        mixed  = x * skip + ((normed(the sum of y over directions) * norm_scale + norm_shift) * gate) @ out_weight
        hidden = normed(mixed) @ expand_weight + expand_bias

    y              [TOKENS, direction, D]
    x, mixed       [TOKENS, C]
    gate_weight    [C, D], with gate_bias [D]
    norm           [2, D]: norm_scale and norm_shift
    out_weight     [D, C]
    skip           [C]
    expand_weight  [C, HIDDEN], with expand_bias [HIDDEN]
    hidden         [TOKENS, HIDDEN]
    """
    USED_D: tl.constexpr = USED_C * D // C
    token = compute_block_tokens(TOKENS, BLOCK)
    channel = make_column_indices(0, C)
    y_tiles = ()
    mean = tl.zeros([BLOCK, 1], tl.float32)
    variance = tl.zeros([BLOCK, 1], tl.float32)
    for tile in tl.static_range(D // BLOCK_N):
        y_tile_ptr = y_ptr + (token * (DIRECTIONS * D) + make_column_indices(tile * BLOCK_N, BLOCK_N))
        y = tl.load(y_tile_ptr).to(tl.float32)
        for direction in tl.static_range(1, DIRECTIONS):
            y += tl.load(y_tile_ptr + direction * D).to(tl.float32)
        mean += tl.sum(y, 1, keep_dims=True) * (1 / USED_D)
        y_tiles += (y,)
    for tile in tl.static_range(D // BLOCK_N):
        y = subtract_mean(y_tiles[tile], mean, make_column_indices(tile * BLOCK_N, BLOCK_N), USED_C=USED_D, WIDTH=D)
        variance += tl.sum(y * y, 1, keep_dims=True) * (1 / USED_D)
    inverse_std = tl.rsqrt(variance + EPSILON)

    # The gate is recomputed from x, which is cheaper than storing it across the scan.
    x = tl.load(x_ptr + (token * C + channel))
    normed = normalize(x.to(tl.float32), USED_C).to(x.dtype)
    mixed = tl.zeros([1, 1], tl.float32)
    for tile in tl.static_range(D // BLOCK_N):
        column = make_column_indices(tile * BLOCK_N, BLOCK_N)
        gate_bias = tl.load(gate_bias_ptr + column)
        gate = project(normed, gate_weight_ptr, row=0, column=column, WIDTH=D, accumulator=gate_bias)
        y = (y_tiles[tile] - mean) * inverse_std
        y *= tl.load(norm_ptr + NORM_SCALE_ROW * D + column)
        y += tl.load(norm_ptr + NORM_SHIFT_ROW * D + column)
        # Casting y before its layout conversion frees enough registers for a fourth thread block per SM.
        gated = y.to(x.dtype) * silu(gate)
        mixed = project(gated, out_weight_ptr, row=tile * BLOCK_N, column=channel, WIDTH=C, accumulator=mixed)
    mixed += x * tl.load(skip_ptr + channel)
    tl.store(mixed_ptr + (token * C + channel), mixed)

    normed = normalize(mixed, USED_C).to(x.dtype)
    for start in range(0, HIDDEN, BLOCK_N):
        column = make_column_indices(start, BLOCK_N)
        expand_bias = tl.load(expand_bias_ptr + column)
        hidden = project(normed, expand_weight_ptr, row=0, column=column, WIDTH=HIDDEN, accumulator=expand_bias)
        tl.store(hidden_ptr + (token * HIDDEN + column), hidden)


@triton.jit
def contract_project(
    hidden_ptr: tl.tensor,
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    contract_weight_ptr: tl.tensor,
    contract_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    in_weight_ptr: tl.tensor,
    in_bias_ptr: tl.tensor,
    proj_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    z_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
    D: tl.constexpr,
    PROJ: tl.constexpr,
    USED_C: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Finish the MLP, and compute the inputs of the next layer's scan or depthwise convolution.

        out  = x * skip + gelu(depthwise(hidden)) @ contract_weight + contract_bias
        z    = normed(out) @ in_weight + in_bias, followed by silu if proj is computed
        proj = z @ proj_weight

    hidden           [view, H, W, HIDDEN], with taps [10, HIDDEN]
    x, out           [view, H, W, C]
    contract_weight  [HIDDEN, C], with contract_bias [C]
    skip             [C]
    in_weight        [C, D], with in_bias [D] and z [view, H, W, D]; None after the last layer
    proj_weight      [D, PROJ], with proj [view, H, W, PROJ]; None after the last layer, and before an intra layer
    """
    patch = locate_patch(H, W, BLOCK // PATCH_WIDTH)
    token = compute_patch_tokens(patch, H, W, BLOCK)
    channel = make_column_indices(0, C)
    x = tl.load(x_ptr + (token * C + channel)).to(tl.float32)
    out = x * tl.load(skip_ptr + channel) + tl.load(contract_bias_ptr + channel)
    for start in range(0, HIDDEN, BLOCK_N):
        hidden_column = make_column_indices(start, BLOCK_N)
        hidden = apply_depthwise(
            hidden_ptr, taps_ptr, patch, hidden_column, padding=0.0, H=H, W=W, WIDTH=HIDDEN, BLOCK=BLOCK
        )
        out = project(gelu(hidden), contract_weight_ptr, row=start, column=channel, WIDTH=C, accumulator=out)
    tl.store(out_ptr + (token * C + channel), out)

    if z_ptr is not None:
        normed = normalize(out, USED_C).to(x_ptr.dtype.element_ty)
        z_tiles = ()
        for tile in tl.static_range(D // BLOCK_N):
            column = make_column_indices(tile * BLOCK_N, BLOCK_N)
            in_bias = tl.load(in_bias_ptr + column)
            z = project(normed, in_weight_ptr, row=0, column=column, WIDTH=D, accumulator=in_bias)
            if proj_ptr is not None:
                z = silu(z)
            z = z.to(z_ptr.dtype.element_ty)
            tl.store(z_ptr + (token * D + column), z)
            z_tiles += (z,)
        if proj_ptr is not None:
            store_projections(z_tiles, proj_weight_ptr, proj_ptr, token, PROJ)


@triton.jit
def conv_project(
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    proj_weight_ptr: tl.tensor,
    z_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    D: tl.constexpr,
    PROJ: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute z = silu(depthwise(x)); proj = z @ proj_weight.

    x, z         [view, H, W, D]
    taps         [10, D]
    proj_weight  [D, PROJ]
    proj         [view, H, W, PROJ]
    """
    patch = locate_patch(H, W, BLOCK // PATCH_WIDTH)
    token = compute_patch_tokens(patch, H, W, BLOCK)
    z_tiles = ()
    for tile in tl.static_range(D // BLOCK_N):
        column = make_column_indices(tile * BLOCK_N, BLOCK_N)
        filtered = apply_depthwise(x_ptr, taps_ptr, patch, column, padding=0.0, H=H, W=W, WIDTH=D, BLOCK=BLOCK)
        z = silu(filtered).to(z_ptr.dtype.element_ty)
        tl.store(z_ptr + (token * D + column), z)
        z_tiles += (z,)
    store_projections(z_tiles, proj_weight_ptr, proj_ptr, token, PROJ)
