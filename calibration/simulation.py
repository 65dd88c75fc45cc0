"""Runs the fused network in PyTorch at any mix of precisions, to predict an engine's output."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from export.models.fusing import Convolution, QuantizationConfig
from export.models.model import Model
from export.models.network import Network
from export.target import Target
from runtime.backends.torch import use_inference_settings

from .patches import Patch
from .record import Calibration, LayerQuantization

MATMUL_OPS = ("convolution", "conv2d", "conv3d", "mm", "bmm", "addmm", "matmul")
MIN_LONG_AXIS_SIZE = 256


def fuse_calibrated(model: Model, network: Network, calibration: Calibration | None, target: Target) -> nn.Module:
    """Fuse `network` for `target`, with the FP32 submodules and INT8 layers of `calibration`."""
    if calibration is None:
        return model.fuse(network, target)
    if calibration.source.for_cpu:
        target = replace(target, dtype=torch.float32)
    fused = _fuse_mixed_precision(model, network, target, calibration.fp32_stages)
    float_layers = find_convolutions(fused)
    for name in calibration.int8_layer_names:
        fused.set_submodule(name, quantize_layer(float_layers[name], calibration.layers[name]))
    return fused


def _fuse_mixed_precision(
    model: Model, network: Network, target: Target, fp32_submodules: Collection[str]
) -> nn.Module:
    fused = model.fuse(network, target)
    if fp32_submodules:
        fp32_network = model.fuse(network, replace(target, dtype=torch.float32))
        for name in fp32_submodules:
            fused.set_submodule(name, fp32_network.get_submodule(name))
    return fused


def quantize_layer(layer: Convolution, quantization: LayerQuantization) -> Convolution:
    config = QuantizationConfig(quantization.input_scale, quantization.output_scale, quantization.shares_input)
    return layer.quantize(config, quantization.bias_correction)


def find_convolutions(fused: nn.Module) -> dict[str, Convolution]:
    return {name: module for name, module in fused.named_modules() if isinstance(module, Convolution)}


class PrecisionSimulator:
    def __init__(self, model: Model, network: Network) -> None:
        self.model = model
        self.network = network
        self.device = "cuda" if torch.cuda.is_available() else "cpu"

    def fuse_network(self, dtype: torch.dtype, fp32_submodules: Collection[str] = ()) -> Any:
        return _fuse_mixed_precision(self.model, self.network, Target(dtype), fp32_submodules).to(self.device)

    def fuse_with_calibration(self, calibration: Calibration) -> nn.Module:
        return fuse_calibrated(self.model, self.network, calibration, Target(torch.float16)).to(self.device)

    @torch.no_grad()
    def run(self, fused: nn.Module, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with use_inference_settings(), _LongAxisFirstMode(), Fp32AccumulationMode():
            outputs = fused(*(torch.tensor(values, device=self.device) for values in inputs))
        return [output.cpu().numpy() for output in outputs]

    def create_runner(self, fused: nn.Module) -> Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]:
        """Wrap `fused` in the call interface of an engine's runner."""
        inputs, outputs = self.network.get_graph_shapes(1, 1, 1)
        return lambda batch: dict(zip(outputs, self.run(fused, [batch[name] for name in inputs]), strict=True))

    def predict_luma(self, fused: nn.Module, patches: Sequence[Patch]) -> list[np.ndarray]:
        """Return the output luma of `fused` for each of `patches`. Any other input is zero."""
        outputs = []
        for patch in patches:
            shapes, _ = self.network.get_graph_shapes(1, *patch.frame.shape[2:])
            inputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
            inputs["luma"] = patch.frame[None]
            luma, *_ = self.run(fused, list(inputs.values()))
            outputs.append(luma[0])
        return outputs


class Fp32AccumulationMode(TorchDispatchMode):
    """Accumulates FP16 matmuls and convolutions in FP32, as tensor cores do. On a CPU, this is also much faster."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket.__name__ not in MATMUL_OPS or args[0].dtype != torch.float16:
            return function(*args, **(kwargs or {}))
        fp32_args = [value.float() if isinstance(value, torch.Tensor) else value for value in args]
        return function(*fp32_args, **(kwargs or {})).half()


class _LongAxisFirstMode(TorchDispatchMode):
    """Convolves over [pixel, u, v] instead of [u, v, pixel], which is several times faster in PyTorch on a CPU."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function != torch.ops.aten.convolution.default or not _has_long_last_axis(args[0]):
            return function(*args, **(kwargs or {}))
        layout = torch.channels_last_3d

        def rotate_axes(value: Any) -> Any:
            if isinstance(value, list):  # one size per axis
                return value[-1:] + value[:-1]
            is_volume = isinstance(value, torch.Tensor) and value.ndim == 5
            return value.movedim(4, 2).contiguous(memory_format=layout) if is_volume else value

        return function(*map(rotate_axes, args)).movedim(2, 4).contiguous(memory_format=layout)


def _has_long_last_axis(x: torch.Tensor) -> bool:
    return x.is_cpu and x.ndim == 5 and x.shape[-1] >= MIN_LONG_AXIS_SIZE
