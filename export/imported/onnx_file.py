"""A user's ONNX file as a PyTorch module, so that it is captured, calibrated and exported like any other network."""

import base64
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import einops
import numpy as np
import onnx
import onnx.inliner
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

from runtime.errors import InputError

from ..models.captured.onnx_nodes import create_session, execute_model, run_onnx_node
from ..models.captured.recorder import override_origin
from ..models.captured.rewrites import fold_columns
from ..models.source import CallingConvention, parse_layout
from ..onnx_graph import OPSET
from .adapter import GRAPH_LAYOUT, ModuleAdapter

MAX_BYTES = (2 << 30) - 1  # protobuf's limit
STANDARD_DOMAINS = ("", "ai.onnx")
LAYOUTS_BY_RANK = {5: GRAPH_LAYOUT, 6: "grid"}
QUANTIZED_OPS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
DYNAMIC_OPS = {"NonZero", "Unique", "Compress", "NonMaxSuppression"}


class OnnxSession(nn.Module):
    """Runs the file unchanged in ONNX Runtime."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__()
        self._model = model
        self.input = _get_input(model)
        self.input_shape = [size.dim_value or None for size in self.input.type.tensor_type.shape.dim]
        self._session: Any = None

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Run `x` in batches of the file's own size, if that is static."""
        static_batch, *sizes = self.input_shape
        if len(sizes) != x.ndim - 1 or any(size not in (None, n) for size, n in zip(sizes, x.shape[1:], strict=True)):
            raise InputError(
                f"the ONNX file takes the shape {self.input_shape}, got {list(x.shape)}; check --input-views, --layout "
                "and --tile"
            )
        if static_batch in (None, len(x)):
            return self.run_batch(x)
        assert static_batch
        padded = x[torch.arange(math.ceil(len(x) / static_batch) * static_batch) % len(x)]
        batches = [self.run_batch(batch) for batch in padded.split(static_batch)]
        outputs = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        return {name: output[: len(output) * len(x) // len(padded)] for name, output in outputs.items()}

    def run_batch(self, x: Tensor) -> dict[str, Tensor]:
        self._session = self._session or create_session(self._model.SerializeToString())
        arrays = self._session.run(None, {self.input.name: x.numpy()})
        return {value.name: torch.from_numpy(y) for value, y in zip(self._model.graph.output, arrays, strict=True)}


class OnnxInterpreter(OnnxSession):
    """Runs the file node by node. Only the nodes that lftrt quantizes, counts or rewrites become PyTorch ops."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self._opset = _get_opset(model)
        self.initializers = {item.name: torch.tensor(numpy_helper.to_array(item)) for item in model.graph.initializer}
        weights = (tensor for tensor in self.initializers.values() if tensor.is_floating_point() and tensor.ndim)
        self.weights = nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in weights)

    def run_batch(self, x: Tensor) -> dict[str, Tensor]:
        graph = self._model.graph
        values = {**self.initializers, self.input.name: x}
        output_names = [value.name for value in graph.output]
        last_uses = {name: index for index, node in enumerate(graph.node) for name in _list_inputs(node)}
        for index, node in enumerate(graph.node):
            weight_names = (name.rpartition(".")[0] for name in node.input if name in self.initializers)
            scope = next(filter(None, weight_names), node.name.strip("/").replace("/", ".") or f"node{index}")
            with override_origin(f"{scope}", f"node {node.name or index}"):
                try:
                    results = self._run_node(node, values)
                except InputError:
                    raise
                except Exception as error:  # ONNX Runtime has its own exception types
                    raise InputError(f"cannot run `{node.op_type}` at node {node.name or index}: {error}") from error
            values.update(zip(filter(None, node.output), results, strict=True))
            for name in set(_list_inputs(node)).difference(output_names):
                if last_uses[name] == index:
                    values.pop(name, None)
        return {name: values[name] for name in output_names}

    def _run_node(self, node: onnx.NodeProto, values: Mapping[str, Tensor]) -> Sequence[Tensor]:
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        if (
            result := _run_in_pytorch(node.op_type, [values[name] for name in node.input if name], attributes)
        ) is not None:
            return [result]
        inputs = {name: values[name] for name in _list_inputs(node) if name in values}
        anonymous_node = onnx.NodeProto(
            op_type=node.op_type, input=node.input, output=node.output, attribute=node.attribute
        )
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            types = [helper.np_dtype_to_tensor_dtype(_to_numpy_dtype(x.dtype)) for x in inputs.values()]
            graph = helper.make_graph(
                [anonymous_node],
                "node",
                [helper.make_tensor_value_info(name, dtype, None) for name, dtype in zip(inputs, types, strict=True)],
                [helper.make_empty_tensor_value_info(name) for name in node.output if name],
            )
            model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", self._opset)])
            encoded_model = base64.b64encode(model.SerializeToString()).decode()
            results = execute_model(encoded_model, list(inputs.values()))
        if not inputs:
            return results
        specs = [[list(result.shape), str(result.dtype).removeprefix("torch.")] for result in results]
        return run_onnx_node([node.op_type, self._opset, encoded_model, specs], *inputs.values())


class OnnxAdapter(ModuleAdapter):
    """Records the interpreter, and takes its reference outputs from the unchanged file."""

    def __init__(self, path: Path, convention: CallingConvention) -> None:
        model = _read_model(path)
        session = OnnxSession(model)
        output_ranks = [len(value.type.tensor_type.shape.dim) for value in model.graph.output]
        rank = len(session.input_shape)
        output_layout = None if rank in output_ranks or convention.layout else LAYOUTS_BY_RANK.get(output_ranks[0])
        convention = replace(
            convention,
            layout=convention.layout or LAYOUTS_BY_RANK.get(rank),
            output_layout=convention.output_layout or output_layout,
        )
        super().__init__(OnnxInterpreter(_normalize_model(model, path)), convention)
        self._session = session

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return ModuleAdapter(self._session, self.convention).run(inputs)

    def find_static_size(self) -> tuple[int, int, int] | None:
        """Return the batch and the tile of the file, or None if its tile is dynamic."""
        batch, *sizes = self._session.input_shape
        if None in sizes:
            return None
        views, layout = self.geometry.views_in, parse_layout(self.convention.layout or "mosaic")
        placeholder = np.broadcast_to(np.False_, [size or views**2 for size in (batch, *sizes)])
        try:
            count, *_, height, width = einops.rearrange(
                placeholder, f"{layout} -> {GRAPH_LAYOUT}", u=views, v=views
            ).shape
        except einops.EinopsError as error:
            raise InputError(
                f"the ONNX file takes the shape {self._session.input_shape}, which is not '{layout}' with "
                f"{views}x{views} views of luma; check --input-views and --layout"
            ) from error
        return count if batch else 1, height, width


def _run_in_pytorch(op_type: str, inputs: list[Tensor], attributes: dict[str, Any]) -> Tensor | None:
    """Return the output of a node, or None if it is not one that PyTorch should run."""
    match op_type, inputs:
        case "Shape", [x]:
            return torch.tensor(x.shape[attributes.get("start", 0) : attributes.get("end")], dtype=torch.int64)
        case "Size", [x]:
            return torch.tensor(x.numel())
        case "Identity" | "Dropout", [x]:
            return x
        case "Cast", [x]:
            dtype = torch.from_numpy(np.empty(0, helper.tensor_dtype_to_np_dtype(attributes["to"]))).dtype
            return x.to(torch.float32 if dtype.is_floating_point else dtype)
        case "CastLike", [x, like]:
            return x.to(like.dtype)
        case "MatMul", [x, y]:
            return x @ y
        case "Einsum", _:
            return torch.einsum(attributes["equation"].decode(), *inputs)
        case "Gemm", [x, y, *bias] if attributes.get("alpha", 1) == attributes.get("beta", 1) == 1:
            return F.linear(x.T if attributes.get("transA") else x, y if attributes.get("transB") else y.T, *bias)
        case "Conv" | "ConvTranspose" | "Col2Im", [x, operand, *rest]:
            rank = len(operand) if op_type == "Col2Im" else operand.ndim - 2
            stride, dilation = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
            padding = attributes.get("pads", [0] * 2 * rank)
            is_explicit = attributes.get("auto_pad", b"NOTSET") == b"NOTSET" and "output_shape" not in attributes
            if not is_explicit or padding[:rank] != padding[rank:]:
                return None
            if op_type == "Col2Im":
                return (
                    fold_columns(x, operand.tolist(), rest[0].tolist(), dilation, padding[:2], stride)
                    if rank == 2
                    else None
                )
            is_transposed, output_padding = op_type == "ConvTranspose", attributes.get("output_padding", [0] * rank)
            conv_bias, groups = rest[0] if rest else None, attributes.get("group", 1)
            return torch.convolution(
                x, operand, conv_bias, stride, padding[:rank], dilation, is_transposed, output_padding, groups
            )
    return None


def _read_model(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} exceeds 2 GiB, the limit of an ONNX graph")
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
    except MemoryError:
        raise
    except Exception as error:  # protobuf, the checker and external data each have their own exception types
        raise InputError(f"{path} is not a valid ONNX file, or lacks its external data: {error}") from error
    return model


def _normalize_model(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Inline the functions of `model`, and convert it to OPSET if it is older. Reject what an engine cannot hold."""
    model = onnx.inliner.inline_local_functions(model)
    for node in _iterate_nodes(model.graph):
        for is_rejected, problem in (
            (node.domain not in STANDARD_DOMAINS, f"is a custom op of '{node.domain}'; export with standard ops"),
            (node.op_type in QUANTIZED_OPS, "is quantized; pass the FP32 graph, with --precision int8"),
            (node.op_type in DYNAMIC_OPS, "has a shape that depends on its data; use Where"),
        ):
            if is_rejected:
                raise InputError(f"cannot export `{node.op_type}` at node {node.name} of {path}: it {problem}")
    if _get_opset(model) >= OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(f"{path} cannot be converted to opset {OPSET} ({error}); export it at that opset") from error


def _get_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    initializers = {item.name for item in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializers]
    if [value.type.tensor_type.elem_type for value in inputs] != [onnx.TensorProto.FLOAT]:
        actual = ", ".join(map(helper.printable_value_info, inputs)) or "none"
        raise InputError(f"the ONNX file must have one FP32 input, the luma, and has {actual}; --precision converts it")
    return inputs[0]


def _get_opset(model: onnx.ModelProto) -> int:
    return max(entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)


def _iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nodes(attribute.g)


def _list_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the names that `node` reads, including those that its subgraphs may read from the outer scope."""
    inner_nodes = (inner for attribute in node.attribute for inner in _iterate_nodes(attribute.g))
    return [name for item in (node, *inner_nodes) for name in item.input if name]


def _to_numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=torch.float32 if dtype.is_floating_point else dtype).numpy().dtype
