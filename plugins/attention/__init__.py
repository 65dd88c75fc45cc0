"""LFAMF's channel and spatial attention, on [batch, view, H, W, C] tokens. C is a power of two, at least 16.

Both ops start with the same depthwise 3x3 convolution of `t`: recomputing it is cheaper than storing it. Its `taps`
include the padding row of `plugins.depthwise`. Matrices are [in, out]. Operands have the tokens' dtype unless marked
FP32.
"""

from dataclasses import replace

import torch
import triton

from ..adapter.op import Launch, LaunchConfig, TensorSpec, declare
from ..depthwise import MIN_PATCH_TOKENS, PATCH_WIDTH, configure_patch_launch
from ..tokens import MIN_MATMUL_SIZE, get_tokens_per_block
from . import kernels, reference


@declare(kernels.gate_inputs, reference.gate_inputs)
def gate_inputs(t: TensorSpec, taps: TensorSpec, squeeze_weight: TensorSpec) -> Launch:
    """Compute the inputs of the two attention gates from `t`. The outputs are (squeezed, sums)."""
    batch, views, height, width, channels = t.shape
    square_count = triton.cdiv(height, PATCH_WIDTH.value) * triton.cdiv(width, PATCH_WIDTH.value)
    block = get_tokens_per_block(t.dtype)
    alternative_configs = {"8 warps": LaunchConfig(warps=8)}
    if block > MIN_PATCH_TOKENS:
        alternative_configs["half block"] = LaunchConfig(constants={"BLOCK": MIN_PATCH_TOKENS})
    return Launch(
        outputs=(t.with_width(squeeze_weight.width), TensorSpec((batch, views, square_count, channels), torch.float32)),
        grid=(square_count, batch * views, 1),
        constants={
            "H": height,
            "W": width,
            "C": channels,
            "SQUEEZED_C": squeeze_weight.width,
            "COLUMNS": MIN_MATMUL_SIZE,
            "BLOCK": block,
        },
        prefers_dhwc8=True,
        alternative_configs=alternative_configs,
    )


@declare(kernels.gated_merge, reference.gated_merge)
def gated_merge(
    t: TensorSpec,
    x: TensorSpec,
    taps: TensorSpec,
    channel_gate: TensorSpec,
    spatial: TensorSpec,
    spatial_weight: TensorSpec,
    merge_weight: TensorSpec,
) -> Launch:
    """Apply both gates to `t`, merge the two results, and add the residual `x`."""
    launch = configure_patch_launch(t, outputs=(x,), C=t.width, SQUEEZED_C=spatial.width)
    return replace(launch, prefers_dhwc8=True)
