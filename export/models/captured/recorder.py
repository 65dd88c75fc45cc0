"""Records a `Graph` while a network runs on real tensors.

An op that does not depend on the inputs is only executed, and its result is a constant of the graph. So a mask that
Python loops build costs what it costs in eager mode, and `torch.export`, which traces every iteration, never sees it.
"""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from runtime.errors import InputError

from .graph import FUNCTIONS, Graph, Node, Value, encode_argument, narrow_dtype
from .rewrites import RESHAPE_VIEWS, REWRITES, scatter_view

# Composite ops that ONNX has as one node. Every other composite op is recorded as its decomposition.
KEPT_OP_PREFIXES = (
    *("linear", "matmul", "scaled_dot_product_attention", "softmax", "prelu", "grid_sampler", "lstm", "gru"),
    *("layer_norm", "group_norm", "instance_norm", "batch_norm", "upsample_", "max_pool", "adaptive_avg_pool"),
)
HOST_CONVERSIONS = (Tensor.numpy, Tensor.tolist, Tensor.__array__)
LIBRARY_PACKAGES = {"torch", "einops", "contextlib", "functools", "plugins", "export"}
MAX_UNCOMPRESSED_ELEMENTS = 4096

_origin: ContextVar[tuple[str, str] | None] = ContextVar("origin", default=None)


@contextlib.contextmanager
def override_origin(scope: str, source: str) -> Iterator[None]:
    """Record nodes with `scope` and `source`, instead of those on the call stack."""
    token = _origin.set((scope, source))
    try:
        yield
    finally:
        _origin.reset(token)


def is_library_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in LIBRARY_PACKAGES


def record_graph(network: nn.Module, inputs: Sequence[Tensor]) -> Graph:
    """Run `network` on `inputs`, and return its graph. Raise InputError at an op that no static graph can hold."""
    recorder = _Recorder({id(module): name for name, module in network.named_modules()})
    with torch.inference_mode():
        inputs = [tensor.clone() for tensor in inputs]
        values = [recorder.define_value(tensor) for tensor in inputs]
        with _FunctionRecorder(recorder), recorder:
            outputs = network(*inputs)
        names = [recorder.read_tensor(output) for output in tree_leaves(outputs)]

    live_names, nodes = set(names), []
    for node in reversed(recorder.nodes):
        if any(output.name in live_names for output in node.outputs):
            live_names.update(node.inputs)
            nodes.append(node)
    constants = {name: tensor.clone() for name, tensor in recorder.constants.items() if name in live_names}
    return Graph(values, nodes[::-1], names, constants)


@dataclass
class _View:
    """How a tensor aliases `parent`. Its node is recorded when it is read, and again after a write to its base."""

    function: Any
    parent: Tensor
    arguments: Sequence[Any]
    parent_name: str | None = None
    name: str = ""


