"""Networks with other constructors, layouts and tasks."""

import torch
from einops import rearrange
from mamba_ssm import Mamba
from torch import nn
from torch.nn import functional as F

from .resampling import upsample_mosaic


class MambaNet(nn.Module):
    def __init__(self, angRes, upscale_factor, channels):
        super().__init__()
        self.view_count, self.scale = angRes, upscale_factor
        self.first = nn.Conv2d(1, channels, 3, padding=1)
        self.mamba = Mamba(channels, d_state=4)
        self.last = nn.Conv2d(channels, upscale_factor**2, 3, padding=1)

    def forward(self, mosaic):
        x = self.first(mosaic)
        x = x + self.mamba(x.flatten(2).mT).mT.reshape(x.shape)
        return upsample_mosaic(mosaic, self.view_count, self.scale) + 0.02 * F.pixel_shuffle(self.last(x), self.scale)


class AngularNet(nn.Module):
    """Returns a disparity, the interpolated views, and the refined views."""

    def __init__(self, opt):
        super().__init__()
        self.view_counts = opt.angular_in, opt.angular_out
        self.refine = nn.Conv2d(opt.angular_in**2, opt.angular_out**2 + 1, 3, padding=1)

    def forward(self, views):
        grid = rearrange(views, "b (u v) h w -> b (h w) u v", u=self.view_counts[0])
        grid = F.interpolate(grid, self.view_counts[1], mode="bilinear", align_corners=True)
        coarse = rearrange(grid, "b (h w) u v -> b (u v) h w", h=views.shape[2])
        disparity, residual = torch.split(0.01 * self.refine(views), [1, coarse.shape[1]], 1)
        return disparity, coarse, coarse + residual
