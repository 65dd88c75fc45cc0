"""A depthwise 3x3 convolution within each view, over a patch of tokens that is PATCH_WIDTH wide.

    result[h, w] = bias + the sum over dh and dw in (-1, 0, 1) of tap[dh, dw] * x[h + dh, w + dw]

The weights are packed in `taps`, which has one column per channel, and the rows defined below.
Each thread computes one column of the patch, so four output rows need six rows of loads instead of twelve.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from .adapter.op import Launch, LaunchConfig, TensorSpec
from .tokens import compute_block_constants

PATCH_WIDTH = tl.constexpr(16)
MIN_PATCH_TOKENS = 32

TAP_COUNT = 9  # the first rows of `taps` are the 3x3 kernel in row-major order
CENTER_ROW = 4
BIAS_ROW = tl.constexpr(9)
PADDING_ROW = tl.constexpr(10)  # present only if the padding value is nonzero


def apply_depthwise_reference(x: Tensor, taps: Tensor) -> Tensor:
    """Convolve `x`, [..., H, W, C], with `taps` in PyTorch, using zero padding."""
    channels = x.shape[-1]
    weight = taps[:TAP_COUNT].T.reshape(channels, 1, 3, 3)
    views = x.reshape(-1, *x.shape[-3:]).permute(0, 3, 1, 2)
    views = F.conv2d(views, weight, taps[BIAS_ROW.value], padding=1, groups=channels)
    return views.permute(0, 2, 3, 1).reshape(x.shape)


def configure_patch_launch(x: TensorSpec, outputs: tuple[TensorSpec | None, ...], **constants: int) -> Launch:
    """Return a launch with one program per patch of each view of `x`, [..., H, W, C]."""
    *views, height, width, channels = x.shape
    block_sizes = compute_block_constants(channels, x.dtype)

    def compute_grid(block: int) -> tuple[int, int, int]:
        patch_rows = block // PATCH_WIDTH.value
        return triton.cdiv(height, patch_rows) * triton.cdiv(width, PATCH_WIDTH.value), math.prod(views), 1

    alternative_configs = {"8 warps": LaunchConfig(warps=8)}
    if block_sizes["BLOCK"] > MIN_PATCH_TOKENS:
        alternative_configs["half block"] = LaunchConfig(
            grid=compute_grid(MIN_PATCH_TOKENS), constants={"BLOCK": MIN_PATCH_TOKENS}
        )
    return Launch(
        outputs=outputs,
        grid=compute_grid(block_sizes["BLOCK"]),
        constants={"H": height, "W": width, **constants, **block_sizes},
        alternative_configs=alternative_configs,
    )


@triton.jit
def locate_patch(H: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Return this program's (view, top, left). The grid is patches by views."""
    PATCH_COLUMNS: tl.constexpr = (W + PATCH_WIDTH - 1) // PATCH_WIDTH
    view = tl.program_id(1)
    top = tl.program_id(0) // PATCH_COLUMNS * ROWS
    left = tl.program_id(0) % PATCH_COLUMNS * PATCH_WIDTH
    return view, top, left


@triton.jit
def compute_patch_tokens(patch: tl.tuple, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the token indices of `patch` as a column vector.

    A partial patch is clamped to the view's last row and column, so loads and stores need no mask.
    """
    view, top, left = patch
    index = tl.arange(0, BLOCK)[:, None]
    row_start = (view * H + tl.minimum(top + index // PATCH_WIDTH, H - 1)) * W
    return row_start + tl.minimum(left + index % PATCH_WIDTH, W - 1)


@triton.jit
def concatenate_rows(upper: tl.tensor, lower: tl.tensor) -> tl.tensor:
    return tl.join(upper, lower).permute(2, 0, 1).reshape(2 * upper.shape[0], upper.shape[1])


@triton.jit
def apply_depthwise(
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    patch: tl.tuple,
    column: tl.tensor,
    padding: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the FP32 convolution at the tokens of `patch`, for the channel indices `column`.

    `x_ptr` is [view, H, W, WIDTH]. `BLOCK` is 32 or 64.
    """
    ROWS: tl.constexpr = BLOCK // PATCH_WIDTH
    HAS_PARTIAL_PATCH: tl.constexpr = H // ROWS * ROWS != H
    view, top, left = patch
    w = tl.minimum(left + tl.arange(0, PATCH_WIDTH)[:, None], W - 1)
    first_row_ptr = x_ptr + (((view * H + top) * W + w) * WIDTH + column)
    zero = tl.zeros([1, 1], x_ptr.dtype.element_ty)
    accumulators = zero, zero, zero, zero
    for dw in tl.static_range(-1, 2):
        input_rows = ()
        for dh in tl.static_range(-1, ROWS + 1):
            in_bounds = (top + dh >= 0) & (top + dh < H) & (w + dw >= 0) & (w + dw < W)
            input_rows += (tl.load(first_row_ptr + (dh * W + dw) * WIDTH, in_bounds, padding),)
        taps = taps_ptr + (dw + 1) * WIDTH + column
        top_tap = tl.load(taps)
        center_tap = tl.load(taps + 3 * WIDTH)
        bottom_tap = tl.load(taps + 6 * WIDTH)
        updated = ()
        for row in tl.static_range(ROWS):
            accumulator = tl.fma(input_rows[row], top_tap, accumulators[row])
            accumulator = tl.fma(input_rows[row + 1], center_tap, accumulator)
            updated += (tl.fma(input_rows[row + 2], bottom_tap, accumulator),)
        accumulators = updated

    # Rows past the bottom of the view repeat the last row, as in `compute_patch_tokens`.
    rows = (accumulators[0],)
    for row in tl.static_range(1, ROWS):
        rows += (tl.where(top + row < H, accumulators[row], rows[row - 1]) if HAS_PARTIAL_PATCH else accumulators[row],)
    accumulator = concatenate_rows(rows[0], rows[1])
    if ROWS == 4:
        accumulator = concatenate_rows(accumulator, concatenate_rows(rows[2], rows[3]))
    # Loading the bias at full shape gives the sum a row-major layout; the join's layout would cause scalar stores.
    bias = tl.load(tl.broadcast_to(taps_ptr + BIAS_ROW * WIDTH + column, accumulator.shape))
    return (bias + accumulator).to(tl.float32)
