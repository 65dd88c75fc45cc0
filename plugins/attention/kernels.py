"""Triton kernels for the attention ops. `filtered` is the depthwise 3x3 convolution of t, which is never stored."""

import triton
import triton.language as tl

from ..depthwise import PADDING_ROW, PATCH_WIDTH, apply_depthwise, compute_patch_tokens, locate_patch
from ..device_math import leaky_relu, sigmoid
from ..tokens import make_column_indices, project


@triton.jit
def gate_inputs(
    t_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    squeeze_weight_ptr: tl.tensor,
    squeezed_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    SQUEEZED_C: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute squeezed = leaky_relu(filtered @ squeeze_weight), and sums = the sum of filtered over each square.

    t               [batch, view, H, W, C]
    taps            [11, C]
    squeeze_weight  [C, SQUEEZED_C], repeated to the COLUMNS that a matmul requires
    squeezed        [batch, view, H, W, SQUEEZED_C]
    sums            [batch, view, square, C], FP32

    Each program processes one PATCH_WIDTH x PATCH_WIDTH square, one patch at a time.
    """
    ALL_SQUARES_FULL: tl.constexpr = H // PATCH_WIDTH * PATCH_WIDTH == H and W // PATCH_WIDTH * PATCH_WIDTH == W
    view, top, left = locate_patch(H, W, PATCH_WIDTH)
    channel = make_column_indices(0, C)
    squeezed_channel = make_column_indices(0, COLUMNS)
    index = tl.arange(0, BLOCK)[:, None]
    sums = tl.zeros([PATCH_WIDTH, C], tl.float32)
    for start in range(0, PATCH_WIDTH, BLOCK // PATCH_WIDTH):
        patch = view, top + start, left
        if ALL_SQUARES_FULL or top + start < H:
            padding = tl.load(taps_ptr + PADDING_ROW * C + channel)
            filtered = apply_depthwise(t_ptr, taps_ptr, patch, channel, padding, H=H, W=W, WIDTH=C, BLOCK=BLOCK)
            in_bounds = (top + start + index // PATCH_WIDTH < H) & (left + index % PATCH_WIDTH < W)
            masked = filtered if ALL_SQUARES_FULL else tl.where(in_bounds, filtered, 0.0)
            sums += tl.sum(masked.reshape(BLOCK // PATCH_WIDTH, PATCH_WIDTH, C), 0)

            weight_column = squeezed_channel % SQUEEZED_C
            zero = tl.zeros([1, 1], tl.float32)
            squeezed = project(
                filtered, squeeze_weight_ptr, row=0, column=weight_column, WIDTH=SQUEEZED_C, accumulator=zero
            )
            offset = compute_patch_tokens(patch, H, W, BLOCK) * SQUEEZED_C + squeezed_channel
            tl.store(squeezed_ptr + offset, leaky_relu(squeezed), mask=squeezed_channel < SQUEEZED_C)
    square = view * tl.num_programs(0) + tl.program_id(0)
    tl.store(sums_ptr + square * C + channel, tl.sum(sums, 0, keep_dims=True))


@triton.jit
def gated_merge(
    t_ptr: tl.tensor,
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    channel_gate_ptr: tl.tensor,
    spatial_ptr: tl.tensor,
    spatial_weight_ptr: tl.tensor,
    merge_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    SQUEEZED_C: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute out = x + cat(filtered * channel_gate, filtered * sigmoid(spatial @ spatial_weight)) @ merge_weight.

    t, x, out       [batch, view, H, W, C]
    taps            [11, C]
    channel_gate    [batch, view, C], FP32
    spatial         [batch, view, H, W, SQUEEZED_C]
    spatial_weight  [SQUEEZED_C], FP32
    merge_weight    [2 * C, C]
    """
    patch = locate_patch(H, W, BLOCK // PATCH_WIDTH)
    view = patch[0]
    token = compute_patch_tokens(patch, H, W, BLOCK)
    channel = make_column_indices(0, C)
    logit = tl.zeros([BLOCK, 1], tl.float32)
    for index in tl.static_range(SQUEEZED_C):
        logit += tl.load(spatial_ptr + token * SQUEEZED_C + index) * tl.load(spatial_weight_ptr + index)
    spatial_gate = sigmoid(logit)
    x = tl.load(x_ptr + (token * C + channel)).to(tl.float32)
    for start in range(0, C, BLOCK_N):
        column = make_column_indices(start, BLOCK_N)
        padding = tl.load(taps_ptr + PADDING_ROW * C + column)
        filtered = apply_depthwise(t_ptr, taps_ptr, patch, column, padding, H=H, W=W, WIDTH=C, BLOCK=BLOCK)
        channel_gated = filtered * tl.load(channel_gate_ptr + view * C + column)
        x = project(channel_gated, merge_weight_ptr, row=start, column=channel, WIDTH=C, accumulator=x)
        x = project(filtered * spatial_gate, merge_weight_ptr, row=C + start, column=channel, WIDTH=C, accumulator=x)
    tl.store(out_ptr + (token * C + channel), x)
