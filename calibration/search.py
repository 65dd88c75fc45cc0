"""Measures accuracy loss, and searches for the largest set of layers that meets an accuracy budget."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .patches import Patch

DEFAULT_BUDGET_DB = 0.1  # PSNR loss against ground truth
MIN_PARITY_DB = 55.0  # PSNR against FP32, for scenes without ground truth
MSE_EPSILON = 1e-12


@dataclass(frozen=True)
class AccuracyLoss:
    """The worst scene's metrics, in dB. The field names are keys of calibration.json."""

    loss: float | None  # of PSNR against ground truth
    parity: float | None  # PSNR against FP32, over the scenes without ground truth

    def is_within(self, budget: float) -> bool:
        return (self.loss is None or self.loss <= budget) and (self.parity is None or self.parity >= MIN_PARITY_DB)

    def __str__(self) -> str:
        clauses = []
        if self.loss is not None:
            clauses.append(f"a loss of {self.loss:.3f} dB against ground truth")
        if self.parity is not None:
            clauses.append(f"{self.parity:.1f} dB against FP32 (limit {MIN_PARITY_DB:.0f})")
        return " and ".join(clauses)


def compute_accuracy_loss(
    patches: Sequence[Patch], outputs: Sequence[np.ndarray], fp32_outputs: Sequence[np.ndarray], border: int
) -> AccuracyLoss:
    """Compare `outputs` with `fp32_outputs`, for each scene of `patches`.

    Exclude `border` pixels: errors at the edge of a patch are far larger than quantization errors.
    """
    interior = slice(border, -border or None)
    scene_errors = defaultdict(list)
    for patch, output, fp32_output in zip(patches, outputs, fp32_outputs, strict=True):
        target = fp32_output if patch.ground_truth is None else patch.ground_truth
        mse_pair = [np.mean((views - target)[..., interior, interior] ** 2) for views in (output, fp32_output)]
        scene_errors[patch.scene_index, patch.ground_truth is not None].append(mse_pair)

    losses = []
    parities = []
    for (_, has_ground_truth), mse_pairs in scene_errors.items():
        mean_squares = np.nan_to_num(np.mean(mse_pairs, 0), nan=1, posinf=1)
        error_db, fp32_error_db = 10 * np.log10(mean_squares + MSE_EPSILON)
        if has_ground_truth:
            losses.append(float(error_db - fp32_error_db))
        else:
            parities.append(-float(error_db))
    return AccuracyLoss(loss=max(losses, default=None), parity=min(parities, default=None))


def find_longest_prefix(names: Sequence[str], predicate: Callable[[Sequence[str]], bool]) -> list[str]:
    """Bisect `names`, least sensitive first, and return the longest prefix for which `predicate` returned True."""
    accepted_length = 0
    rejected_length = len(names) + 1
    length = len(names)  # the full list is the most likely result
    while rejected_length - accepted_length > 1:
        if predicate(names[:length]):
            accepted_length = length
        else:
            rejected_length = length
        length = (accepted_length + rejected_length) // 2
    return list(names[:accepted_length])
