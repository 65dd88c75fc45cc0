"""How the papers score a network of each task."""

import math
from dataclasses import dataclass

import numpy as np

from runtime.geometry import Geometry


@dataclass(frozen=True)
class EvaluationProtocol:
    tile: int
    size_multiple: int = 1  # the ground truth is cropped to a multiple of this
    border: int = 0  # pixels at each edge that the metrics exclude
    sample_covariance: bool = True  # in SSIM

    def crop_border(self, views: np.ndarray) -> np.ndarray:
        interior = slice(self.border, -self.border or None)
        return views[..., interior, interior]


def get_protocol(task: Geometry) -> EvaluationProtocol:
    """Return LFAMF's protocol if `task` only adds views, and otherwise BasicLFSR's, which L2FMamba follows."""
    if task.is_angular and task.scale == 1:
        return EvaluationProtocol(tile=128, border=22, sample_covariance=False)
    return EvaluationProtocol(tile=32, size_multiple=math.lcm(4, task.scale))
