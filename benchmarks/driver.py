"""Launches a plugin's PTX through the CUDA driver with TensorRT's argument order: inputs, then outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from plugins.adapter.compiled_kernel import CompiledKernel
from plugins.adapter.op import Op
from plugins.adapter.ptx import compile_ptx
from runtime.device import PtxKernel
from runtime.environment import import_optional
from runtime.gpu import Gpu, find_gpu

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3}  # maximum relative error, by a kernel's narrowest input dtype


class BoundKernel:
    """A loaded kernel, with device copies of its input and output arrays."""

    def __init__(self, kernel: CompiledKernel, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        self.entry = kernel.entry
        self._kernel = PtxKernel(kernel.ptx, kernel.entry, kernel.grid, kernel.threads, kernel.shared_bytes)
        self._inputs = [_upload_array(array) for array in inputs]
        self._outputs = [_upload_array(array) for array in outputs]

    @classmethod
    def from_op(cls, op: Op, *tensors: torch.Tensor | None, **options: Any) -> "BoundKernel":
        """Compile `op` for `tensors` and `options`. The outputs are initialized to NaN."""
        plugin = op.specialize(*tensors, **options)
        inputs = [tensor.cpu().contiguous().numpy() for tensor in tensors if tensor is not None]
        outputs = [np.full(spec.shape, np.nan, spec.type_name) for spec in plugin.output_specs]
        return cls(compile_ptx(plugin), inputs, outputs)

    def launch(self) -> None:
        """Enqueue the kernel on CuPy's current stream."""
        addresses = [array.data.ptr for array in (*self._inputs, *self._outputs)]
        self._kernel.launch(addresses, import_optional("cupy").cuda.get_current_stream())

    def compute_outputs(self) -> tuple[torch.Tensor, ...]:
        """Launch the kernel, and return host copies of its outputs."""
        self.launch()
        return tuple(torch.from_numpy(output.get()) for output in self._outputs)


def run_with_driver(op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
    """Run the PTX of `op` on `tensors`, and return CPU tensors. This function is a lowering."""
    return BoundKernel.from_op(op, *tensors, **options).compute_outputs()


def compute_relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Return max|`result` - `expected`| / max|`expected`|. A NaN propagates, so it fails every `<` comparison."""
    expected = expected.cpu().double()
    return ((result.cpu().double() - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).item()


def require_gpu() -> Gpu:
    if gpu := find_gpu():
        return gpu
    raise SystemExit("no NVIDIA GPU was found")


def _upload_array(array: np.ndarray) -> Any:
    """Copy `array` to a dedicated allocation outside CuPy's pool, so that a memory checker knows its bounds."""
    cupy = import_optional("cupy")
    copy = cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(cupy.cuda.Memory(array.nbytes), 0))
    copy.set(array)
    return copy
