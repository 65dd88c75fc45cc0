"""LFAMF's training losses."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...network import Network
from ...training_module import TrainingBatch, TrainingModule, compute_log_rmse, compute_masked_mean
from ..reference import LFAMF, blend_warped_corners
from .afnet_initialization import compute_bilinear_residuals

SMOOTHNESS_WEIGHT = 0.001  # as in the paper
DISPARITY_BORDER = 8  # pixels excluded from GSPNet's loss: the warp reads black there, which favors zero disparity
CROP_BORDER = 2  # pixels of a crop that zero padding affects most
NOISE_FLOOR = 0.002  # of the log RMS error: about a sensor's noise
DISPARITY_FLOOR = 0.05  # pixels per view; it bounds the slope of the square root
DISPARITY_WEIGHT = 5
LEARNED_VIEWS_WEIGHT = 0.1  # of the loss on MFNet's views, which keeps them close to the targets


class PaperTrainingModule(TrainingModule):
    """L1 on the output, the learned views and the geometric views, plus a disparity smoothness term."""

    network: LFAMF

    def __init__(self, network: Network) -> None:
        super().__init__()
        assert isinstance(network, LFAMF)
        self.network = network.requires_grad_()

    def compute_loss(self, batch: TrainingBatch, progress: float) -> Tensor:
        estimates = self.network.compute_estimates(batch.inputs)
        predictions = estimates.luma, estimates.learned, estimates.geometric
        image_loss = sum(F.l1_loss(views, batch.targets) for views in predictions)
        return image_loss + SMOOTHNESS_WEIGHT * compute_smoothness_loss(estimates.disparity)

    def predict_luma(self, inputs: Tensor) -> Tensor:
        return self.network.compute_estimates(inputs).luma


class DisparityTrainingModule(PaperTrainingModule):
    """Trains only GSPNet, on ground-truth disparity and on an image loss, which alone supervises its logits."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.network.requires_grad_(False).gspnet.requires_grad_()

    def compute_loss(self, batch: TrainingBatch, progress: float) -> Tensor:
        target_view_count = batch.targets.shape[1]
        stride = (self.network.config.views - 1) / (target_view_count - 1)
        border = min(DISPARITY_BORDER, batch.targets.shape[-1] // 4)
        disparity, logits = self.network.gspnet(batch.inputs)
        blend = _blend_bilinear(batch.inputs, disparity * stride, logits, target_view_count)
        image_loss = compute_log_rmse(crop_border(blend - batch.targets, border), NOISE_FLOOR)

        true_disparity = batch.disparities[:, target_view_count // 2, target_view_count // 2]
        disparity_errors = (disparity - true_disparity.nan_to_num()).abs()
        # The square root weights subpixel errors above occlusion errors, which no single disparity map can fit.
        disparity_losses = (disparity_errors + DISPARITY_FLOOR).sqrt()
        return image_loss + DISPARITY_WEIGHT * compute_masked_mean(
            crop_border(disparity_losses, border), crop_border(true_disparity, border)
        )

    def predict_luma(self, inputs: Tensor) -> Tensor:
        disparity, logits = self.network.gspnet(inputs)
        return _blend_bilinear(inputs, disparity, logits, self.network.config.views)


class FusionTrainingModule(PaperTrainingModule):
    """Trains MFNet and AFNet on a center crop: they cost far more than GSPNet, and have a smaller receptive field."""

    def __init__(self, network: Network, crop_size: int, train_disparity: bool) -> None:
        super().__init__(network)
        self.crop_size = crop_size
        self.network.gspnet.requires_grad_(train_disparity)

    def compute_loss(self, batch: TrainingBatch, progress: float) -> Tensor:
        network = self.network
        margin = max(0, batch.inputs.shape[-1] - self.crop_size) // 2
        disparity, logits = network.gspnet(batch.inputs)
        uncropped = blend_warped_corners(batch.inputs, disparity, logits, network.config.views)
        geometric, warped, inputs, targets = (crop_border(x, margin) for x in (*uncropped, batch.inputs, batch.targets))
        learned = network.mfnet(inputs)
        luma = network.fuse_views(geometric, warped, learned)
        border = min(CROP_BORDER, targets.shape[-1] // 4)
        output_loss, learned_loss = (
            compute_log_rmse(crop_border(views - targets, border), NOISE_FLOOR) for views in (luma, learned)
        )
        return output_loss + LEARNED_VIEWS_WEIGHT * learned_loss

    def get_low_lr_parameters(self) -> Iterable[nn.Parameter]:
        return [*self.network.mfnet.last.parameters(), *self.network.afnet.head_out.parameters()]


@dataclass(frozen=True)
class PaperObjective:
    def create_module(self, network: Network) -> TrainingModule:
        return PaperTrainingModule(network)


@dataclass(frozen=True)
class DisparityObjective:
    def create_module(self, network: Network) -> TrainingModule:
        return DisparityTrainingModule(network)


@dataclass(frozen=True)
class FusionObjective:
    crop_size: int  # pixels; divisible by 4
    train_disparity: bool = False

    def create_module(self, network: Network) -> TrainingModule:
        return FusionTrainingModule(network, self.crop_size, self.train_disparity)


def _blend_bilinear(corners: Tensor, disparity: Tensor, logits: Tensor, view_count: int) -> Tensor:
    """Return the bilinear blend of the warped `corners`, which the network outputs after `initialize_afnet`."""
    geometric, warped = blend_warped_corners(corners, disparity, logits, view_count)
    residuals = compute_bilinear_residuals(view_count, warped.device).to(warped.dtype)
    return geometric + (residuals[..., None, None] * warped).sum(1)


def compute_smoothness_loss(disparity: Tensor) -> Tensor:
    """Sum the mean magnitudes of the four second derivatives of `disparity`, which are zero on any plane."""
    slopes = [disparity.float().diff(dim=axis) for axis in (-2, -1)]
    curvatures = [slope.diff(dim=axis).abs().mean() for slope in slopes for axis in (-2, -1)]
    return torch.stack(curvatures).sum()


def crop_border(planes: Tensor, border: int) -> Tensor:
    return planes[..., border : -border or None, border : -border or None]
