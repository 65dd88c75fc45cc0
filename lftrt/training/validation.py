"""Measures luma PSNR on a fixed set of held-out crops."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from export.evaluation_protocol import get_protocol
from export.models.model import Model
from export.models.training_module import TrainingModule
from runtime.backends.torch import use_inference_settings
from runtime.geometry import Geometry
from runtime.image import to_float

from ..evaluation.metrics import Scene, compute_view_psnrs
from .synthetic import SyntheticSceneGenerator

SEED = 1_000_003  # of the crop positions and the textures; far from the usual training seeds
MAX_DISPARITY = 3.0


@dataclass(frozen=True)
class ValidationSet:
    geometry: Geometry
    crops: list[Scene]

    @classmethod
    def from_scenes(
        cls, model: Model, geometry: Geometry, scenes: list[np.ndarray], min_crop_count: int, max_input_size: int
    ) -> "ValidationSet":
        """Take equally many crops from each of `scenes`, or render synthetic ones if `scenes` is empty."""
        rng = np.random.default_rng(SEED)
        size = max_input_size * geometry.scale
        if scenes:
            count, multiple = -(-min_crop_count // len(scenes)), model.tile_multiple * geometry.scale
            targets = [crop for scene in scenes for crop in _crop_scene(scene, count, size, multiple, rng)]
        else:
            generator, view_indices = SyntheticSceneGenerator(SEED), range(geometry.views_out)
            renders = (generator.render(1, view_indices, size, MAX_DISPARITY, rng) for _ in range(min_crop_count))
            targets = [luma[0].numpy() for luma, _ in renders]
        crops = [Scene(np.ascontiguousarray(geometry.make_network_input(target)), target) for target in targets]
        return cls(geometry, crops)

    @property
    def sha256(self) -> str:
        """A digest of the crops' means, rounded because another machine may render the last bits differently."""
        return hashlib.sha256(
            repr([round(float(crop.ground_truth.mean()), 3) for crop in self.crops]).encode()
        ).hexdigest()

    @torch.no_grad()
    def compute_psnr(self, module: TrainingModule) -> float:
        """Return the PSNR of `module` in FP32, regardless of the training precision."""
        device = next(module.parameters()).device
        with use_inference_settings():
            return self._compute_mean_psnr(
                lambda frame: module.eval().predict_luma(torch.tensor(frame[None], device=device))[0].cpu().numpy()
            )

    def compute_baseline_psnr(self) -> float:
        return self._compute_mean_psnr(self.geometry.interpolate_baseline)

    def _compute_mean_psnr(self, predict: Callable[[np.ndarray], np.ndarray]) -> float:
        """Score `predict` by the evaluation protocol of its task, with a narrower border on small crops."""
        task_protocol, psnrs = get_protocol(self.geometry), []
        for crop in self.crops:
            border = min(task_protocol.border, min(crop.ground_truth.shape[2:]) // 4)
            protocol = replace(task_protocol, border=border)
            psnrs.append(
                np.nanmean(
                    compute_view_psnrs(predict(crop.frame).clip(0, 1), crop.ground_truth, self.geometry, protocol)
                )
            )
        return float(np.mean(psnrs))


def _crop_scene(scene: np.ndarray, count: int, size: int, multiple: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return `count` crops of `scene`, evenly spaced in x and random in y."""
    height, width = (min(size, length - length % multiple) for length in scene.shape[2:])
    lefts = np.linspace(0, scene.shape[3] - width, 2 * count + 1)[1::2].astype(int)
    tops = rng.integers(scene.shape[2] - height + 1, size=count)
    return [to_float(scene[:, :, y : y + height, x : x + width]) for y, x in zip(tops, lefts, strict=True)]
