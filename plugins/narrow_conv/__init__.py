"""A per-view 3x3 convolution and activation for 4 or 8 input channels, too few for library Tensor Core kernels."""

import triton

from ..adapter.op import Launch, TensorSpec, declare
from ..tokens import MIN_MATMUL_SIZE, create_block_configs, get_tokens_per_block
from . import kernels, reference


@declare(kernels.narrow_conv, reference.narrow_conv)
def narrow_conv(x: TensorSpec, weight: TensorSpec, bias: TensorSpec, *, dilation: int, slope: float) -> Launch:
    """Convolve each view of `x` with `weight`. See the kernel's docstring for the formula and shapes."""
    _, _, height, width, channels = x.shape
    block = get_tokens_per_block(x.dtype)
    return Launch(
        outputs=(x.with_width(weight.width),),
        grid=(triton.cdiv(x.row_count, block), 1, 1),
        constants={
            "TOKENS": x.row_count,
            "H": height,
            "W": width,
            "IN": channels,
            "OUT": weight.width,
            "DILATION": dilation,
            "SLOPE": slope,
            "BLOCK": block,
            "COLUMNS": max(MIN_MATMUL_SIZE, weight.width),
        },
        prefers_dhwc8=True,
        alternative_configs=create_block_configs(x.row_count, block),
    )
