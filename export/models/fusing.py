"""Layers and weight-packing functions that all fused networks use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import qdq


@dataclass(frozen=True)
class QuantizationConfig:
    """The INT8 scales of a convolution.

    For TensorRT, only the operands are quantized, so that it can fuse the bias, skip connection and activation. ONNX
    Runtime's CPU kernels fuse none of those and write INT8, so they need an `output_scale`.
    """

    input_scale: float
    output_scale: float | None = None
    shares_input: bool = False  # whether a skip connection around the layer shares its input Q/DQ


class Convolution(nn.Module):
    """A standard 2-D or 3-D convolution, which TensorRT or cuDNN implements. The default padding is "same".

    A skip connection that branches from the input must pass it through `shared_input`.
    """

    bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        stride: Sequence[int] | None = None,
        padding: Sequence[int] | None = None,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        # Channels-last weights make PyTorch keep the activations channels-last too.
        layout = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
        self.weight = nn.Buffer(weight.to(dtype).clone(memory_format=layout))
        self.register_buffer("bias", None if bias is None else bias.to(dtype))
        self.stride = list(stride or [1] * (weight.ndim - 2))
        self.padding = list(padding or [size // 2 for size in weight.shape[2:]])
        self.transposed = transposed
        # `quantize` replaces these with FakeQuantize. Their attribute names appear in the ONNX graph.
        self.round_input: nn.Module = nn.Identity()
        self.round_weight: nn.Module = nn.Identity()
        self.round_output: nn.Module = nn.Identity()
        self.shared_input: nn.Module = nn.Identity()

    def quantize(self, config: QuantizationConfig, bias_correction: Sequence[float] | None = None) -> "Convolution":
        """Return a copy with the Q/DQ pairs of `config`, and with `bias_correction` added to its bias."""
        weight = self.weight
        bias = self.bias
        if bias_correction is not None:
            bias = torch.tensor(bias_correction, device=weight.device) + (0 if bias is None else bias)
        layer = Convolution(
            weight, weight.dtype, bias=bias, stride=self.stride, padding=self.padding, transposed=self.transposed
        )

        for_cpu = config.output_scale is not None
        weight_scales = qdq.compute_weight_scales(weight, qdq.CPU_WEIGHT_MAX if for_cpu else qdq.INT8_MAX)
        layer.round_weight = qdq.FakeQuantize(weight_scales.to(weight.dtype))
        layer.round_input = qdq.FakeQuantize(weight.new_tensor(config.input_scale), unsigned=for_cpu)
        if for_cpu:
            layer.round_output = qdq.FakeQuantize(weight.new_tensor(config.output_scale), unsigned=True)
        if config.shares_input:
            layer.shared_input = layer.round_input
        return layer

    def forward(self, x: Tensor, dilation: Sequence[int] | None = None) -> Tensor:
        dilation = list(dilation or [1] * len(self.stride))
        padding = [pad * step for pad, step in zip(self.padding, dilation, strict=True)]
        result = torch.convolution(
            self.round_input(x.to(self.weight.dtype)),
            self.round_weight(self.weight),
            self.bias,
            stride=self.stride,
            padding=padding,
            dilation=dilation,
            transposed=self.transposed,
            output_padding=[step - 1 if self.transposed else 0 for step in self.stride],
            groups=1,
        )
        return self.round_output(result)


def pack_depthwise_taps(convolution: nn.Conv2d) -> Tensor:
    """Pack the weight and bias of `convolution` in the layout of `plugins.depthwise`, without its padding row."""
    assert convolution.bias is not None
    return torch.cat([convolution.weight.flatten(1).T, convolution.bias[None]])


def pad_weight(weight: Tensor, *sizes: int) -> Tensor:
    """Zero-pad the leading axes of `weight` to `sizes`."""
    result = weight.new_zeros(*sizes, *weight.shape[len(sizes) :])
    result[tuple(slice(size) for size in weight.shape)] = weight
    return result


def round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
