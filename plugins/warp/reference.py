"""PyTorch references for the warp ops. Intermediate tensors are [batch, corner, view, ...]."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F


def warp_blend(corners: Tensor, disparity: Tensor, logits: Tensor, *, views: int) -> tuple[Tensor, Tensor]:
    warped = _sample_corners(corners, _compute_positions(disparity, views), padding="zeros")
    weights = logits.float().softmax(2).transpose(1, 2)
    blend = (warped * weights.unsqueeze(3)).sum(1)
    return _to_view_grid(blend, views, corners.dtype), _to_view_grid(warped.movedim(1, -1), views, corners.dtype)


def warp_blend_by_coverage(
    corners: Tensor, disparity: Tensor, logits: Tensor, *, views: int, outside_weight: float
) -> tuple[Tensor]:
    position = _compute_positions(disparity, views)
    warped = _sample_corners(corners, position, padding="border")
    coverage_x, coverage_y = torch.minimum(position + 1, _get_image_size(corners) - position).clamp(0, 1).unbind(-1)
    weights = logits.float().softmax(2).transpose(1, 2) * (coverage_x * coverage_y + outside_weight)
    weights = weights / weights.sum(1, keepdim=True)
    blend = (warped * weights.unsqueeze(3)).sum(1)
    return (_to_view_grid(blend, views, corners.dtype),)


def _compute_positions(disparity: Tensor, views: int) -> Tensor:
    """Return the (w, h) at which each view's pixel samples each corner, as [batch, corner, view, H, W, 2]."""
    height, width = disparity.shape[-2:]
    arange = partial(torch.arange, device=disparity.device)
    view = arange(views * views)
    corner = arange(4)[:, None]
    baseline_x = view % views - corner % 2 * (views - 1)
    baseline_y = view // views - corner // 2 * (views - 1)
    baselines = torch.stack([baseline_x, baseline_y], -1)
    pixels = torch.stack(torch.meshgrid(arange(width), arange(height), indexing="xy"), -1)
    return pixels.float() + disparity.float()[:, None, ..., None] * baselines.float()[:, :, None, None]


def _sample_corners(corners: Tensor, position: Tensor, padding: str) -> Tensor:
    """Sample `corners` bilinearly at `position`. Return [batch, corner, view, channel, H, W]."""
    batch, _, _, channels, height, width = corners.shape
    images = corners.flatten(0, 2).float()
    grid = ((2 * position + 1) / _get_image_size(corners) - 1).reshape(len(images), -1, width, 2)
    warped = F.grid_sample(images, grid, mode="bilinear", padding_mode=padding, align_corners=False)
    return warped.reshape(batch, 4, channels, -1, height, width).transpose(2, 3)


def _get_image_size(images: Tensor) -> Tensor:
    height, width = images.shape[-2:]
    return torch.tensor([width, height], dtype=torch.float32, device=images.device)


def _to_view_grid(values: Tensor, views: int, dtype: torch.dtype) -> Tensor:
    return values.unflatten(1, (views, views)).to(dtype)
