"""TensorRT's runtime requirements on every op, in Triton's interpreter. `test_ptx.py` checks the static ones."""

import pytest
import torch

from lftrt.profiling.profiler import load_op_stages
from tests.plugins.op_calls import SMALL_CASES, record_small_network_calls
from tests.support.kernels import run_guarded


@pytest.fixture(scope="module", params=SMALL_CASES)
def calls(request):
    return record_small_network_calls(request.param)


def test_kernels_write_every_output_element(calls):
    """TensorRT does not zero the outputs. `run_guarded` initializes them to NaN."""
    for op, tensors, options in calls:
        assert all(output.isfinite().all() for output in run_guarded(op, *tensors, **options)), op.name


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_input_bits_cause_no_out_of_bounds_access(calls):
    """TensorRT times kernels on uninitialized memory. `run_guarded` checks the bounds of each access."""
    generator = torch.Generator().manual_seed(0)

    def randomize_bits(tensor):
        random_bytes = torch.randint(256, (tensor.nbytes,), dtype=torch.uint8, generator=generator)
        return random_bytes.view(tensor.dtype).reshape(tensor.shape)

    for op, tensors, options in calls:
        assert run_guarded(op, *(None if tensor is None else randomize_bits(tensor) for tensor in tensors), **options)


def test_ops_and_kernels_have_profiling_stages(calls):
    for op, _, _ in calls:
        assert load_op_stages()[op.name] == load_op_stages()[op.kernel.__name__]
