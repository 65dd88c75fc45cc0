import triton
import triton.language as tl

from ..device_math import leaky_relu
from ..tokens import compute_block_tokens, make_column_indices, project


@triton.jit
def pixel_patches(
    merged_ptr: tl.tensor,
    stem_ptr: tl.tensor,
    expand_weight_ptr: tl.tensor,
    patch_weight_ptr: tl.tensor,
    patches_ptr: tl.tensor,
    TOKENS: tl.constexpr,
    C: tl.constexpr,
    EXPANDED: tl.constexpr,
    PATCH: tl.constexpr,
    PATCH_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute patches = leaky_relu((leaky_relu(merged) + stem) @ expand_weight) @ patch_weight.

    merged, stem   [TOKENS, C]
    expand_weight  [C, EXPANDED], for C channels at each of a token's pixels
    patch_weight   [EXPANDED, PATCH], repeated to the PATCH_BLOCK columns that a matmul requires
    patches        [TOKENS, PATCH], FP32: the patch in row-major order, then zero padding
    """
    token = compute_block_tokens(TOKENS, BLOCK)
    pixel = make_column_indices(0, PATCH_BLOCK)
    offset = token * C + make_column_indices(0, C)
    merged = leaky_relu(tl.load(merged_ptr + offset).to(tl.float32))
    x = (merged + tl.load(stem_ptr + offset)).to(stem_ptr.dtype.element_ty)
    zero = tl.zeros([1, 1], tl.float32)
    patch = tl.zeros([BLOCK, PATCH_BLOCK], tl.float32)
    for start in range(0, EXPANDED, BLOCK_N):
        features = project(
            x, expand_weight_ptr, row=0, column=make_column_indices(start, BLOCK_N), WIDTH=EXPANDED, accumulator=zero
        )
        features = leaky_relu(features)
        patch = project(features, patch_weight_ptr, row=start, column=pixel % PATCH, WIDTH=PATCH, accumulator=patch)
    tl.store(patches_ptr + (token * PATCH + pixel), patch, mask=pixel < PATCH)


@triton.jit
def compute_bicubic_weight(distance: tl.tensor) -> tl.tensor:
    """Evaluate PyTorch's bicubic kernel (a = -0.75) at `distance`."""
    d = tl.abs(distance)
    return tl.where(d <= 1.0, (1.25 * d - 2.25) * d * d + 1.0, ((-0.75 * d + 3.75) * d - 6.0) * d + 3.0)


@triton.jit
def find_covering_token(
    view: tl.tensor, position: tl.tensor, NEIGHBOR: tl.constexpr, U: tl.constexpr, SIZE: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Find a token whose patch may cover pixel `position` of `view`, along one axis of the mosaic.

    `NEIGHBOR` 0 selects the pixel's own token, and 1 the nearest other token. Return that token's view and position,
    the pixel's index in its patch, and whether the patch covers the pixel.
    """
    shift = tl.where(position % S == 0, -1, 1) * NEIGHBOR
    token = view * SIZE + position // S + shift
    patch_index = position % S + 1 - shift * S
    return token // SIZE, token % SIZE, patch_index, (token >= 0) & (token < U * SIZE) & (patch_index >= 0)


@triton.jit
def overlap_add(
    patches_ptr: tl.tensor,
    luma_ptr: tl.tensor,
    out_ptr: tl.tensor,
    PIXELS: tl.constexpr,
    U: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    S: tl.constexpr,
    PATCH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute out = bicubic(luma) + the sum of the patches that cover a pixel, in the mosaic of all views.

    patches  [batch, U, U, H, W, PATCH], each (S + 2) x (S + 2) pixels: the token's S x S and a one-pixel border
    luma     [batch, U, U, H, W]
    out      [batch, U, U, H * S, W * S], PIXELS elements

    All are FP32. At most two tokens along each axis cover a pixel.
    """
    PATCH_SIZE: tl.constexpr = S + 2
    pixel = compute_block_tokens(PIXELS, BLOCK)
    x = pixel % (W * S)
    y = pixel // (W * S) % (H * S)
    view = pixel // (W * S * H * S)
    accumulator = tl.zeros([BLOCK, 1], tl.float32)
    for row in tl.static_range(2):
        u, h, patch_y, covers_y = find_covering_token(view // U % U, y, NEIGHBOR=row, U=U, SIZE=H, S=S)
        for column in tl.static_range(2):
            v, w, patch_x, covers_x = find_covering_token(view % U, x, NEIGHBOR=column, U=U, SIZE=W, S=S)
            sample = view // (U * U)
            token = (((sample * U + u) * U + v) * H + h) * W + w
            offset = token * PATCH + patch_y * PATCH_SIZE + patch_x
            accumulator += tl.load(patches_ptr + offset, mask=covers_y & covers_x, other=0.0)

    # Offsets are relative to the pixel's own token, so their rounding error does not grow with the tile size.
    offset_y = (y % S + 0.5) / S - 0.5
    offset_x = (x % S + 0.5) / S - 0.5
    for row in tl.static_range(4):
        dh = tl.where(offset_y < 0, row - 2, row - 1)
        row_ptr = luma_ptr + (view * H + tl.minimum(tl.maximum(y // S + dh, 0), H - 1)) * W
        for column in tl.static_range(4):
            dw = tl.where(offset_x < 0, column - 2, column - 1)
            luma = tl.load(row_ptr + tl.minimum(tl.maximum(x // S + dw, 0), W - 1))
            accumulator += luma * (compute_bicubic_weight(offset_y - dh) * compute_bicubic_weight(offset_x - dw))
    tl.store(out_ptr + pixel, accumulator)
