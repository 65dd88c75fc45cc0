"""Loads light fields as 16-bit luma, splits off a validation set, and samples training batches.

A batch depends only on its seed and step, so a resumed run gets the same batches.
"""

import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from export.models.training import Phase
from export.models.training_module import TrainingBatch, upload_tensor
from runtime import InputError
from runtime.geometry import Geometry
from runtime.image import extract_planes, quantize_array, to_float

from ..inputs import ReadOptions, find_scenes, read_ground_truth
from .synthetic import BLACK_LEVEL, WHITE_LEVEL, ParameterSampler, SyntheticSceneGenerator

MIN_PATCH_SIZE = 4
MAX_DATASET_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
SCENES_PER_VALIDATION_SCENE, MAX_VALIDATION_SCENES = 8, 16
STRIP_COUNT = 4  # with too few scenes to hold one out, the last of this many strips of each is held out

SYNTHETIC_EPOCH_PATCHES = 10_000
EPOCH_STRIDE = 16  # input pixels
FILTER_RADIUS = 2  # input pixels that the downsampling filter reads beyond a patch
NOISE_PROBABILITY, MAX_NOISE_STD = 0.1, 0.012  # on synthetic inputs, so that sensor noise is not upsampled as detail
CONTRAST_GAIN_RANGE, BRIGHTNESS_RANGE, INVERSION_PROBABILITY = (0.5, 1.65), (0.2, 0.7), 1 / 3  # of augmented patches


def load_scenes(paths: list[Path], geometry: Geometry, read_options: ReadOptions) -> list[np.ndarray]:
    """Return the uint16 luma [U, V, H, W] of each light field in `paths`."""
    scenes, total_bytes = [], 0
    min_size = STRIP_COUNT * MIN_PATCH_SIZE * geometry.scale
    for path in tqdm(find_scenes(paths), "reading", unit="scene", leave=False, disable=None):
        views = read_ground_truth(path, geometry, read_options)
        if (total_bytes := total_bytes + 2 * math.prod(views.shape[:4])) > MAX_DATASET_BYTES:
            raise InputError(
                f"the scenes up to {path} need {total_bytes / 2**30:.1f} GiB, but the limit is half of this machine's "
                f"memory, {MAX_DATASET_BYTES / 2**30:.1f} GiB; pass fewer scenes"
            )
        height, width = views.shape[2:4]
        if min(height, width) < min_size:
            raise InputError(f"{path} has {height}x{width} views; training needs at least {min_size}x{min_size}")
        rows = (extract_planes(row[None])["luma"] for row in views)
        scenes.append(np.concatenate([quantize_array(row, np.dtype(np.uint16)) for row in rows]))
    return scenes


