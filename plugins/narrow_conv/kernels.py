import triton
import triton.language as tl

from ..tokens import compute_block_tokens, make_column_indices


@triton.jit
def narrow_conv(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TOKENS: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    DILATION: tl.constexpr,
    SLOPE: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute out[h, w] = leaky_relu(bias + the sum of x[h + dh, w + dw] @ weight[dh, dw]), with zero padding.

    x       [batch, view, H, W, IN]
    weight  [3, 3, IN, OUT], with taps DILATION apart; repeated to the COLUMNS that a matmul requires
    bias    [OUT], FP32
    out     [batch, view, H, W, OUT]

    Each row of taps is one matmul with inner dimension 4 * IN: three taps, and a fourth of zero padding.
    """
    token = compute_block_tokens(TOKENS, BLOCK)
    column = make_column_indices(0, COLUMNS)
    k = tl.arange(0, 4 * IN)
    tap = k[None, :] // IN
    channel = k[None, :] % IN
    h = token // W % H
    w = token % W + (tap - 1) * DILATION
    accumulator = tl.broadcast_to(tl.load(bias_ptr + column % OUT), [BLOCK, COLUMNS])
    for row in tl.static_range(3):
        dh = (row - 1) * DILATION
        in_bounds = (tap < 3) & (h + dh >= 0) & (h + dh < H) & (w >= 0) & (w < W)
        neighbor = token + dh * W + (tap - 1) * DILATION
        x = tl.load(x_ptr + (neighbor * IN + channel), mask=in_bounds, other=0.0)
        weights = weight_ptr + (row * 3 * IN + k[:, None]) * OUT + column % OUT
        weight = tl.load(weights, mask=k[:, None] < 3 * IN, other=0.0)
        accumulator = tl.dot(x, weight, accumulator, input_precision="ieee")
    tl.store(
        out_ptr + (token * OUT + column), tl.where(accumulator < 0, accumulator * SLOPE, accumulator), mask=column < OUT
    )
