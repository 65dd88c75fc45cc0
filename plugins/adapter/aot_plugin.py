"""Registration of a compiled kernel as an ahead-of-time (AOT) TensorRT plugin, whose PTX is embedded in the plan."""

import functools
import inspect
from collections.abc import Callable
from types import GenericAlias
from typing import Any

from packaging.version import Version

from .compiled_kernel import NAMESPACE, SHORT_TYPE_NAMES, CompiledKernel

# Older bindings lack the AOT interface, or crash on a dangling pointer to the expression builder.
MIN_TENSORRT_VERSION = "10.15"


def is_supported(tensorrt_version: str) -> bool:
    return Version(tensorrt_version) >= Version(MIN_TENSORRT_VERSION)


@functools.cache
def register_plugin(kernel: CompiledKernel) -> None:
    """Register `kernel` as an AOT plugin. Call this before creating a builder.

    TensorRT accepts each plugin name once per process, across all plugin types.
    """
    import tensorrt as trt

    if not is_supported(trt.__version__):
        raise RuntimeError(
            f"ahead-of-time plugins need TensorRT {MIN_TENSORRT_VERSION} or later, got {trt.__version__}"
        )
    import tensorrt.plugin as trtp

    def describe_outputs(*inputs: trtp.TensorDesc) -> tuple[trtp.TensorDesc, ...]:
        return tuple(
            trtp.from_shape_expr(trtp.ShapeExprs.from_tuple(output.shape), getattr(trt, output.dtype))
            for output in kernel.outputs
        )

    def describe_formats(*inputs_and_outputs: object) -> list[trtp.AutoTuneCombination]:
        types = ",".join(SHORT_TYPE_NAMES[operand.dtype].upper() for operand in kernel.operands)
        formats = ",".join(operand.format for operand in kernel.operands)
        return [trtp.AutoTuneCombination(types, formats)]

    def describe_launch(*inputs_outputs_and_tactic: object) -> tuple[Any, ...]:
        launch_params = trtp.KernelLaunchParams(*kernel.grid, block_x=kernel.threads, shared_mem=kernel.shared_bytes)
        no_scalars = trtp.SymIntExprs(0)
        return kernel.entry, kernel.ptx, launch_params, no_scalars

    plugin_id = f"{NAMESPACE}::{kernel.entry}"
    inputs: dict[str, Any] = {f"input{index}": trtp.TensorDesc for index in range(len(kernel.inputs))}
    outputs = GenericAlias(tuple, (trtp.TensorDesc,) * len(kernel.outputs))
    launch_type = tuple[str, str, trtp.KernelLaunchParams, trtp.SymIntExprs]
    trtp.register(plugin_id)(_set_signature(describe_outputs, inputs, return_type=outputs))
    trtp.aot_impl(plugin_id)(
        _set_signature(describe_launch, inputs | {"outputs": outputs, "tactic": int}, return_type=launch_type)
    )
    if any(operand.format != "LINEAR" for operand in kernel.operands):
        combinations = list[trtp.AutoTuneCombination]
        trtp.autotune(plugin_id)(
            _set_signature(describe_formats, inputs | {"outputs": outputs}, return_type=combinations)
        )


def _set_signature(function: Callable[..., Any], parameters: dict[str, Any], return_type: Any) -> Callable[..., Any]:
    """Set the signature of `function`, from which TensorRT infers the plugin's input and output counts."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in parameters.items()],
        return_annotation=return_type,
    )
    return function
