"""The base class and tensor utilities that all models' training code shares."""

import abc
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .network import Network

OUTPUT_GAIN = 0.01  # output layers are initialized near zero, so that training starts at the baseline


class TrainingBatch(NamedTuple):
    """Luma patches, each tensor [batch, U, V, H, W]."""

    inputs: Tensor
    targets: Tensor
    disparities: Tensor  # of the targets, in pixels per view; NaN unless the patch is synthetic


class TrainingModule(nn.Module, abc.ABC):
    """A network with the loss of one objective. Parameters outside `network` are discarded after the phase.

    The attribute names of submodules are keys in `.resume` files.
    """

    network: Network

    @abc.abstractmethod
    def compute_loss(self, batch: TrainingBatch, progress: float) -> Tensor:
        """Return the loss on `batch`. `progress` runs from 0 to 1 over the phase."""

    @abc.abstractmethod
    def predict_luma(self, inputs: Tensor) -> Tensor:
        """Run the part of the network that this objective trains on `inputs`."""

    def get_low_lr_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that need a lower learning rate, because they add directly to the output image."""
        return ()


def upload_tensor(tensor: Tensor, device: str | torch.device) -> Tensor:
    """Copy the CPU `tensor` to `device` through pinned memory, since a pageable copy waits for all enqueued work."""
    is_cuda = torch.device(device).type == "cuda"
    return (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=True)


def compute_log_rmse(differences: Tensor, noise_floor: float) -> Tensor:
    """Return the mean log RMS over the last two axes of `differences`. As in mean PSNR, all images count equally.

    Errors below `noise_floor` get no extra weight from the logarithm.
    """
    return (differences.float().square().mean((-2, -1)) + noise_floor**2).log().mean() / 2


def compute_masked_mean(losses: Tensor, true_disparity: Tensor) -> Tensor:
    """Average `losses` where `true_disparity` is not NaN, that is, over the synthetic patches."""
    is_known = true_disparity.isfinite()
    return (losses * is_known).sum() / is_known.sum().clamp(min=1)


def split_input_channels(weight: Tensor, axis: int, channel_count: int) -> Tensor:
    """Widen `axis` of `weight` to `channel_count` for repeated input channels, preserving the layer's output.

    The copies get unequal fractions of the weight, which breaks their symmetry.
    """
    copy_count = channel_count // weight.shape[axis]
    weight = weight.movedim(axis, -1).unsqueeze(-1)
    offsets = torch.randn(*weight.shape[:-1], copy_count, device=weight.device) / 2
    fractions = (1 + offsets - offsets.mean(-1, keepdim=True)) / copy_count
    return (weight * fractions).flatten(-2).movedim(-1, axis)


def repeat_output_channels(weight: Tensor, axis: int, channel_count: int, group_size: int = 1) -> Tensor:
    """Widen `axis` of `weight` to `channel_count` by repeating each channel consecutively.

    Before a pixel shuffle, one channel is `group_size` outputs.
    """
    copy_count = channel_count // weight.shape[axis]
    return weight.unflatten(axis, (-1, group_size)).repeat_interleave(copy_count, axis).flatten(axis, axis + 1)
