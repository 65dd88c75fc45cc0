"""The ops of a Mamba layer other than its selective scan, on [batch, U, V, H, W, width] tokens.

Widths are powers of two, at least 16. The first `channels` (or the same fraction of a wider tensor) are used, and the
rest are zero padding. Matrices are [in, out] in the tokens' dtype, with the preceding LayerNorm folded in. Vectors are
FP32. `taps` are packed as in `plugins.depthwise`, in the tokens' dtype. See the kernels' docstrings for the formulas
and shapes.
"""

import triton

from ..adapter.op import Launch, TensorSpec, declare
from ..depthwise import configure_patch_launch
from ..scan.layout import DIRECTIONS
from ..tokens import MIN_MATMUL_SIZE, REGISTER_LIMIT_CONFIGS, compute_block_constants, create_block_configs
from . import kernels, reference

MIN_CHANNELS = MIN_MATMUL_SIZE
MAX_CHANNELS = 128  # a token's channels stay in registers
MLP_RATIO = 4  # hidden width / token width


@declare(kernels.gate_expand, reference.gate_expand)
def gate_expand(
    y: TensorSpec,
    x: TensorSpec,
    gate_weight: TensorSpec,
    gate_bias: TensorSpec,
    norm: TensorSpec,
    out_weight: TensorSpec,
    skip: TensorSpec,
    expand_weight: TensorSpec,
    expand_bias: TensorSpec,
    *,
    channels: int,
) -> Launch:
    """Sum the directions of `y`, normalize, gate and project them, add the residual `x`, and start the MLP.

    The outputs are (mixed, hidden).
    """
    block_sizes = compute_block_constants(x.width, x.dtype)
    sizes = {"TOKENS": x.row_count, "C": x.width, "D": y.width // DIRECTIONS.value, "HIDDEN": expand_weight.width}
    return Launch(
        outputs=(x, x.with_width(expand_weight.width)),
        grid=(triton.cdiv(x.row_count, block_sizes["BLOCK"]), 1, 1),
        constants={**sizes, "USED_C": channels, **block_sizes},
        alternative_configs=create_block_configs(x.row_count, block_sizes["BLOCK"]) | REGISTER_LIMIT_CONFIGS,
    )


@declare(kernels.contract_project, reference.contract_project)
def contract_project(
    hidden: TensorSpec,
    x: TensorSpec,
    taps: TensorSpec,
    contract_weight: TensorSpec,
    contract_bias: TensorSpec,
    skip: TensorSpec,
    in_weight: TensorSpec | None,
    in_bias: TensorSpec | None,
    proj_weight: TensorSpec | None,
    *,
    channels: int,
) -> Launch:
    """Finish the MLP on `hidden`, and start the next layer if `in_weight` is passed.

    The outputs are (out,), (out, z) with `in_weight`, or (out, z, proj) with `proj_weight` too.
    """
    z = x.with_width(in_weight.width) if in_weight else None
    proj = x.with_width(proj_weight.width) if proj_weight else None
    return configure_patch_launch(
        x,
        outputs=(x, z, proj),
        C=x.width,
        HIDDEN=hidden.width,
        D=z.width if z else 0,
        PROJ=proj.width if proj else 0,
        USED_C=channels,
    )


@declare(kernels.conv_project, reference.conv_project)
def conv_project(x: TensorSpec, taps: TensorSpec, proj_weight: TensorSpec) -> Launch:
    """Apply an intra layer's depthwise convolution to `x`, and compute the scan's inputs (z, proj)."""
    proj = x.with_width(proj_weight.width)
    return configure_patch_launch(x, outputs=(x, proj), D=x.width, PROJ=proj.width)
