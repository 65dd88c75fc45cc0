"""Symmetric INT8 in ONNX: a QuantizeLinear and DequantizeLinear (Q/DQ) pair, which a backend fuses into its layers."""

from typing import Any

import torch
from torch import Tensor, nn

INT8_MAX = 127
# x86 CPUs without VNNI add two products in 16 bits, which overflows unless the weights use only 7 bits.
CPU_WEIGHT_MAX = 63
UINT8_ZERO_POINT = 128
MIN_SCALE = 2.0**-14  # FP16's smallest normal number


def compute_scale(amax: Tensor, quantized_max: int = INT8_MAX) -> Tensor:
    """Return the scale that maps `amax` to `quantized_max`, in FP16: the narrowest type that a graph stores it in."""
    return (amax.float() / quantized_max).clamp(min=MIN_SCALE).half()


def compute_weight_scales(weight: Tensor, quantized_max: int = INT8_MAX) -> Tensor:
    """Return one scale per output channel of `weight`."""
    return compute_scale(weight.abs().flatten(1).amax(1), quantized_max)


class FakeQuantize(nn.Module):
    """Quantizes to INT8 and dequantizes. `scale` is a scalar, or has one value per index of the first axis.

    `unsigned` exports the same levels as UINT8 with zero point 128, which ONNX Runtime's x86 kernels require.
    """

    def __init__(self, scale: Tensor, unsigned: bool = False) -> None:
        super().__init__()
        self.scale = nn.Buffer(scale)
        self.unsigned = unsigned

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return self._emit_qdq_nodes(x)
        scale = self.scale.float().reshape(-1, *[1] * (x.ndim - 1))
        return (x / scale).round_().clamp_(-INT8_MAX - 1, INT8_MAX).mul_(scale).to(x.dtype)

    def _emit_qdq_nodes(self, x: Tensor) -> Tensor:
        scale = self.scale
        if self.unsigned:
            zero_point = torch.full(scale.shape, UINT8_ZERO_POINT, dtype=torch.uint8)
        else:
            zero_point = torch.zeros(scale.shape, dtype=torch.int8)
        axis: dict[str, Any] = {"axis": 0} if scale.ndim else {}
        emit_node = torch.onnx.ops.symbolic
        quantized = emit_node("QuantizeLinear", [x, scale, zero_point], axis, dtype=zero_point.dtype, shape=x.shape)
        return emit_node("DequantizeLinear", [quantized, scale, zero_point], axis, dtype=x.dtype, shape=x.shape)
