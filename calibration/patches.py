"""Samples a diverse, reproducible set of calibration patches from light fields."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime.errors import InputError
from runtime.geometry import Geometry
from runtime.image import extract_planes

CANDIDATES_PER_SCENE = 64


class PatchStatistics(NamedTuple):
    """The features for diversity sampling, on comparable scales."""

    brightness: float
    texture: float
    parallax: float


@dataclass(frozen=True)
class Patch:
    """FP32 luma: the network's input, and the ground truth if the light field has every output view."""

    scene_index: int
    frame: np.ndarray
    ground_truth: np.ndarray | None

    @property
    def statistics(self) -> PatchStatistics:
        texture = float(np.abs(np.diff(self.frame[0, 0])).mean()) + 1e-4
        parallax = float(np.abs(self.frame[0, 0] - self.frame[-1, -1]).mean()) / texture + 0.1
        brightness = 4 * float(self.frame.mean())
        return PatchStatistics(brightness, np.log(texture), np.log(parallax))


@dataclass(frozen=True)
class PatchSplit:
    """Two sets with no pixel in common: `calibration` sets the ranges, and `validation` measures accuracy."""

    calibration: list[Patch]
    validation: list[Patch]

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for patch in self.calibration + self.validation:
            digest.update(patch.frame.tobytes() + (b"" if patch.ground_truth is None else patch.ground_truth.tobytes()))
        return digest.hexdigest()


def sample_patches(
    scenes: Iterable[np.ndarray], geometry: Geometry, patch_size: int, patch_count: int, seed: int = 0
) -> PatchSplit:
    """Sample up to `patch_count` patches per set, `patch_size` input pixels wide. Hold one of `scenes` at a time."""
    rng = np.random.default_rng(seed)
    selected: list[Patch] = []
    for scene_index, views in enumerate(scenes):
        candidates = _crop_candidates(scene_index, views, geometry, patch_size, rng)
        selected = _select_diverse_patches([*selected, *candidates], 2 * patch_count)
    if len(selected) < 2:
        size = patch_size * geometry.scale
        raise InputError(
            f"calibration requires at least 2 patches of {size}x{size} pixels, got {len(selected)}; "
            "pass larger light fields"
        )
    selected.sort(key=lambda patch: patch.scene_index)  # so that each scene is in both sets
    return PatchSplit(calibration=selected[::2], validation=selected[1::2])


def subsample_patches(patches: Sequence[Patch], max_count: int) -> Sequence[Patch]:
    """Return up to `max_count` evenly spaced `patches`, which cover as many scenes as possible."""
    return patches[:: math.ceil(len(patches) / max_count)]


def _crop_candidates(
    scene_index: int, views: np.ndarray, geometry: Geometry, patch_size: int, rng: np.random.Generator
) -> list[Patch]:
    """Crop `views` to cells of a randomly offset grid, so that no two patches overlap."""
    size = patch_size * geometry.scale
    tops, lefts = (range(rng.integers(length % size + 1), length - size + 1, size) for length in views.shape[2:4])
    patches = []
    for cell_index in rng.permutation(len(tops) * len(lefts))[:CANDIDATES_PER_SCENE]:
        top = tops[cell_index // len(lefts)]
        left = lefts[cell_index % len(lefts)]
        luma = extract_planes(views[:, :, top : top + size, left : left + size])["luma"]
        frame = np.ascontiguousarray(geometry.make_network_input(luma))
        patches.append(Patch(scene_index, frame, luma if len(views) == geometry.views_out else None))
    return patches


def _select_diverse_patches(patches: list[Patch], max_count: int) -> list[Patch]:
    """Select up to `max_count` of `patches` by farthest-point sampling, round-robin over the scenes."""
    points = np.array([patch.statistics for patch in patches])
    scene_indices = np.array([patch.scene_index for patch in patches])
    distances = np.full(len(patches), np.inf)  # to the nearest selected patch
    scene_counts = np.zeros(len(patches))  # the number of selected patches from each patch's scene
    selected = []
    for _ in range(min(max_count, len(patches))):
        index = int(np.where(scene_counts == scene_counts.min(), distances, -1).argmax())
        selected.append(patches[index])
        distances = np.minimum(distances, np.linalg.norm(points - points[index], axis=1))
        scene_counts[scene_indices == scene_indices[index]] += 1
        scene_counts[index] = np.inf
    return selected
