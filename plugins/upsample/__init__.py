"""L2FMamba's upsampler, without materializing its high-resolution feature map.

After a 1x1 convolution, a pixel shuffle by s, LReLU and a 3x3 convolution to one channel, each token affects only an (s
+ 2) x (s + 2) patch of pixels. So a two-layer MLP computes each token's patch, and a second kernel sums the overlapping
patches.
"""

import torch
import triton

from ..adapter.op import Launch, TensorSpec, declare
from ..tokens import REGISTER_LIMIT_CONFIGS, compute_block_constants, create_block_configs
from . import kernels, reference

PIXELS_PER_PROGRAM = 512


@declare(kernels.pixel_patches, reference.pixel_patches)
def pixel_patches(merged: TensorSpec, stem: TensorSpec, expand_weight: TensorSpec, patch_weight: TensorSpec) -> Launch:
    """Compute each token's patch of output pixels from the features `merged` and `stem`."""
    block_sizes = compute_block_constants(stem.width, stem.dtype)
    sizes = {"TOKENS": stem.row_count, "C": stem.width, "EXPANDED": expand_weight.width, "PATCH": patch_weight.width}
    return Launch(
        outputs=(stem.with_width(patch_weight.width, torch.float32),),
        grid=(triton.cdiv(stem.row_count, block_sizes["BLOCK"]), 1, 1),
        constants=sizes | block_sizes | {"PATCH_BLOCK": triton.next_power_of_2(patch_weight.width)},
        alternative_configs=create_block_configs(stem.row_count, block_sizes["BLOCK"]) | REGISTER_LIMIT_CONFIGS,
    )


@declare(kernels.overlap_add, reference.overlap_add)
def overlap_add(patches: TensorSpec, luma: TensorSpec, *, scale: int) -> Launch:
    """Sum `patches` over the mosaic of all views, and add the bicubic upsampling of `luma` by `scale`."""
    batch, views, _, height, width = luma.shape
    pixel_count = patches.row_count * scale * scale
    geometry = {"PIXELS": pixel_count, "U": views, "H": height, "W": width, "S": scale}
    return Launch(
        outputs=(TensorSpec((batch, views, views, height * scale, width * scale), torch.float32),),
        grid=(triton.cdiv(pixel_count, PIXELS_PER_PROGRAM), 1, 1),
        constants=geometry | {"PATCH": patches.width, "BLOCK": PIXELS_PER_PROGRAM},
        alternative_configs=create_block_configs(pixel_count, PIXELS_PER_PROGRAM),
    )
