"""Imported as a sibling."""

from einops import rearrange
from torch.nn import functional as F


def upsample_mosaic(mosaic, view_count, scale):
    views = rearrange(mosaic, "b c (u h) (v w) -> (b u v) c h w", u=view_count, v=view_count)
    views = F.interpolate(views, scale_factor=scale, mode="bicubic")
    return rearrange(views, "(b u v) c h w -> b c (u h) (v w)", u=view_count, v=view_count)
