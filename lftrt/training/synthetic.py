"""Generates camera-like light fields with ground-truth disparity, on the training device.

A whole batch is rendered at once, or a GPU would be launch-bound. Its axes are [scene, u, v, y, x].
"""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from export.scenes import TEXTURE_SIZE, compute_view_offsets, sample_textures

from .textures import generate_textures_and_masks, read_photograph_textures

BLACK_LEVEL, WHITE_LEVEL = 16 / 255, 235 / 255  # of MATLAB's luma
LAYER_PROBABILITIES = 1.0, 0.85, 0.5  # that a scene has each layer, back to front
CONTRAST_RANGE = 0.2, 1.3
ZOOM_RANGE = 0.55, 1.35  # texels per pixel: below 1 a layer looks defocused
MAX_SLANT = 0.008  # disparity per pixel
WAVES = (0.25, 0.04), (0.08, 0.12)  # per surface: maximum amplitude in disparity, typical radians per pixel
SPECULAR_PROBABILITY, MAX_SPECULAR_GAIN = 0.25, 0.3  # per scene; relative to its contrast
MAX_SKEW, MAX_VIEW_JITTER = 0.06, 0.15  # of a miscalibrated camera array: in view spacings; in pixels

Points = tuple[Tensor, Tensor]  # x and y


class ParameterSampler:
    """Samples one value per scene on `device`. Each result broadcasts over [scene, u, v, y, x]."""

    def __init__(self, scene_count: int, rng: np.random.Generator, device: str) -> None:
        self.device = device
        self._scene_count = scene_count
        self._generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))

    def sample_uniform(self, low: float = 0, high: float = 1) -> Tensor:
        return self._allocate().uniform_(low, high, generator=self._generator)

    def sample_normal(self, std: float = 1) -> Tensor:
        return self._allocate().normal_(0, std, generator=self._generator)

    def sample_bernoulli(self, probability: float) -> Tensor:
        return self.sample_uniform() < probability

    def sample_sign(self, negative_probability: float = 0.5) -> Tensor:
        return 1.0 - 2 * self.sample_bernoulli(negative_probability)

    def sample_from(self, options: Tensor) -> Tensor:
        """Select one entry per scene along the first axis of `options`."""
        indices = torch.randint(len(options), (self._scene_count,), generator=self._generator, device=self.device)
        return options[indices]

    def sample_normal_per_view(self, view_count: int) -> Tensor:
        return self.sample_normal_like(self._allocate(view_count))

    def sample_normal_like(self, values: Tensor) -> Tensor:
        return torch.randn(values.shape, generator=self._generator, device=self.device)

    def _allocate(self, view_count: int = 1) -> Tensor:
        return torch.empty(self._scene_count, view_count, view_count, 1, 1, device=self.device)


class SyntheticSceneGenerator:
    """Renders up to three curved, textured layers with occlusion, reflections, blur, exposure variation and noise."""

    def __init__(self, seed: int, device: str = "cpu", texture_directory: Path | None = None) -> None:
        """Generate the textures for `seed`, and add crops of the photographs in `texture_directory`."""
        crops = read_photograph_textures(texture_directory, seed) if texture_directory else None
        textures, masks = generate_textures_and_masks(seed)
        self.photograph_digest = b"" if crops is None else hashlib.sha256(crops.numpy().round(2).data).digest()
        self._textures = (textures if crops is None else torch.cat([textures, crops])).to(device)
        self._masks = masks.to(device)
        self._device = device

    def render(
        self,
        scene_count: int,
        view_indices: range,
        size: int,
        max_disparity: float,
        rng: np.random.Generator,
        miscalibrated_fraction: float = 0,
    ) -> tuple[Tensor, Tensor]:
        """Return the luma and disparity of `scene_count` scenes, in the views at `view_indices` along each axis.

        On a given device the result depends only on `rng`. Disparity is in pixels per unit of view index.
        """
        sampler = ParameterSampler(scene_count, rng, self._device)
        cameras = _CameraArray(view_indices, size + 2, miscalibrated_fraction, sampler)  # the blur crops 1 px per edge
        contrast = sampler.sample_uniform(*map(math.log, CONTRAST_RANGE)).exp()
        brightness = sampler.sample_uniform(0.15, 0.7)
        layer_threshold = sampler.sample_uniform()
        layer_disparities = _sample_layer_disparities(max_disparity, sampler)
        for layer, probability in enumerate(LAYER_PROBABILITIES):
            surface = _Surface(layer_disparities[layer], sampler)
            # The disparity is that of the surface point that a view sees, which one fixed-point iteration finds.
            disparity = surface.compute_disparity(cameras.project(surface.compute_disparity(cameras.pixels)))
            points = cameras.project(disparity)
            gain = contrast * sampler.sample_uniform(0.6, 1.2) * sampler.sample_sign(negative_probability=0.15)
            offset = brightness + sampler.sample_normal(0.12) * contrast
            luma = offset + gain * _map_textures(self._textures, points, "bicubic", sampler)
            if layer == 0:
                scene, disparities = luma, disparity
            else:
                alpha = _map_textures(self._masks, points, "bilinear", sampler) * (layer_threshold < probability)
                scene = scene.lerp(luma, alpha)
                disparities = torch.where(alpha > 0.5, disparity, disparities)

        # A specular reflection has its own disparity, so the views of real scenes are never exactly photo-consistent.
        specular_gain = contrast * MAX_SPECULAR_GAIN * sampler.sample_uniform() ** 2
        specular_gain = specular_gain * sampler.sample_bernoulli(SPECULAR_PROBABILITY)
        points = cameras.project(layer_disparities[0] + sampler.sample_normal(0.5))
        scene = scene + specular_gain * _map_textures(self._textures, points, "bilinear", sampler)
        return _simulate_camera(scene.clamp(0, 1), sampler), disparities[..., 1:-1, 1:-1]


