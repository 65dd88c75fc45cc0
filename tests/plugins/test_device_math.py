import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional as F

from plugins import device_math
from tests.support.kernels import DEVICE

SAMPLE_COUNT = 2**14


@triton.jit
def elementwise_kernel(x_ptr, y_ptr, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + index, FUNCTION(tl.load(x_ptr + index)))


def run_elementwise(function, x):
    y = torch.empty_like(x, device=DEVICE)
    elementwise_kernel[(len(x) // 1024,)](x.to(DEVICE), y, function, 1024)
    return y.cpu()


@pytest.mark.parametrize(
    ("name", "reference", "atol"),
    [("softplus", F.softplus, 1e-30), ("gelu", F.gelu, 6e-7), ("silu", F.silu, 1e-20), ("sigmoid", F.sigmoid, 1e-20)],
)
def test_function_matches_fp64_reference(name, reference, atol):
    x = torch.cat([torch.linspace(-12, 12, SAMPLE_COUNT - 4), torch.tensor([-6e4, -200, 200, 6e4])])
    torch.testing.assert_close(
        run_elementwise(getattr(device_math, name), x), reference(x.double()).float(), rtol=2e-6, atol=atol
    )


@pytest.mark.parametrize("name", ["softplus", "gelu", "silu", "leaky_relu"])
def test_function_propagates_nan(name):
    assert run_elementwise(getattr(device_math, name), torch.full((1024,), torch.nan)).isnan().all()
