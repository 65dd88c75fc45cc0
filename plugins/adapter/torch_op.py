"""Registration of an op as `torch.ops.lftrt.<name>`, which launches the Triton kernel and is visible to AOTInductor."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from torch.library import triton_op, wrap_triton

from .compiled_kernel import DEFAULT_CONFIG, NAMESPACE, SKIPPED_CONFIG
from .op import Launch, Lowering, Op, TensorSpec, allocate_outputs
from .ptx import ALIGNMENT_BYTES


def run_kernel(op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
    inputs = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    return tuple(get_torch_op(op)(inputs, **options))


def launch_eagerly(op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
    """Launch the kernel of `op` with less host overhead than `run_kernel`. This lowering cannot be traced."""
    inputs = [None if tensor is None else _align_tensor(tensor) for tensor in tensors]
    specs = [None if tensor is None else (tuple(tensor.shape), tensor.dtype) for tensor in inputs]
    launch = _configure_launch(op, *specs, **options)
    with torch.cuda.device_of(inputs[0]):
        return tuple(_launch_kernel(op.kernel, launch, inputs, maxnreg=launch.max_registers))


def create_tuned_lowering(config_names: Mapping[str, str]) -> Lowering:
    """Return a lowering like `run_kernel` that uses the autotuned `config_names`, keyed by plugin name."""

    def run_tuned_kernel(op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
        plugin = op.specialize(*tensors, **options)
        config_name = config_names.get(plugin.name, DEFAULT_CONFIG)
        if config_name == SKIPPED_CONFIG:
            return allocate_outputs(op, *tensors, **options)
        return run_kernel(op, *tensors, config_name=config_name, **options)

    return run_tuned_kernel


@functools.cache
def get_torch_op(op: Op) -> Callable[..., list[torch.Tensor]]:
    """Return the torch op for `op`, registering it on first use."""

    def launch_kernel(
        inputs: list[torch.Tensor], config_name: str = DEFAULT_CONFIG, **options: Any
    ) -> list[torch.Tensor]:
        launch = op.specialize(*inputs, **options).launch.with_config(config_name)
        # An interpreted kernel cannot be traced, and needs no wrapper to run.
        kernel = wrap_triton(op.kernel) if isinstance(op.kernel, triton.JITFunction) else op.kernel
        return _launch_kernel(kernel, launch, inputs)

    # PyTorch infers the op's schema from this signature.
    tensors = inspect.Parameter("inputs", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=list[torch.Tensor | None])
    parameters = inspect.signature(op.configure_launch).parameters.values()
    options = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    config = inspect.Parameter("config_name", inspect.Parameter.KEYWORD_ONLY, default=DEFAULT_CONFIG, annotation=str)
    signature = inspect.Signature([tensors, *options, config], return_annotation=list[torch.Tensor])
    launch_kernel.__signature__ = signature  # type: ignore[attr-defined]
    return triton_op(f"{NAMESPACE}::{op.name}", launch_kernel, mutates_args=())


def _launch_kernel(kernel: Any, launch: Launch, inputs: list[Any], **options: Any) -> list[torch.Tensor]:
    outputs = [inputs[0].new_empty(spec.shape, dtype=spec.dtype) if spec else None for spec in launch.outputs]
    kernel[launch.grid](*inputs, *outputs, **launch.constants, **launch.compiler_options, **options)
    return [output for output in outputs if output is not None]


@functools.lru_cache(maxsize=1024)
def _configure_launch(op: Op, *specs: tuple[tuple[int, ...], torch.dtype] | None, **options: Any) -> Launch:
    return op.specialize_for_specs(*(spec and TensorSpec(*spec) for spec in specs), **options).launch


def _align_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor`, or a copy if it is not contiguous and aligned, as the kernels' vector loads require."""
    is_usable = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT_BYTES == 0
    return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)
