"""The four-direction selective scan with a backward pass, in FP32: the engine's kernels on a GPU, Numba on a CPU."""

import functools

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional as F

from plugins import scan
from plugins.adapter.torch_op import run_kernel
from plugins.scan.reference import compute_token_orders
from plugins.scan_backward import MAX_CHUNK, SelectiveScanFunction

from ..fused import pack_scan_operands
from ..reference import Mixer


def run_differentiable_scan(mixer: Mixer, z: Tensor) -> Tensor:
    with torch.autocast(z.device.type, enabled=False):
        return (_scan_on_gpu if z.is_cuda else _scan_on_cpu)(mixer, z.float())[..., : z.shape[-1]]


def _scan_on_gpu(mixer: Mixer, z: Tensor) -> Tensor:
    width = max(16, triton.next_power_of_2(z.shape[-1]))
    z = _pad_channels(z, width)
    proj_weight, weights = pack_scan_operands(mixer, width)
    sm_count = torch.cuda.get_device_properties(z.device).multi_processor_count
    chunk = min(scan.compute_chunk_length(tuple(z.shape), mixer.order, sm_count), MAX_CHUNK)
    options = {"order": mixer.order, "states": mixer.states, "chunk": chunk}
    return SelectiveScanFunction.apply(z, z @ proj_weight, weights, run_kernel, options)


def _scan_on_cpu(mixer: Mixer, z: Tensor) -> Tensor:
    from .cpu_scan import LANES, CpuScan  # Numba is slow to import, and most builds do not need it

    channels = z.shape[-1]
    rows = z.reshape(-1, channels)
    proj = F.linear(rows, mixer.scan_proj.flatten(0, 1)).unflatten(1, (4, -1))
    dt_weights = torch.cat([mixer.dt_weight.mT, mixer.dt_bias[:, None]], 1)
    state_matrix = -mixer.log_rates.exp().unflatten(0, (4, -1)).mT
    width = triton.cdiv(channels, LANES) * LANES
    token_indices = _compute_token_indices(tuple(z.shape[:-1]), mixer.order)
    padded_rows, dt_weights, state_matrix = (_pad_channels(x, width) for x in (rows, dt_weights, state_matrix))
    y = CpuScan.apply(padded_rows, proj, dt_weights, state_matrix, token_indices)
    return torch.addcmul(y[:, :channels], rows, mixer.scan_skip.view(4, -1).sum(0)).reshape(z.shape)


@functools.lru_cache(64)
def _compute_token_indices(shape: tuple[int, ...], order: str) -> np.ndarray:
    return np.ascontiguousarray(compute_token_orders(shape, order).transpose(2, 0, 1))


def _pad_channels(channels_last: Tensor, width: int) -> Tensor:
    padding = width - channels_last.shape[-1]
    return F.pad(channels_last, (0, padding)) if padding else channels_last
