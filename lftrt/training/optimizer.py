"""The Muon optimizer: momentum with orthogonalized updates, which converges in far fewer steps than Adam."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

MIN_MATRIX_SIZE = 16
MOMENTUM, WEIGHT_DECAY = 0.92, 0.03
ADAM_UPDATE_RMS = 0.2  # of a typical Adam update at a learning rate of 1; it lets both share one learning rate
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # Jordan et al.'s polynomial


class MuonWithAdam(torch.optim.Adam):
    """Muon on weight matrices and Adam on the rest, with the global gradient norm scaled to 1.

    PyTorch's own Muon processes one matrix at a time, in BF16, which on a CPU costs more than a small network's step.
    """

    found_inf: Tensor  # FP32, and 1 to skip the next step; the caller or GradScaler sets it, as for any fused optimizer

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, lr, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = [weight.grad for group in self.param_groups for weight in group["params"]]
        torch._foreach_div_(gradients, nn.utils.get_total_norm(gradients) + 1e-12)
        self.grad_scale = None  # the normalization has removed GradScaler's scale
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in filter(_is_matrix, group["params"]):
                weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update_matrices(weights, group["lr"])
        super().step()

    def _update_matrices(self, weights: list[Tensor], learning_rate: float) -> None:
        """Apply Muon to `weights`, which have one shape, and clear their gradients so that Adam skips them."""
        step_gain = 1 - self.found_inf.squeeze()
        gradients = torch.stack([weight.grad.flatten(1) for weight in weights])  # type: ignore[union-attr]
        gradients.nan_to_num_(0, 0, 0)  # so that a `step_gain` of 0 cancels them
        state = self.state[weights[0]]
        state.setdefault("step", torch.zeros(()))  # Adam expects it in every state that it restores
        momentum = state.setdefault("momentum", torch.zeros_like(gradients))
        momentum.lerp_(gradients, step_gain * (1 - MOMENTUM))
        updates = _orthogonalize(gradients.lerp(momentum, MOMENTUM))
        updates *= step_gain * (learning_rate * ADAM_UPDATE_RMS * math.sqrt(max(updates.shape[1:])))
        torch._foreach_mul_(weights, 1 - step_gain * (learning_rate * WEIGHT_DECAY))
        torch._foreach_sub_(weights, updates.reshape(-1, *weights[0].shape).unbind())
        for weight in weights:
            weight.grad = None


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring every singular value of `matrices` near 1, by Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(
            matrices, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear
        )
    return matrices


def _is_matrix(weight: Tensor) -> bool:
    return min(len(weight), weight[0].numel()) >= MIN_MATRIX_SIZE
