"""Estimates an engine's working memory from the peak size of the live tensors in its fused network."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plugins.adapter.op import allocate_outputs

from .models.captured.memory import find_max_pixels
from .models.captured.network import CapturedNetwork
from .models.model import Model
from .models.network import Network
from .target import Platform, Target

CPU_TILE_SIZE = 8
STANDARD_OPS_OVERHEAD = 1.25  # a safety margin: on a CPU, ONNX Runtime uses 0.8 to 0.9 times PyTorch's peak


def estimate_max_pixels(model: Model, network: Network, platform: Platform, has_kernels: bool, max_bytes: float) -> int:
    """Estimate the pixels of one input view, summed over a batch, for which an engine needs `max_bytes`."""
    if isinstance(network, CapturedNetwork):
        dtype = Target.from_platform(platform).dtype if platform.gpu else torch.float32
        return find_max_pixels(network, max_bytes / dtype.itemsize)
    return int(max_bytes / estimate_bytes_per_pixel(model, network, platform, has_kernels))


def estimate_max_pytorch_pixels(model: Model, network: Network, max_bytes: float) -> int:
    """Estimate the pixels of one input view for which the parity check's reference run needs `max_bytes`."""
    if isinstance(network, CapturedNetwork):
        return find_max_pixels(network, max_bytes / torch.float32.itemsize)
    return int(max_bytes / _estimate_pytorch_bytes_per_pixel(model, network))


def estimate_bytes_per_pixel(model: Model, network: Network, platform: Platform, has_kernels: bool) -> float:
    """Estimate the bytes per pixel of one input view in a batch, on `platform`, without the (small) weights."""
    if has_kernels:
        target = Target.from_platform(platform, allocate_outputs)  # a kernel allocates only its outputs
        return _measure_peak_per_pixel(model, network, target, model.tile, "meta")
    target = Target.from_platform(platform) if platform.gpu else Target()  # a CPU computes in FP32
    itemsize_ratio = target.dtype.itemsize / torch.float32.itemsize
    return STANDARD_OPS_OVERHEAD * itemsize_ratio * _estimate_pytorch_bytes_per_pixel(model, network)


def _estimate_pytorch_bytes_per_pixel(model: Model, network: Network) -> float:
    """Estimate the bytes per pixel in FP32 with standard ops, which approximates the parity check's reference run."""
    return _measure_peak_per_pixel(model, network, Target(), CPU_TILE_SIZE, "cpu")


def _measure_peak_per_pixel(model: Model, network: Network, target: Target, tile_size: int, device: str) -> float:
    fused = model.fuse(network, target).to(device)
    inputs, _ = network.get_graph_shapes(1, tile_size, tile_size)
    with _PeakMemoryTracker() as tracker, torch.no_grad():
        fused(*(torch.zeros(shape, device=device) for shape in inputs.values()))
    return tracker.peak_bytes / tile_size**2


class _PeakMemoryTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._storages = weakref.WeakSet[torch.UntypedStorage]()  # views share their base's storage

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = function(*args, **(kwargs or {}))
        if not function.is_view:  # a view's storage may belong to a weight
            tensors = (leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor))
            self._storages.update(tensor.untyped_storage() for tensor in tensors)
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._storages))
        return results