class _Recorder(TorchDispatchMode):
    """Records the ATen ops that depend on the inputs, and turns in-place ops into functional ones."""

    def __init__(self, module_paths: dict[int, str]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self._module_paths = module_paths
        self._names = WeakIdKeyDictionary()  # of each base tensor that depends on the inputs
        self._views = WeakIdKeyDictionary()
        self._value_count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        if not name.startswith(KEPT_OP_PREFIXES):
            with self:
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            if torch.Tag.nondeterministic_seeded in function.tags:
                raise self.create_error(name, "is random, even in eval mode", "make it depend on `self.training`")

        is_variable = self.is_variable([args, kwargs])
        if name in REWRITES and (is_variable or function.is_view):
            with self:
                return REWRITES[name](*args, **kwargs)
        if function._schema.is_mutable and is_variable:
            return self._record_mutation(function, args, kwargs)
        result = function(*args, **kwargs)
        if function.is_view:
            if result is not args[0]:
                self._views[result] = _View(function, args[0], args[1:])
        elif "empty" in name:
            result.zero_()  # so that the constants are reproducible
        elif is_variable and not (name.endswith("_like") or name.startswith("new_")):
            self._record_op(function, args, kwargs, result)
        return result

    def is_variable(self, operands: Any) -> bool:
        """Return whether any tensor in `operands` depends on the network's inputs."""
        return any(isinstance(x, Tensor) and self._find_base(x) in self._names for x in tree_leaves(operands))

    def define_value(self, tensor: Tensor) -> Value:
        value = self._create_value(tensor)
        self._names[tensor] = value.name
        return value

    def add_node(self, op: str, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        encoded_arguments = encode_argument(arguments, self.read_tensor)
        encoded_options = {name: encode_argument(value, self.read_tensor) for name, value in options.items()}
        outputs = [self.define_value(tensor) for tensor in tree_leaves(result)]
        self.nodes.append(Node(op, encoded_arguments, encoded_options, outputs, *self._find_origin()))

    def read_tensor(self, tensor: Tensor) -> str:
        """Return the name of the value or constant that has the current contents of `tensor`."""
        if not self.is_variable(tensor):
            return self._add_constant(tensor)
        if (view := self._views.get(tensor)) is None:
            return str(self._names[tensor])
        if (parent_name := self.read_tensor(view.parent)) != view.parent_name:
            view.parent_name, view.name = parent_name, self._add_view_node(view, parent_name, tensor)
        return str(view.name)

    def create_error(self, op_name: str, problem: str, hint: str) -> InputError:
        return InputError(f"cannot export `{op_name}` at {self._find_origin()[1]}: it {problem}; {hint}")

    def _record_op(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = function.overloadpacket.__name__
        if function.namespace != "aten":
            raise self.create_error(f"{function.namespace}::{name}", "is an extension's op", "use PyTorch's own ops")
        if not all(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            name = "item" if name == "_local_scalar_dense" else name
            raise self.create_error(name, "passes a value from the image to Python", "use torch.where, not a branch")
        has_dynamic_shape = torch.Tag.dynamic_output_shape in function.tags
        if name == "index":
            has_dynamic_shape = any(x is not None and x.dtype == torch.bool and self.is_variable(x) for x in args[1])
            masks_as_indices = (x.nonzero().T if x is not None and x.dtype == torch.bool else [x] for x in args[1])
            args = args[0], [index for indices in masks_as_indices for index in indices]
        if has_dynamic_shape:
            raise self.create_error(name, "has a shape that depends on the image", "use torch.where, not a selection")

        if name in ("clone", "_to_copy") and narrow_dtype(result.dtype) == narrow_dtype(args[0].dtype):
            self._names[result] = self.read_tensor(args[0])
        elif name == "_to_copy":
            self.add_node(function.__name__, args, {"dtype": result.dtype}, result)
        elif name == "_unsafe_view":
            self.add_node("reshape.default", args, {}, result)
        else:
            self.add_node(function.__name__, args, kwargs, result)

    def _record_mutation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Record the functional form of an in-place or `out=` op, and write its result through any chain of views."""
        name = function.overloadpacket.__name__
        target = base = kwargs.get("out", args[0])
        functional_name = name.replace("__i", "__") if name.startswith("__i") else name.strip("_").removesuffix("_impl")
        functional = getattr(torch.ops.aten, functional_name, None)
        if functional is None or not isinstance(target, Tensor) or not (name.endswith("_") or "out" in kwargs):
            raise self.create_error(name, "modifies its arguments", "use its out-of-place form")
        with self:
            values = functional(*args, **{key: value for key, value in kwargs.items() if key != "out"})
            values = values.to(target.dtype)
        if torch.Tag.inplace_view in function.tags or values.shape != target.shape:
            self._names[target] = self.read_tensor(values)
            self._views.pop(target, None)
            return function(*args, **kwargs)
        while view := self._views.get(base):
            view_name, base = view.function.overloadpacket.__name__, view.parent
            with self:
                values = scatter_view(view_name, base, view.arguments, values)
            if values is None:
                raise self.create_error(name, f"writes through `{view_name}`", "clone the view first")
        if self.is_variable(values):
            self._names[base] = self.read_tensor(values)
        else:
            self._names.pop(base, None)
        base.copy_(values.clone())
        return target

    def _add_view_node(self, view: _View, parent_name: str, tensor: Tensor) -> str:
        name = view.function.overloadpacket.__name__
        if name == "as_strided" or tensor.dtype != view.parent.dtype and name == "view":  # noqa: RUF021
            raise self.create_error(name, "depends on the memory layout", "use reshape, permute or unfold")
        if tensor.shape == view.parent.shape and name in (*RESHAPE_VIEWS, "slice", "expand"):
            return parent_name
        if name in RESHAPE_VIEWS:  # a replayed tensor may have other strides, which `view` would reject
            if self.nodes and self.nodes[-1].op == "reshape.default" and self.nodes[-1].outputs[0].name == parent_name:
                parent_name = self.nodes[-1].inputs[0]
            return self._add_unary_node("reshape.default", parent_name, [tensor.shape], tensor)
        return self._add_unary_node(view.function.__name__, parent_name, view.arguments, tensor)

    def _add_unary_node(self, op: str, input_name: str, arguments: Sequence[Any], result: Tensor) -> str:
        value = self._create_value(result)
        self.nodes.append(
            Node(op, [{"value": input_name}, *encode_argument(arguments)], {}, [value], *self._find_origin())
        )
        return value.name

    def _add_constant(self, tensor: Tensor) -> str:
        """Store a copy of `tensor`. A large one is stored once along each axis on which it does not vary."""
        stored = tensor.detach().to(narrow_dtype(tensor.dtype))
        for axis in range(tensor.ndim if tensor.numel() > MAX_UNCOMPRESSED_ELEMENTS else 0):
            if torch.equal(stored, stored.narrow(axis, 0, 1).expand_as(stored)):
                stored = stored.narrow(axis, 0, 1)
        stored = stored.clone(memory_format=torch.contiguous_format)
        digest = hashlib.sha256(f"{stored.dtype}{list(stored.shape)}".encode() + stored.numpy().tobytes())
        name = f"constant_{digest.hexdigest()[:16]}"
        self.constants[name] = stored
        return (
            name
            if stored.shape == tensor.shape
            else self._add_unary_node("expand.default", name, [tensor.shape], tensor)
        )

    def _create_value(self, tensor: Tensor) -> Value:
        self._value_count += 1
        return Value.from_tensor(f"value_{self._value_count}", tensor)

    def _find_base(self, tensor: Tensor) -> Tensor:
        while view := self._views.get(tensor):
            tensor = view.parent
        return tensor

    def _find_origin(self) -> tuple[str, str]:
        """Return the path of the innermost running module, and the innermost line outside the libraries."""
        if origin := _origin.get():
            return origin
        scope = source = None
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not record_graph.__code__ and (scope is None or source is None):
            if source is None and not is_library_frame(frame):
                source = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            if scope is None and frame.f_code.co_name == "forward":
                scope = self._module_paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return (scope or "").partition(".")[2], source or "layout"


class _FunctionRecorder(TorchFunctionMode):
    """Records each call of a function in FUNCTIONS as one node, and rejects reads that bypass ATen's dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._ops: dict[Callable[..., Any], str] = {function: op for op, function in FUNCTIONS.items()}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if function in HOST_CONVERSIONS and recorder.is_variable(args):
            raise recorder.create_error(function.__name__, "passes the image to Python", "use PyTorch's own ops")
        if function not in self._ops or not recorder.is_variable(args):
            return function(*args, **kwargs)
        with _disable_current_modes():
            result = function(*args, **kwargs)
            recorder.add_node(self._ops[function], args, kwargs, result)
        return result
