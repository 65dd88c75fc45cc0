import triton
import triton.language as tl

from ..device_math import LOG2_E

CORNERS = tl.constexpr(4)


@triton.jit
def compute_bilinear_taps(
    pixel: tl.tensor, shift: tl.tensor, SIZE: tl.constexpr, BORDER_PADDING: tl.constexpr
) -> tl.tuple:
    """Return the two clamped indices around `pixel` + `shift`, their weights, and the in-bounds fraction."""
    # Splitting the shift, not the position, keeps the fraction exact on wide images. NaN and inf go out of bounds.
    shift = tl.where(tl.abs(shift) <= SIZE, shift, tl.where(shift > 0, SIZE, -SIZE))
    integer_shift = tl.floor(shift)
    low = pixel + integer_shift.to(tl.int32)
    fraction = shift - integer_shift
    low_coverage = tl.where((low >= 0) & (low < SIZE), 1.0 - fraction, 0.0)
    high_coverage = tl.where((low >= -1) & (low < SIZE - 1), fraction, 0.0)
    return (
        tl.minimum(tl.maximum(low, 0), SIZE - 1),
        tl.minimum(tl.maximum(low + 1, 0), SIZE - 1),
        1.0 - fraction if BORDER_PADDING else low_coverage,
        fraction if BORDER_PADDING else high_coverage,
        low_coverage + high_coverage,
    )


@triton.jit
def warp_blend(
    corners_ptr: tl.tensor,
    disparity_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    blend_ptr: tl.tensor,
    warped_ptr: tl.tensor,
    U: tl.constexpr,
    C: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    MAPS: tl.constexpr,
    BY_COVERAGE: tl.constexpr,
    OUTSIDE_WEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute, in FP32, for view (u, v) and the corner c at view (u_c, v_c):

        warped[c] = corners[c], sampled bilinearly at (h + disparity * (u - u_c), w + disparity * (v - v_c))
        weight[c] = exp(logits[c]), times (the sample's in-bounds fraction + OUTSIDE_WEIGHT) if BY_COVERAGE
        blend     = the sum of weight * warped, over the sum of weight

    corners    [batch, 2, 2, C, H, W], with zero padding, or border padding if BY_COVERAGE
    disparity  [batch, MAPS, H, W], with one map for all views or one per view
    logits     [batch, MAPS, corner, H, W]
    blend      [batch, U, U, C, H, W]
    warped     [batch, U, U, C, H, W, corner], or None
    """
    view = tl.program_id(1)
    sample = tl.program_id(2)
    pixel = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), H * W - 1)
    map_index = sample * MAPS + view % MAPS
    disparity = tl.load(disparity_ptr + map_index * (H * W) + pixel).to(tl.float32)
    logits = ()
    for corner in tl.static_range(CORNERS):
        logits += (tl.load(logits_ptr + (map_index * CORNERS + corner) * (H * W) + pixel).to(tl.float32),)
    max_logit = tl.maximum(tl.maximum(logits[0], logits[1]), tl.maximum(logits[2], logits[3]))

    for channel in range(C):
        blend = tl.zeros([BLOCK], tl.float32)
        weight_sum = tl.zeros([BLOCK], tl.float32)
        warped = ()
        for corner in tl.static_range(CORNERS):
            baseline_y = view // U - corner // 2 * (U - 1)
            baseline_x = view % U - corner % 2 * (U - 1)
            taps_y = compute_bilinear_taps(pixel // W, disparity * baseline_y, SIZE=H, BORDER_PADDING=BY_COVERAGE)
            taps_x = compute_bilinear_taps(pixel % W, disparity * baseline_x, SIZE=W, BORDER_PADDING=BY_COVERAGE)
            top, bottom, top_weight, bottom_weight, coverage_y = taps_y
            left, right, left_weight, right_weight, coverage_x = taps_x

            image = corners_ptr + ((sample * CORNERS + corner) * C + channel) * (H * W)
            upper = tl.load(image + top * W + left) * left_weight
            upper += tl.load(image + top * W + right) * right_weight
            lower = tl.load(image + bottom * W + left) * left_weight
            lower += tl.load(image + bottom * W + right) * right_weight
            value = upper * top_weight + lower * bottom_weight

            weight = tl.exp2((logits[corner] - max_logit) * LOG2_E)
            if BY_COVERAGE:
                weight *= coverage_y * coverage_x + OUTSIDE_WEIGHT
            blend += weight * value
            weight_sum += weight
            warped += (value,)
        offset = ((sample * (U * U) + view) * C + channel) * (H * W) + pixel
        tl.store(blend_ptr + offset, blend / weight_sum)
        if warped_ptr is not None:
            interleaved = tl.join(tl.join(warped[0], warped[2]), tl.join(warped[1], warped[3])).reshape(BLOCK, CORNERS)
            tl.store(warped_ptr + (offset[:, None] * CORNERS + tl.arange(0, CORNERS)[None, :]), interleaved)
