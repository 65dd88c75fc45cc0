"""Counts a network's parameters and FLOPs, by the convention of the light-field papers' tables.

One multiply-add is one FLOP. Convolutions, matrix products, attention and selective scans count. Norms, activations,
resampling and other elementwise ops do not.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from plugins.adapter.op import Op, allocate_outputs
from plugins.mamba import use_lowering
from plugins.mamba.ops import mamba_outputs

SCAN_FLOPS_PER_STATE = 9  # per token and channel, as Mamba's authors count, and VMamba's profiler after them


@dataclass(frozen=True)
class Complexity:
    parameter_count: int
    flop_count: int


def count_scan_flops(element_count: int, state_count: int, has_skip: bool = True, has_gate: bool = False) -> int:
    """Return the FLOPs of a selective scan over `element_count` inputs: batch times channels times length."""
    return element_count * (SCAN_FLOPS_PER_STATE * state_count + has_skip + has_gate)


def count_complexity(network: nn.Module, *inputs: Any) -> Complexity:
    """Count the parameters of `network`, and the FLOPs of calling it on `inputs`. Its scans are not computed."""
    scan_flop_counts = []

    def record_scan(op: Op, *tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        if op is mamba_outputs:
            u, _delta, a, _b, _bias, _c, skip, z, _starts = tensors
            scan_flop_counts.append(count_scan_flops(u.numel(), a.shape[1], skip is not None, z is not None))
        return tuple(output.zero_() for output in allocate_outputs(op, *tensors, **options))

    def count_attention(query: Any, key: Any, value: Any, *arguments: Any, **options: Any) -> int:
        return int(sdpa_flop_count(query, key, value))

    # PyTorch's counter omits its CPU attention kernel, and the fused kernels of nn.MultiheadAttention's fast path.
    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention}
    was_fast_path_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.no_grad(),
            use_lowering(record_scan),
            FlopCounterMode(display=False, custom_mapping=formulas) as mode,
        ):
            network(*inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast_path_enabled)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return Complexity(parameter_count, mode.get_total_flops() // 2 + sum(scan_flop_counts))
