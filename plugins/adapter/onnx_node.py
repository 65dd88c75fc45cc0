"""Lowering of ops to the ONNX nodes that TensorRT's parser converts to plugin layers."""

from typing import Any

import torch

from .compiled_kernel import NAMESPACE, CompiledKernel
from .op import Op, Specialization
from .ptx import compile_candidates, compile_ptx

# A node must have no other attributes: TensorRT's bindings before 11.4 crash on scalar ones, or misread them.
# An IPluginV3 Python plugin ignores `aot`, so the same graph works with both plugin types.
ATTRIBUTES: dict[str, Any] = {"plugin_namespace": NAMESPACE, "aot": 1}


class PluginNodeLowering:
    """A lowering that emits one ONNX node per op during export, and collects the plugins that the graph needs."""

    def __init__(self, dhwc8: bool = True) -> None:
        self.plugins: dict[str, Specialization] = {}
        self._dhwc8 = dhwc8

    def __call__(self, op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
        plugin = op.specialize(*tensors, **options)
        if not self._dhwc8:
            plugin = plugin.to_linear_format()
        self.plugins[plugin.name] = plugin

        launch = plugin.launch
        present_tensors = [tensor for tensor in tensors if tensor is not None]
        inputs = [
            tensor.movedim(-1, 1) if launch.is_feature_map(spec) else tensor
            for tensor, spec in zip(present_tensors, plugin.input_specs, strict=True)
        ]
        with op.annotate_nodes():
            outputs = torch.onnx.ops.symbolic_multi_out(
                f"{NAMESPACE}::{plugin.name}",
                inputs,
                ATTRIBUTES,
                dtypes=[spec.dtype for spec in plugin.output_specs],
                shapes=[launch.to_operand(spec).shape for spec in plugin.output_specs],
                version=1,
            )
        return tuple(
            tensor.movedim(1, -1) if launch.is_feature_map(spec) else tensor
            for tensor, spec in zip(outputs, plugin.output_specs, strict=True)
        )

    def compile_default_configs(self) -> list[CompiledKernel]:
        """Compile every collected plugin in its default launch configuration."""
        return [compile_ptx(plugin) for plugin in self.plugins.values()]

    def compile_all_configs(self) -> list[CompiledKernel]:
        """Compile every collected plugin in all its launch configurations, the default first."""
        return [candidate for plugin in self.plugins.values() for candidate in compile_candidates(plugin)]
