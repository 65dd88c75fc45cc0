"""The compilation target of a fused network, and a trace of the kernels that it launches there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from plugins.adapter.op import DTYPES, Lowering, Op, Specialization, allocate_outputs, run_reference
from runtime.gpu import Gpu


class Platform(Protocol):
    """The precision and GPU of a build or export configuration."""

    @property
    def precision(self) -> str: ...

    @property
    def gpu(self) -> Gpu | None: ...


@dataclass(frozen=True)
class Target:
    """The data type and op lowering of a fused network. The default is standard ops in FP32, for any machine."""

    dtype: torch.dtype = torch.float32
    lower: Lowering = run_reference
    sm_count: int | None = None
    for_cpu: bool = False  # use the standard ops that are fastest in ONNX Runtime on a CPU

    @classmethod
    def from_platform(cls, platform: Platform, kernel_lowering: Lowering | None = None) -> "Target":
        """Create a target for the GPU of `platform` if `kernel_lowering` is given, and otherwise for standard ops."""
        dtype = DTYPES.get(platform.precision, torch.float16)  # INT8 engines are FP16 between their INT8 layers
        if kernel_lowering is None:
            return cls(dtype, for_cpu=platform.gpu is None)
        assert platform.gpu
        return cls(dtype, kernel_lowering, platform.gpu.multiprocessors)


FuseFunction = Callable[[Target], torch.nn.Module]


def trace_kernel_launches(
    fuse: FuseFunction, target: Target, input_shapes: Mapping[str, Sequence[int]]
) -> list[Specialization]:
    """Return the kernels that the network launches for `input_shapes`, in order. Nothing is computed."""
    kernels = []

    def record_launch(op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
        kernels.append(op.specialize(*tensors, **options))
        return allocate_outputs(op, *tensors, **options)

    fused = fuse(replace(target, lower=record_launch)).to("meta")
    fused(*(torch.empty(shape, device="meta") for shape in input_shapes.values()))
    return kernels
