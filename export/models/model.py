"""The description of a model: how to load, fuse, tile and train it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from runtime.errors import InputError

from ..checkpoint import read_checkpoint
from ..target import Target
from .captured.fused import FusedGraph
from .captured.network import CapturedNetwork
from .network import Network
from .training import TrainingConfig


@dataclass(frozen=True)
class Model:
    """Only the reference network, which has the geometry, is required. The other fields refine it."""

    name: str
    from_tensors: Callable[[Mapping[str, Tensor]], Network]
    # The fused module returns a tuple. Its `parts` lists the submodules that can individually stay in FP32.
    fuse: Callable[[Any, Target], nn.Module] = FusedGraph
    # A small network with the same kernels, and random weights with which every branch affects the output.
    create_test_network: Callable[[Any], Network] | None = None
    training: Callable[[bool], TrainingConfig] | None = None  # the argument is whether a GPU is available
    shipped_weights: Mapping[str, Path] = field(default_factory=dict)  # by `--weights` name; "starter" is the default
    get_checkpoint_key: Callable[[str], str] = str  # maps a parameter's name to its key in the authors' checkpoints
    tile: int = 32
    overlap: int = 8
    max_pixels: int = 256 * 256  # per view, summed over a batch; more would overflow 32-bit tensor indices
    calibration_patch_size: int = 32
    checkpoint_keys: tuple[str, ...] = ()  # keys that every checkpoint has, which locate the weights in it
    margin: int = 0
    tile_multiple: int = 1
    fast_cpu_forward: Callable[[Any, Tensor], Tensor] | None = None  # luma only; much faster than the fused module

    @property
    def starter_weights(self) -> Path:
        if "starter" not in self.shipped_weights:
            raise InputError(f"{self.name} has no starter weights; pass a checkpoint with --weights")
        return self.shipped_weights["starter"]

    def get_checkpoint_tensors(self, network: nn.Module) -> dict[str, Tensor]:
        """Return the weights of `network` under their checkpoint keys."""
        weights = network.state_dict().items()
        return {self.get_checkpoint_key(name): tensor.cpu().contiguous() for name, tensor in weights}

    def load(self, path: Path | None = None, weights_key: str | None = None) -> tuple[Network, dict[str, Tensor]]:
        """Return the network and the unconverted tensors of `path`: a checkpoint, or a key of `shipped_weights`."""
        path = path or self.starter_weights
        if not path.is_file():
            path = self.shipped_weights.get(str(path), path)
        tensors = read_checkpoint(path, self.checkpoint_keys, weights_key)
        try:
            network = self.from_tensors(tensors)
        except InputError as error:
            raise InputError(f"{path} is not a valid {self.name} checkpoint: {error}") from error
        if self.fuse is FusedGraph:
            network = CapturedNetwork.capture(network, self.name, (1, self.tile, self.tile))
        return network, tensors