def split_scenes(scenes: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray], str]:
    """Split `scenes` into disjoint training and validation sets. Return both, and a description of the second."""
    if count := min(len(scenes) // SCENES_PER_VALIDATION_SCENE, MAX_VALIDATION_SCENES):
        held_out = np.linspace(len(scenes) - 1, 0, count, endpoint=False).round().astype(int).tolist()
        training_scenes = [scene for index, scene in enumerate(scenes) if index not in held_out]
        return training_scenes, [scenes[index] for index in held_out], f"{count} of the {len(scenes)} scenes"
    parts = [np.split(scene, [scene.shape[2] - scene.shape[2] // STRIP_COUNT], 2) for scene in scenes]
    return [upper for upper, _ in parts], [lower for _, lower in parts], "the bottom quarter of each scene"


@dataclass(frozen=True)
class PatchSampler:
    """Renders `synthetic_fraction` of the patches with `generator`, and crops the others from `scenes`."""

    geometry: Geometry
    scenes: list[np.ndarray]
    generator: SyntheticSceneGenerator | None
    synthetic_fraction: float
    device: str = "cpu"

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256(repr(self.synthetic_fraction).encode())
        for scene in self.scenes:
            digest.update(np.ascontiguousarray(scene).data)
        digest.update(self.generator.photograph_digest if self.generator else b"")
        return digest.hexdigest()

    def count_epoch_patches(self, patch_size: int) -> int:
        """Count the patches of `patch_size` input pixels in the scenes, at EPOCH_STRIDE."""
        if not self.scenes:
            return SYNTHETIC_EPOCH_PATCHES
        input_sizes = np.array([scene.shape[2:] for scene in self.scenes]) // self.geometry.scale
        return int(((input_sizes - patch_size) // EPOCH_STRIDE + 1).prod(1).sum())

    def sample_batch(self, phase: Phase, step: int, seed: tuple[int, ...]) -> TrainingBatch:
        rng = np.random.default_rng([*seed, step])
        size = phase.patch_sizes[step % len(phase.patch_sizes)] * self.geometry.scale
        synthetic_count = int(rng.binomial(phase.batch_size, self.synthetic_fraction))
        sources = (self._render_patches, synthetic_count), (self._crop_patches, phase.batch_size - synthetic_count)
        batches = [sample(count, phase, size, rng) for sample, count in sources if count]
        return TrainingBatch(*map(torch.cat, zip(*batches, strict=True)))

    @property
    def _margin(self) -> int:
        """The extra pixels around a target that downsampling reads."""
        return 0 if self.geometry.is_angular else FILTER_RADIUS * self.geometry.scale

    def _render_patches(self, count: int, phase: Phase, size: int, rng: np.random.Generator) -> TrainingBatch:
        assert self.generator
        view_indices = range(0, self.geometry.views_out, phase.view_stride)
        targets, disparities = self.generator.render(
            count, view_indices, size + 2 * self._margin, phase.max_disparity, rng, phase.miscalibrated_fraction
        )
        batch = self._make_batch(targets, disparities)
        if self.geometry.is_angular:
            return batch
        sampler = ParameterSampler(count, rng, self.device)
        noise = sampler.sample_normal_like(batch.inputs) * sampler.sample_uniform(0, MAX_NOISE_STD)
        return batch._replace(inputs=batch.inputs + noise * sampler.sample_bernoulli(NOISE_PROBABILITY))

    def _crop_patches(self, count: int, phase: Phase, size: int, rng: np.random.Generator) -> TrainingBatch:
        crop = self._crop_with_augmentation if phase.use_augmentation else self._crop_by_area
        stride = phase.view_stride
        patches = [flip_and_transpose(crop(size, rng), rng)[::stride, ::stride] for _ in range(count)]
        targets = upload_tensor(torch.from_numpy(np.stack(patches)), self.device)
        return self._make_batch(targets, torch.full_like(targets, torch.nan))

    def _make_batch(self, targets: Tensor, disparities: Tensor) -> TrainingBatch:
        if self.geometry.is_angular:
            corner_stride = targets.shape[1] - 1
            return TrainingBatch(targets[:, ::corner_stride, ::corner_stride], targets, disparities)
        inner = slice(self._margin, -self._margin)
        inputs = _downsample_and_crop(targets, self.geometry.scale)
        return TrainingBatch(inputs, targets[..., inner, inner], disparities[..., inner, inner])

    def _crop_by_area(self, size: int, rng: np.random.Generator) -> np.ndarray:
        areas = np.array([scene[0, 0].size for scene in self.scenes])
        return crop_patch(self.scenes[rng.choice(len(areas), p=areas / areas.sum())], size, self._margin, 0, rng)

    def _crop_with_augmentation(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Crop a uniformly chosen scene at a random focus, contrast and brightness, so that few do not overfit."""
        scene = self.scenes[rng.integers(len(self.scenes))]
        can_shift = min(scene.shape[2:]) >= size + len(scene) - 1
        views = crop_patch(scene, size, self._margin, int(rng.integers(-1, 2)) if can_shift else 0, rng)
        gain = math.exp(rng.uniform(*np.log(CONTRAST_GAIN_RANGE))) * (-1 if rng.random() < INVERSION_PROBABILITY else 1)
        return ((views - views.mean()) * gain + rng.uniform(*BRIGHTNESS_RANGE)).clip(BLACK_LEVEL, WHITE_LEVEL)


def crop_patch(scene: np.ndarray, size: int, margin: int, shift: int, rng: np.random.Generator) -> np.ndarray:
    """Crop a random square of `size` from `scene`, moving it by `shift` pixels per view.

    The square has an extra `margin`, which is mirrored at the scene's edges.
    """
    view_indices = np.arange(len(scene))
    offsets = shift * view_indices - min(shift * view_indices)
    indices = []
    for length in scene.shape[2:]:
        starts = rng.integers(length - size - offsets.max() + 1) + offsets
        indices.append(np.pad(np.arange(length), margin, "symmetric")[starts[:, None] + np.arange(size + 2 * margin)])
    rows, columns = indices
    return to_float(np.array([[scene[u, v][np.ix_(rows[u], columns[v])] for v in view_indices] for u in view_indices]))


def flip_and_transpose(views: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply one of the eight dihedral transforms to both pixel and view axes of `views`, preserving the parallax."""
    flip_y, flip_x, transpose = rng.integers(2, size=3)
    if flip_y:
        views = np.flip(views, (0, 2))
    if flip_x:
        views = np.flip(views, (1, 3))
    return np.ascontiguousarray(views.transpose(1, 0, 3, 2) if transpose else views)


def _downsample_and_crop(targets: Tensor, scale: int) -> Tensor:
    """Downsample `targets` by `scale`, and crop the edges, where PyTorch's antialiased bicubic is not MATLAB's."""
    inputs = F.interpolate(targets.flatten(1, 2), scale_factor=1 / scale, mode="bicubic", antialias=True)
    return inputs[..., FILTER_RADIUS:-FILTER_RADIUS, FILTER_RADIUS:-FILTER_RADIUS].unflatten(1, targets.shape[1:3])
