"""PyTorch references for the upsampler ops. See the kernels' docstrings for the operand shapes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..device_math import LEAKY_SLOPE


def pixel_patches(merged: Tensor, stem: Tensor, expand_weight: Tensor, patch_weight: Tensor) -> tuple[Tensor]:
    x = F.leaky_relu(merged, LEAKY_SLOPE.value) + stem
    features = F.leaky_relu(x @ expand_weight, LEAKY_SLOPE.value)
    return ((features @ patch_weight).float(),)


def overlap_add(patches: Tensor, luma: Tensor, *, scale: int) -> tuple[Tensor]:
    batch, rows, columns, height, width = luma.shape
    patch_size = scale + 2
    mosaic = (
        patches[..., : patch_size * patch_size]
        .permute(0, 5, 1, 3, 2, 4)
        .reshape(batch, -1, rows * height, columns * width)
    )
    one_hot_kernels = torch.eye(patch_size * patch_size, device=luma.device).reshape(-1, 1, patch_size, patch_size)
    mosaic = F.conv_transpose2d(mosaic, one_hot_kernels, stride=scale, padding=1)
    residual = mosaic.reshape(batch, rows, height * scale, columns, width * scale).transpose(2, 3)
    upsampled = F.interpolate(luma.reshape(-1, 1, height, width), scale_factor=scale, mode="bicubic")
    return (residual + upsampled.reshape(residual.shape),)
