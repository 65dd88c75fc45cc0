"""Synthetic light fields for the parity check, calibration and the demo, and primitives that training's generator uses.

Stored bundles are compared on these scenes, so the pixels for a seed must never change.
"""

import math
import string

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

TEXTURE_SIZE, SUPERSAMPLING = 384, 2
CANVAS_SIZE = TEXTURE_SIZE * SUPERSAMPLING
LAYER_COUNT = 3


class SceneRenderer:
    """Renders three textured, slanted layers that occlude one another."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._textures = [generate_texture(self._rng) for _ in range(LAYER_COUNT)]
        self._masks = [generate_mask(self._rng) for _ in range(LAYER_COUNT)]

    def render(self, view_count: int, height: int, width: int, max_disparity: float = 2.0) -> np.ndarray:
        """Return FP32 RGB of shape [view_count, view_count, height, width, 3]. `max_disparity` is in px/view."""
        view_x, view_y = compute_view_offsets(range(view_count))
        y, x = torch.arange(height)[:, None] - height / 2, torch.arange(width) - width / 2
        layer_order = self._rng.choice(LAYER_COUNT, LAYER_COUNT, replace=False)
        depths = np.sort(self._rng.uniform(-1, 1, LAYER_COUNT)) * self._rng.choice([-1, 1])
        scene = None
        for layer, depth in zip(layer_order, depths.tolist(), strict=True):
            slant_y, slant_x = (self._rng.uniform(-0.2, 0.2, 2) / max(height, width, 128)).tolist()
            disparity = max_disparity * (0.8 * depth + slant_y * y + slant_x * x)
            points = torch.stack(torch.broadcast_tensors(x + disparity * view_x, y + disparity * view_y), -1)
            color = self._map_texture(self._textures[layer], points)
            scene = color if scene is None else scene.lerp(color, self._map_texture(self._masks[layer], points))
        assert scene is not None
        return scene.contiguous().numpy()

    def _map_texture(self, texture: Tensor, points: Tensor) -> Tensor:
        """Sample `texture` at the (x, y) `points`, under a random rotation, zoom and translation."""
        angle, zoom = self._rng.normal(0, 0.25), self._rng.uniform(0.6, 1.1) * 2 / TEXTURE_SIZE
        rotation = zoom * torch.tensor([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        grid = points @ rotation + torch.tensor(self._rng.uniform(-0.3, 0.3, 2).tolist())
        return sample_textures(texture[None], grid[None], "bicubic")[0].clamp(0, 1)


def compute_view_offsets(view_indices: range, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Return the x and y offsets of `view_indices` from their center, which broadcast over [u, v, y, x]."""
    indices = torch.arange(view_indices.start, view_indices.stop, view_indices.step, device=device)
    offsets = indices - (view_indices[0] + view_indices[-1]) / 2
    return offsets.view(-1, 1, 1), offsets.view(-1, 1, 1, 1)


def sample_textures(textures: Tensor, grid: Tensor, interpolation: str) -> Tensor:
    """Sample mirror-tiled `textures` [N, C, H, W] at `grid` [N, u, v, y, x, 2]. Return [N, u, v, y, x, C]."""
    samples = F.grid_sample(textures, grid.flatten(1, 3), interpolation, "reflection", align_corners=False)
    return samples.movedim(1, -1).reshape(*grid.shape[:-1], -1)


def generate_texture(rng: np.random.Generator) -> Tensor:
    """Return an RGB texture [3, TEXTURE_SIZE, TEXTURE_SIZE] of shapes, text and stripes."""
    tint = rng.uniform(95, 165, 3)

    def sample_color() -> tuple[int, ...]:
        return tuple((tint + rng.normal(0, 60) + rng.normal(0, 10, 3)).clip(0, 255).astype(int).tolist())

    canvas, draw = create_canvas("RGB", sample_color())
    for radius in sample_power_law_radii(14, 0.01, 200, rng):
        x, y = rng.uniform(0, CANVAS_SIZE, 2).tolist()
        kind = rng.random()
        if kind < 0.15:
            word = "".join(rng.choice(list(string.ascii_uppercase + string.digits), 5))
            draw.text((x, y), word, sample_color(), ImageFont.load_default(int(rng.integers(32, 72))))
        elif kind < 0.25:
            fill, pitch = sample_color(), int(rng.integers(14, 30))
            direction = np.exp(1j * rng.uniform(0, math.pi))
            for start in complex(x, y) + 1j * direction * pitch * np.arange(rng.integers(2, 7)):
                end = start + 5 * radius * direction
                draw.line([start.real, start.imag, end.real, end.imag], fill, pitch // 2)
        else:
            _draw_shape(draw, x, y, radius, sample_color(), rng)
    return torch.tensor(downsample_canvas(canvas)).movedim(-1, 0) / 255


def generate_mask(rng: np.random.Generator) -> Tensor:
    """Return an alpha mask [1, TEXTURE_SIZE, TEXTURE_SIZE] of ten large shapes."""
    canvas, draw = create_canvas("L")
    for x, y in rng.uniform(0, CANVAS_SIZE, (10, 2)).tolist():
        _draw_shape(draw, x, y, rng.uniform(50, 130), (255,), rng)
    return torch.tensor(downsample_canvas(canvas))[None] / 255


def _draw_shape(
    draw: ImageDraw.ImageDraw, x: float, y: float, radius: float, fill: tuple[int, ...], rng: np.random.Generator
) -> None:
    side_count = int(rng.integers(3, 8))
    if side_count > 5:
        draw.circle((x, y), radius, fill)
    else:
        draw.regular_polygon((x, y, radius), side_count, rng.uniform(0, 360), fill)


def sample_power_law_radii(min_radius: float, area_ratio: float, count: int, rng: np.random.Generator) -> list[float]:
    """Return `count` scale-invariant radii, largest first. `area_ratio` is the minimum area over the maximum."""
    return np.sort(min_radius / np.sqrt(rng.uniform(area_ratio, 1, count)))[::-1].tolist()


def create_canvas(mode: str, background: int | tuple[int, ...] = 0) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    canvas = Image.new(mode, (CANVAS_SIZE, CANVAS_SIZE), background)
    return canvas, ImageDraw.Draw(canvas)


def downsample_canvas(canvas: Image.Image) -> np.ndarray:
    """Return the supersampled `canvas` as uint8 pixels at TEXTURE_SIZE."""
    return np.asarray(canvas.resize((TEXTURE_SIZE, TEXTURE_SIZE), Image.Resampling.BICUBIC))
