"""L2FMamba's training loss."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...network import Network
from ...training_module import TrainingBatch, TrainingModule, compute_log_rmse, compute_masked_mean, upload_tensor
from ..reference import L2FMamba, add_bicubic_skip
from .scan import run_differentiable_scan

DISPARITY_DECAY_SLOPE, MIN_DISPARITY_FACTOR = 1.5, 0.03  # of the disparity loss weight's linear decay over a phase
NOISE_FLOOR_PER_SCALE = 0.00125  # of the log RMS error, times the network's scale
TAP_COLUMNS = 16  # the 9 taps, padded for tensor cores


@dataclass(frozen=True, kw_only=True)
class L2FMambaObjective:
    """The sum of the enabled loss terms."""

    use_l1: bool = True  # its steadier gradients converge faster
    use_rmse: bool = True  # the error that PSNR measures
    disparity_weight: float = 0.0  # of an auxiliary loss on synthetic disparity, which makes the blocks compare views
    drop_path_rate: float = 0.0  # of the last layer's mixer; it rises linearly with depth

    def create_module(self, network: Network) -> TrainingModule:
        assert isinstance(network, L2FMamba)
        return L2FMambaTrainingModule(network, self)

    def compute_image_loss(self, errors: Tensor, scale: int) -> Tensor:
        loss = errors.abs().mean() if self.use_l1 else errors.new_zeros(())
        return loss + errors.flatten(1).square().mean(1).sqrt().mean() if self.use_rmse else loss


@dataclass(frozen=True, kw_only=True)
class LogRmseObjective(L2FMambaObjective):
    """Each patch's log RMS error, which is its PSNR up to a factor. It replaces both of the base class's terms."""

    def compute_image_loss(self, errors: Tensor, scale: int) -> Tensor:
        return compute_log_rmse(errors.flatten(1, 3), NOISE_FLOOR_PER_SCALE * scale)


class L2FMambaTrainingModule(TrainingModule):
    network: L2FMamba

    def __init__(self, network: L2FMamba, objective: L2FMambaObjective) -> None:
        super().__init__()
        self.network = network.requires_grad_()
        self.objective = objective
        head_count = network.config.blocks if objective.disparity_weight else 0
        self.disparity_heads = nn.ModuleList(nn.Linear(network.config.channels, 1) for _ in range(head_count))

    def compute_loss(self, batch: TrainingBatch, progress: float) -> Tensor:
        stem = self.network.compute_stem_features(batch.inputs)
        block_outputs = self.network.compute_block_outputs(
            stem, run_differentiable_scan, self.sample_drop_path_gains(batch.inputs)
        )
        features = self.network.aggregate_features(stem, block_outputs)
        errors = upsample_by_taps(self.network, batch.inputs, features) - batch.targets
        loss = self.objective.compute_image_loss(errors, self.network.config.scale)
        if self.disparity_heads:
            weight = self.objective.disparity_weight * max(MIN_DISPARITY_FACTOR, 1 - DISPARITY_DECAY_SLOPE * progress)
            loss = loss + weight * self._compute_disparity_loss(block_outputs, batch.disparities)
        return loss

    def predict_luma(self, inputs: Tensor) -> Tensor:
        return self.network(inputs, run_differentiable_scan)

    def sample_drop_path_gains(self, inputs: Tensor) -> list[Tensor] | None:
        """Return each layer's mixer gain per sample of `inputs`: 0 if dropped, else 1 / (1 - drop rate)."""
        if not self.objective.drop_path_rate:
            return None
        drop_rates = torch.linspace(0, self.objective.drop_path_rate, len(self.network.layers))[:, None]
        is_kept = torch.rand(len(drop_rates), len(inputs)) >= drop_rates  # on the CPU, whose RNG state is saved
        return list(upload_tensor(is_kept / (1 - drop_rates), inputs.device)[..., None, None, None, None, None])

    def _compute_disparity_loss(self, block_outputs: list[Tensor], disparities: Tensor) -> Tensor:
        pooled = F.avg_pool2d(disparities.flatten(0, 1), self.network.config.scale)
        token_disparities = pooled.unflatten(0, disparities.shape[:2])
        errors = []
        for head, tokens in zip(self.disparity_heads, block_outputs, strict=True):
            estimate = head(F.layer_norm(tokens.float(), tokens.shape[-1:])).squeeze(-1)
            errors.append(compute_masked_mean((estimate - token_disparities.nan_to_num()).abs(), token_disparities))
        return torch.stack(errors).mean()


def upsample_by_taps(network: L2FMamba, luma: Tensor, features: Tensor) -> Tensor:
    """Compute `network.upsample_features(luma, features)` without shuffling or convolving a full-size feature map.

    A matmul reduces each output pixel's channels to the last convolution's nine taps, and `fold` sums those.
    """
    batch, rows, columns, height, width, channels = features.shape
    scale = network.config.scale
    expand_weight = network.expand.weight.reshape(channels, scale**2, channels).transpose(0, 1).flatten(0, 1)
    tap_weight = F.pad(network.last.weight.reshape(channels, 9).flip(1), (0, TAP_COLUMNS - 9))
    taps = F.leaky_relu(F.linear(features, expand_weight), 0.1).reshape(-1, channels) @ tap_weight
    taps = taps[:, :9].reshape(batch, rows, columns, height, width, scale, scale, 9).permute(0, 7, 1, 3, 5, 2, 4, 6)
    size = rows * height * scale, columns * width * scale
    return add_bicubic_skip(F.fold(taps.reshape(batch, 9, -1).float(), size, 3, padding=1), luma, scale)