class _CameraArray:
    """The position of each view, and the coordinates of its pixels."""

    def __init__(
        self, view_indices: range, size: int, miscalibrated_fraction: float, sampler: ParameterSampler
    ) -> None:
        view_x, view_y = compute_view_offsets(view_indices, sampler.device)
        is_miscalibrated = sampler.sample_bernoulli(miscalibrated_fraction)
        skew = is_miscalibrated * sampler.sample_uniform(0, MAX_SKEW)
        self._view_offsets = [
            offset + skew * (view_x * sampler.sample_normal() + view_y * sampler.sample_normal())
            for offset in (view_x, view_y)
        ]

        axis = torch.arange(size, device=sampler.device) - (size - 1) / 2
        jitter = is_miscalibrated * sampler.sample_uniform(0, MAX_VIEW_JITTER)
        x, y = (pixel + jitter * sampler.sample_normal_per_view(len(view_indices)) for pixel in (axis, axis[:, None]))
        self.pixels = x, y

    def project(self, disparity: Tensor) -> Points:
        """Return the point that each pixel sees on a surface at `disparity`."""
        x, y = (pixel.addcmul(disparity, offset) for pixel, offset in zip(self.pixels, self._view_offsets, strict=True))
        return x, y


class _Surface:
    """A slanted plane plus sine waves."""

    def __init__(self, center_disparity: Tensor, sampler: ParameterSampler) -> None:
        self._center_disparity = center_disparity
        max_slope = sampler.sample_uniform(0, MAX_SLANT)
        self._slopes = sampler.sample_uniform(-1, 1) * max_slope, sampler.sample_uniform(-1, 1) * max_slope
        self._waves = [
            (
                max_amplitude * sampler.sample_uniform() ** 2,
                (sampler.sample_normal(frequency), sampler.sample_normal(frequency)),
                sampler.sample_uniform(0, math.tau),
            )
            for max_amplitude, frequency in WAVES
        ]

    def compute_disparity(self, points: Points) -> Tensor:
        disparity = _evaluate_plane(points, self._slopes, self._center_disparity)
        for amplitude, frequencies, phase in self._waves:
            disparity = disparity.addcmul(amplitude, _evaluate_plane(points, frequencies, phase).sin())
        return disparity


def _evaluate_plane(points: Points, slopes: tuple[Tensor, Tensor], offset: Tensor) -> Tensor:
    return offset.addcmul(points[0], slopes[0]).addcmul(points[1], slopes[1])


def _sample_layer_disparities(max_disparity: float, sampler: ParameterSampler) -> Tensor:
    """Return each layer's disparity, back to front. Like real scenes, most use a small part of `max_disparity`."""
    limit = max_disparity * (0.1 + 0.9 * sampler.sample_uniform() ** 1.2)
    spread = sampler.sample_uniform() ** 1.5
    center = sampler.sample_sign() * sampler.sample_uniform().sqrt()
    # Disparity may rise or fall with depth, since reversing both view axes gives an equally valid light field.
    offsets = torch.stack([sampler.sample_uniform(-1, 1) for _ in LAYER_PROBABILITIES]).sort(0).values
    return limit * ((1 - spread) * center + spread * (offsets * sampler.sample_sign()))


def _map_textures(textures: Tensor, points: Points, interpolation: str, sampler: ParameterSampler) -> Tensor:
    """Sample one of `textures` per scene at `points`, under a random similarity transform. Half stay nearly upright."""
    is_rotated = sampler.sample_bernoulli(0.5)
    angle = torch.where(is_rotated, sampler.sample_uniform(0, math.tau), sampler.sample_normal(0.08))
    zoom = sampler.sample_uniform(*ZOOM_RANGE) * (2 / TEXTURE_SIZE)
    cosine, sine = zoom * angle.cos(), zoom * angle.sin()
    rotation = (cosine, -sine), (sine, cosine)
    grid = torch.stack([_evaluate_plane(points, row, sampler.sample_uniform(-0.7, 0.7)) for row in rotation], -1)
    return sample_textures(sampler.sample_from(textures), grid, interpolation)[..., 0]


def _simulate_camera(luma: Tensor, sampler: ParameterSampler) -> Tensor:
    """Apply blur, per-view exposure and noise to `luma`, and map it to limited range. Each edge loses one pixel."""
    blur = sampler.sample_uniform(0, 0.5) * sampler.sample_bernoulli(0.4)
    for _ in range(2):
        luma = luma[..., 1:-1].lerp((luma[..., :-2] + luma[..., 2:]) / 2, blur).mT

    # Exposure has a linear term across the view grid, as from vignetting, and an independent term per view.
    view_count = luma.shape[1]
    exposure_std = sampler.sample_uniform(0, 0.03) * sampler.sample_uniform() * sampler.sample_bernoulli(0.4)
    ramp = torch.linspace(-1, 1, view_count, device=sampler.device).view(-1, 1, 1)
    vignetting = ramp[:, None] * sampler.sample_normal() + ramp * sampler.sample_normal()
    luma = luma * (1 + exposure_std * (vignetting + 0.3 * sampler.sample_normal_per_view(view_count)))

    luma = luma + sampler.sample_normal_like(luma) * (0.0005 + 0.008 * sampler.sample_uniform() ** 3)
    return BLACK_LEVEL + (WHITE_LEVEL - BLACK_LEVEL) * luma.clamp(0, 1)
