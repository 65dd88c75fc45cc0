"""Runs kernels on a GPU or in Triton's interpreter, with bounds checks and comparisons against their references."""

import contextlib
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from benchmarks.driver import TOLERANCES, compute_relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_guarded(op, *tensors, **options):
    """Run `op` as a lowering, with outputs initialized to NaN. In the interpreter, an out-of-bounds access fails."""
    launch = op.specialize(*tensors, **options).launch
    inputs = [
        None if tensor is None else tensor.to(DEVICE).clone(memory_format=torch.contiguous_format) for tensor in tensors
    ]
    outputs = [spec and torch.full(spec.shape, torch.nan, dtype=spec.dtype, device=DEVICE) for spec in launch.outputs]
    with _check_bounds("create_masked_load", 0, inputs + outputs), _check_bounds("create_masked_store", 1, outputs):
        op.kernel[launch.grid](*inputs, *outputs, **launch.constants, **launch.compiler_options)
    return tuple(output.cpu() for output in outputs if output is not None)


def compare_with_reference(lower):
    """Wrap `lower` so that it checks each output against the op's reference, and returns the reference output.

    The wrapper's `checked` attribute is the set of op names that it has checked.
    """

    def lower_and_check(op, *tensors, **options):
        expected = op.reference(*tensors, **options)
        tolerance = max(TOLERANCES[tensor.dtype] for tensor in tensors if tensor is not None)
        for index, (result, reference) in enumerate(zip(lower(op, *tensors, **options), expected, strict=True)):
            assert (result.shape, result.dtype) == (reference.shape, reference.dtype), f"{op.name}, output {index}"
            assert compute_relative_error(result, reference) < tolerance, f"{op.name}, output {index}"
        lower_and_check.checked.add(op.name)
        return expected

    lower_and_check.checked = set()
    return lower_and_check


@contextlib.contextmanager
def _check_bounds(method_name, mask_index, tensors):
    original = getattr(InterpreterBuilder, method_name)
    spans = sorted((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors if tensor is not None)
    boundaries = np.array(spans, np.uint64).ravel()

    def check_access(builder, pointers, *rest, **keywords):
        addresses = pointers.data[np.broadcast_to(rest[mask_index].data, pointers.data.shape).astype(bool)]
        assert (np.searchsorted(boundaries, addresses, "right") % 2).all(), "out of bounds"
        return original(builder, pointers, *rest, **keywords)

    with mock.patch.object(InterpreterBuilder, method_name, check_access):
        yield
