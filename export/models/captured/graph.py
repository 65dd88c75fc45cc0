"""A network's ops for one input shape, as a functional graph that runs without the network's code."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from plugins.mamba import selective_scan_fn
from runtime.errors import BundleError

from .onnx_nodes import run_onnx_node

SCAN_OP, ONNX_OP = "selective_scan", "onnx_node"
FUNCTIONS: dict[str, Callable[..., Any]] = {SCAN_OP: selective_scan_fn, ONNX_OP: run_onnx_node}
MATMUL_OPS = {"convolution", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"}


@dataclass(frozen=True)
class Value:
    """An FP32, integer or boolean tensor that a graph takes or computes."""

    name: str
    shape: list[int]
    dtype: str

    @classmethod
    def from_tensor(cls, name: str, tensor: Tensor) -> "Value":
        return cls(name, list(tensor.shape), encode_argument(narrow_dtype(tensor.dtype))["dtype"])


@dataclass(frozen=True)
class Node:
    """One call. `encode_argument` describes `arguments` and `options`, which are its keyword arguments."""

    op: str  # an ATen overload such as `add.Tensor`, or a key of FUNCTIONS
    arguments: list[Any]
    options: dict[str, Any]
    outputs: list[Value]
    scope: str  # the path of the module that made the call
    source: str  # the file and line of the call, or the name of an ONNX node

    @property
    def op_name(self) -> str:
        return self.op.partition(".")[0]

    @property
    def is_matmul(self) -> bool:
        return self.op_name in MATMUL_OPS or self.op == SCAN_OP

    @property
    def inputs(self) -> list[str]:
        names: list[str] = []
        decode_argument([self.arguments, list(self.options.values())], names.append)
        return names

    def run(self, get_tensor: Callable[[str], Tensor]) -> Sequence[Tensor]:
        """Call the op on the tensors that `get_tensor` returns for its input names."""
        function: Any = FUNCTIONS.get(self.op) or _find_aten_op(self.op)
        options = {name: decode_argument(value, get_tensor) for name, value in self.options.items()}
        result = function(*decode_argument(self.arguments, get_tensor), **options)
        return [result] if isinstance(result, Tensor) else result


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]  # in execution order
    outputs: list[str]
    constants: Mapping[str, Tensor]  # the weights, and all else that does not depend on the inputs, by content hash

    def serialize(self) -> str:
        """Encode all but the constants as JSON, in Python's dialect, which has infinities."""
        return json.dumps([self.inputs, self.nodes, self.outputs], default=asdict)

    @classmethod
    def deserialize(cls, text: str, constants: Mapping[str, Tensor]) -> "Graph":
        import msgspec

        inputs, nodes, outputs = msgspec.convert(json.loads(text), tuple[list[Value], list[Node], list[str]])
        return cls(inputs, nodes, outputs, constants)


def _find_aten_op(name: str) -> torch._ops.OpOverload:
    """Return the overload `name`. It comes from a file, so it must not reach any other attribute, or file I/O."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if not isinstance(op, torch._ops.OpOverload) or packet in ("from_file", "save"):
        raise BundleError(f"the network's op `{name}` is not in PyTorch {torch.__version__}; build the bundle again")
    return op


def narrow_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return FP32 for any floating-point `dtype`. The build's precision overrides a network's own casts."""
    return torch.float32 if dtype.is_floating_point else dtype


def encode_argument(value: Any, get_name: Callable[[Tensor], str] = str) -> Any:
    """Convert `value` to JSON types. A tensor becomes {"value": its name}, and a dtype {"dtype": its name}."""
    if isinstance(value, Tensor):
        return {"value": get_name(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(narrow_dtype(value)).removeprefix("torch.")}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, list | tuple):
        return [encode_argument(item, get_name) for item in value]
    return value


def decode_argument(value: Any, get_tensor: Callable[[str], Any]) -> Any:
    match value:
        case {"value": name}:
            return get_tensor(name)
        case {"dtype": name}:
            return getattr(torch, name)
        case {"complex": parts}:
            return complex(*parts)
        case list():
            return [decode_argument(item, get_tensor) for item in value]
    return value
