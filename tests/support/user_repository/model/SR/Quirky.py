"""A network in BasicLFSR's convention, with the habits of research code."""

import argparse

import torch
from einops import rearrange
from resampling import upsample_mosaic
from torch import nn
from torch.nn import functional as F
from utils.masks import build_local_mask

OPTIONS = argparse.ArgumentParser().parse_args()
TILE = 16


class get_model(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.view_count, self.scale = args.angRes_in, args.scale_factor
        self.first = nn.Conv2d(1, 8, 3, padding=1).cuda()
        self.attention = nn.MultiheadAttention(8, 2)
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.last = nn.Conv2d(8, self.scale**2, 3, padding=1)

    def forward(self, mosaic, info):
        x = self.first(rearrange(mosaic, "b c (u h) (v w) -> (b u v) c h w", u=info[0], v=self.view_count))
        tokens = rearrange(x, "n c h w -> w (n h) c", w=TILE)
        tokens = self.attention(tokens, tokens, tokens, attn_mask=build_local_mask(TILE).to("cuda:0"))[0]
        x = x + rearrange(tokens, "w (n h) c -> n c h w", h=TILE)
        total, counts = torch.zeros_like(x), torch.cuda.FloatTensor(1, 1, TILE, TILE).fill_(1)
        total[:, :, 1:] += F.fold(F.unfold(x[:, :, 1:], 3, stride=2), (TILE - 1, TILE), 3, stride=2)
        residual = F.pixel_shuffle(self.last(self.body(total / counts)), self.scale)
        residual = rearrange(residual, "(b u v) c h w -> b c (u h) (v w)", u=self.view_count, v=self.view_count)
        return {"SR": upsample_mosaic(mosaic, self.view_count, self.scale) + 0.02 * residual}
