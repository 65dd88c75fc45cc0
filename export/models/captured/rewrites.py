"""Equivalents of the ATen ops that a functional graph, ONNX or TensorRT cannot express."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

RESHAPE_VIEWS = {"view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh"}


def fold_columns(
    columns: Tensor,
    size: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    """Compute `aten.col2im`, which TensorRT lacks, as a transpose, or as a transposed convolution if blocks overlap."""
    axes = zip(size, kernel, dilation, padding, stride, strict=True)
    rows, row_length = ((length + 2 * pad - gap * (taps - 1) - 1) // step + 1 for length, taps, gap, pad, step in axes)
    tap_count = kernel[0] * kernel[1]
    if list(stride) == list(kernel) and max(dilation) == 1:
        blocks = columns.reshape(-1, *kernel, rows, row_length).permute(0, 3, 1, 4, 2)
        image = blocks.reshape(-1, 1, rows * kernel[0], row_length * kernel[1])
    else:
        one_hot = torch.eye(tap_count).reshape(tap_count, 1, *kernel)
        image = F.conv_transpose2d(
            columns.reshape(-1, tap_count, rows, row_length), one_hot, None, stride, 0, 0, 1, dilation
        )
    height, width = size
    top, left = padding
    bottom, right = max(top + height - image.shape[2], 0), max(left + width - image.shape[3], 0)
    if bottom or right:  # the pixels that no block covers
        image = F.pad(image, (0, right, 0, bottom))
    image = image[..., top : top + height, left : left + width]
    return image.reshape(*columns.shape[:-2], -1, height, width).clone(memory_format=torch.contiguous_format)


def _split_into_slices(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    bounds = [*range(0, length, sizes), length] if isinstance(sizes, int) else [0, *itertools.accumulate(sizes)]
    return [x.narrow(dim, start, stop - start) for start, stop in itertools.pairwise(bounds)]


def _unbind_into_selects(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


def _copy_values(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


def _fill_values(target: Tensor, value: Any = 0) -> Tensor:
    return _copy_values(target, torch.as_tensor(value))


REWRITES: dict[str, Callable[..., Any]] = {
    "col2im": fold_columns,
    "split": _split_into_slices,
    "split_with_sizes": _split_into_slices,
    "unsafe_split": _split_into_slices,
    "unbind": _unbind_into_selects,
    "copy": _copy_values,
    "fill": _fill_values,
    "zero": _fill_values,
}


def scatter_view(op_name: str, parent: Tensor, arguments: Sequence[Any], values: Tensor) -> Tensor | None:
    """Return `parent` with `values` in its view `op_name(parent, *arguments)`, or None if that view has no inverse."""
    if op_name in RESHAPE_VIEWS:
        return values.reshape(parent.shape)
    match op_name:
        case "t" | "transpose":
            return getattr(values, op_name)(*arguments)
        case "permute":
            order = [axis % parent.ndim for axis in arguments[0]]
            return values.permute([order.index(axis) for axis in range(parent.ndim)])
        case "select":
            axis, index = arguments
            start = index % parent.shape[axis]
            return _scatter_slice(parent, values.unsqueeze(axis % parent.ndim), axis, start, start + 1)
        case "slice":
            return _scatter_slice(parent, values, *arguments)
    return None


def _scatter_slice(
    parent: Tensor, values: Tensor, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Tensor:
    """Compute `aten.slice_scatter` by concatenation, which is faster than ONNX's ScatterND on every backend."""
    length = parent.shape[axis]
    indices = range(length)[start:stop:step]
    if not indices:
        return parent
    if step > 1:
        order = torch.arange(length)
        order[indices.start : indices.stop : step] = length + torch.arange(len(indices))
        return torch.cat([parent, values], axis).index_select(axis, order)
    pieces = parent.narrow(axis, 0, indices.start), values, parent.narrow(axis, indices.stop, length - indices.stop)
    return values if len(indices) == length else torch.cat([piece for piece in pieces if piece.shape[axis]], axis)
