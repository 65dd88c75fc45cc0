"""Finds the submodules that overflow or exceed the parity tolerance in FP16."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from export.parity import PARITY_TOLERANCES, compute_psnr
from runtime.errors import ParityError

from .patches import Patch, PatchSplit, subsample_patches
from .search import find_longest_prefix
from .simulation import PrecisionSimulator

log = logging.getLogger("lftrt")

MAX_AMAX = torch.finfo(torch.float16).max / 8  # leaves headroom for frames that differ from the patches
SAFETY_FACTOR = 2  # divides the tolerance on the maximum error; 3 dB times this is added to the minimum PSNR
PATCH_COUNT = 2  # in each of the calibration and validation sets


def select_fp32_submodules(simulator: PrecisionSimulator, patches: PatchSplit) -> list[str]:
    """Return the submodules that must stay in FP32 for the network to meet the FP16 tolerance on `patches`."""
    log.info("Measuring activation ranges for FP16")
    fp32_network = simulator.fuse_network(torch.float32)
    submodules = fp32_network.parts
    amax = _measure_amax(simulator, subsample_patches(patches.calibration, PATCH_COUNT))
    candidates = [name for name in submodules if amax[name] <= MAX_AMAX]
    validation_patches = subsample_patches(patches.validation, PATCH_COUNT)
    expected = np.array(simulator.predict_luma(fp32_network, validation_patches))

    def predict_luma(fp16_submodules: Sequence[str]) -> np.ndarray:
        fused = simulator.fuse_network(torch.float16, [name for name in submodules if name not in fp16_submodules])
        return np.array(simulator.predict_luma(fused, validation_patches))

    def is_accurate(fp16_submodules: Sequence[str]) -> bool:
        actual = predict_luma(fp16_submodules)
        tolerance = PARITY_TOLERANCES["fp16"]
        is_close = bool(np.abs(actual - expected).max() <= tolerance.max_error / SAFETY_FACTOR)
        return is_close and compute_psnr(actual, expected) >= tolerance.psnr + 3 * SAFETY_FACTOR

    if not is_accurate(candidates):
        log.info("Ranking submodules by FP16 sensitivity")
        least_sensitive_first = sorted(candidates, key=lambda name: -compute_psnr(predict_luma([name]), expected))
        candidates = find_longest_prefix(least_sensitive_first, is_accurate)
    if not candidates:
        raise ParityError("with these weights, no submodule meets the FP16 tolerance; use --precision fp32")
    return [name for name in submodules if name not in candidates]


def _measure_amax(simulator: PrecisionSimulator, patches: Sequence[Patch]) -> dict[str, float]:
    """Return the largest FP16 magnitude in each submodule, over `patches`.

    Each submodule receives the FP32 network's inputs, so an overflow does not propagate to later ones.
    """
    fp32_network = simulator.fuse_network(torch.float32)
    fp16_network = simulator.fuse_network(torch.float16)
    observers = {name: _AmaxObserver() for name in fp32_network.parts}

    def run_in_fp16(name: str, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        with observers[name]:
            fp16_network.get_submodule(name)(*inputs)

    for name in observers:
        fp32_network.get_submodule(name).register_forward_pre_hook(partial(run_in_fp16, name))
    simulator.predict_luma(fp32_network, patches)
    return {name: observer.amax for name, observer in observers.items()}


class _AmaxObserver(TorchDispatchMode):
    amax = 0.0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if (
            isinstance(result, torch.Tensor)
            and result.dtype == torch.float16
            and result.numel()
            and not function.is_view
        ):
            # Attention masks are -inf by design.
            self.amax = max(self.amax, float(result.nan_to_num(nan=torch.inf, neginf=0).abs().max()))
        return result
