"""Compiled kernels as plain data, from which a plan can be built without PyTorch or Triton."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

NAMESPACE = "lftrt"
DEFAULT_CONFIG = "default"
SKIPPED_CONFIG = "skipped"  # the launch configuration of a plugin whose outputs no selected kernel reads
# Maps a dtype's name in NumPy, PyTorch and TensorRT to its name in Triton, `--precision` and TensorRT's autotuner.
SHORT_TYPE_NAMES = {"float32": "fp32", "float16": "fp16"}
# All kernels are PTX for sm_80, with no architecture suffix, which the driver compiles for that GPU or any later one.
PTX_CAPABILITY = 80
PTX_VERSION = 78  # the lowest that Triton 3.9 can emit, so that old drivers load it


@dataclass(frozen=True)
class Operand:
    """A plugin input or output as TensorRT sees it. The field names are JSON keys in `plugins.json`."""

    dtype: str  # a key of SHORT_TYPE_NAMES
    format: str  # LINEAR or DHWC8, as in trt.TensorFormat
    shape: tuple[int, ...]


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel's PTX and launch parameters. The field names are JSON keys in `plugins.json`.

    The PTX entry's parameters are the input pointers, followed by the output pointers.
    """

    entry: str  # the name of the PTX entry, of the plugin, and of its ONNX op type
    ptx: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    launch_shape: str = DEFAULT_CONFIG  # the launch configuration's name; all of an entry's give the same result
    needs: tuple[str, ...] = ()  # producer entries, in order, that only this kernel reads; varies by configuration

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    def to_no_op(self) -> CompiledKernel:
        """Return a kernel with the same signature that launches one block and returns immediately.

        The graph keeps the node, so the target machine can skip a kernel without an ONNX library.
        """
        declaration = self.ptx[: self.ptx.index("{", self.ptx.index(".entry"))]
        return replace(self, ptx=declaration + "{\n\tret;\n}\n", grid=(1, 1, 1), launch_shape=SKIPPED_CONFIG)


def write_compiled_kernels(kernels: Iterable[CompiledKernel], path: Path) -> None:
    """Write `kernels` to `path` in the bundle format, which the runtime's `IPluginV3` plugin also reads."""
    path.write_text(json.dumps([asdict(kernel) for kernel in kernels], indent=1))


def read_compiled_kernels(path: Path) -> list[CompiledKernel]:
    import msgspec  # imported lazily: the kernels must run with only PyTorch and Triton installed

    return msgspec.json.decode(path.read_bytes(), type=list[CompiledKernel])
