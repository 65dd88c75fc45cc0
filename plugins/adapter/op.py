"""The `@declare` decorator, and the types that describe an op and its kernel launch."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import triton
from torch.fx.traceback import annotate

from .compiled_kernel import DEFAULT_CONFIG, NAMESPACE, SHORT_TYPE_NAMES, Operand

DTYPES: dict[str, torch.dtype] = {short: getattr(torch, name) for name, short in SHORT_TYPE_NAMES.items()}
MAX_ELEMENTS = 2**31 - 1  # kernels index with int32


@dataclass(frozen=True)
class TensorSpec:
    """The shape and dtype of a contiguous tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def type_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def with_width(self, width: int, dtype: torch.dtype | None = None) -> TensorSpec:
        return TensorSpec((*self.shape[:-1], width), dtype or self.dtype)


@dataclass(frozen=True)
class LaunchConfig:
    """An alternative launch configuration for autotuning. Its fields override those of the default `Launch`."""

    warps: int | None = None
    grid: tuple[int, int, int] | None = None
    constants: Mapping[str, float] = field(default_factory=dict)
    is_standalone: bool = False  # it also does the work of `Launch.dependencies`, and ignores their outputs
    max_registers: int | None = None  # per thread, in the plugin's PTX. The torch backend compiles its own


@dataclass(frozen=True)
class Launch:
    """The parameters of one kernel launch. An output that is None is omitted from this specialization.

    A build on a GPU also benchmarks the `alternative_configs`, and keeps the fastest.
    """

    outputs: tuple[TensorSpec | None, ...]
    grid: tuple[int, int, int]
    constants: Mapping[str, float]
    warps: int = 4
    prefers_dhwc8: bool = False
    alternative_configs: Mapping[str, LaunchConfig] = field(default_factory=dict)
    dependencies: tuple[str, ...] = ()  # producer plugins, in order, that only this plugin reads
    max_registers: int | None = None  # as in `LaunchConfig`

    def with_config(self, name: str) -> Launch:
        """Return this launch with the overrides of the launch configuration `name` applied."""
        if name == DEFAULT_CONFIG:
            return self
        config = self.alternative_configs[name]
        return replace(
            self,
            warps=config.warps or self.warps,
            grid=config.grid or self.grid,
            constants={**self.constants, **config.constants},
            dependencies=() if config.is_standalone else self.dependencies,
            max_registers=config.max_registers or self.max_registers,
        )

    def is_feature_map(self, spec: TensorSpec) -> bool:
        """Return whether to declare `spec`, [batch, D, H, W, C], to TensorRT as [batch, C, D, H, W] in DHWC8.

        The memory layout is identical, and TensorRT's convolutions use DHWC8, so it inserts no reformat before or after
        the plugin.
        """
        fits_dhwc8 = spec.dtype == torch.float16 and len(spec.shape) == 5 and spec.width % 8 == 0
        return self.prefers_dhwc8 and fits_dhwc8

    def to_operand(self, spec: TensorSpec) -> Operand:
        if self.is_feature_map(spec):
            batch, *positions, channels = spec.shape
            return Operand(spec.type_name, "DHWC8", (batch, channels, *positions))
        return Operand(spec.type_name, "LINEAR", spec.shape)

    @property
    def compiler_options(self) -> dict[str, int]:
        # Software pipelining would exceed a plugin's shared memory limit.
        return {"num_warps": self.warps, "num_stages": 1}


@dataclass(frozen=True)
class Op:
    """A Triton kernel, the PyTorch reference that it must match, and the function that configures its launch.

    The kernel's parameters are input pointers, output pointers, then constants. `configure_launch` and `reference` take
    the inputs in that order (None for an omitted optional input) and the same keyword-only options.
    """

    kernel: triton.JITFunction
    reference: Callable[..., tuple[torch.Tensor, ...]]
    configure_launch: Callable[..., Launch]

    @property
    def name(self) -> str:
        return self.configure_launch.__name__

    def annotate_nodes(self) -> AbstractContextManager[object]:
        """Return a context that annotates exported nodes with this op's name, so they can be named after it."""
        return annotate({NAMESPACE: self.name})

    def specialize(self, *tensors: torch.Tensor | None, **options: Any) -> Specialization:
        inputs = tuple(None if tensor is None else TensorSpec(tuple(tensor.shape), tensor.dtype) for tensor in tensors)
        return self.specialize_for_specs(*inputs, **options)

    def specialize_for_specs(self, *inputs: TensorSpec | None, **options: Any) -> Specialization:
        launch = self.configure_launch(*inputs, **options)
        for spec in filter(None, inputs + launch.outputs):
            if math.prod(spec.shape) > MAX_ELEMENTS:
                raise ValueError(
                    f"{self.name}: a tensor must have fewer than 2^31 elements, got shape {spec.shape}; "
                    "use a smaller tile or batch"
                )
        return Specialization(self, inputs, options, launch)


@dataclass(frozen=True)
class Specialization:
    """An op with all shapes and options fixed. Each specialization becomes one plugin."""

    op: Op
    inputs: tuple[TensorSpec | None, ...]
    options: Mapping[str, Any]
    launch: Launch

    @property
    def name(self) -> str:
        digest = hashlib.sha256(repr((self.inputs, self.launch)).encode()).hexdigest()
        return f"{self.op.name}_{digest[:10]}"

    @property
    def input_specs(self) -> list[TensorSpec]:
        return list(filter(None, self.inputs))

    @property
    def output_specs(self) -> list[TensorSpec]:
        return list(filter(None, self.launch.outputs))

    @property
    def bytes_moved(self) -> int:
        """The memory traffic if each input is read once and each output is written once."""
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.input_specs + self.output_specs)

    def to_linear_format(self) -> Specialization:
        """Return the same kernel with every tensor LINEAR, which TensorRT then reformats for its convolutions."""
        return replace(self, launch=replace(self.launch, prefers_dhwc8=False))


class Lowering(Protocol):
    """How a fused network executes each op: run the reference, launch the kernel, or emit a plugin node."""

    def __call__(self, op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]: ...


def declare(
    kernel: triton.JITFunction, reference: Callable[..., tuple[torch.Tensor, ...]]
) -> Callable[[Callable[..., Launch]], Op]:
    """Return a decorator that makes an `Op` of `kernel`, `reference` and a function that configures the launch.

    The op takes the name of the decorated function.
    """
    return lambda configure_launch: Op(kernel, reference, configure_launch)


def run_reference(op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
    with op.annotate_nodes():
        return op.reference(*tensors, **options)


def allocate_outputs(op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
    """Return uninitialized outputs of `op` for `tensors`. This lowering launches no kernel."""
    device = next(tensor.device for tensor in tensors if tensor is not None)
    specs = op.specialize(*tensors, **options).output_specs
    return tuple(torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in specs)
