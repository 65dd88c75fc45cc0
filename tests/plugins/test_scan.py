import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from plugins import scan
from plugins.adapter.op import run_reference
from tests.support.faults import SCAN_FAULTS
from tests.support.kernels import TOLERANCES, compare_with_reference, compute_relative_error, run_guarded

ORDERS = ("intra", "inter", "macpi")
AXIS_ORDERS = {"intra": ("hw", "wh"), "inter": ("uvhw", "vuwh"), "macpi": ("hwuv", "whvu")}  # outermost axis first


def create_scan_operands(shape, states, rank, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    proj_columns = math.ceil((rank + 2 * states) / 4) * 4
    z, proj = (
        torch.randn(*shape[:-1], width, generator=generator).to(dtype) for width in (shape[-1], 4 * proj_columns)
    )
    weights = torch.randn(4, states + rank + 2, shape[-1], generator=generator) / 2
    weights[:, :states] = -(2 * weights[:, :states]).exp()
    weights[:, -2] -= 2.5
    return z, proj, weights


def scan_sequentially(z, proj, weights, order, states):
    """Compute the scan one token at a time in float64. This oracle shares no code with the op."""
    z, proj, weights = z.double(), proj.double().unflatten(-1, (4, -1)), weights.double()
    rank, sizes = weights.shape[1] - states - 2, dict(zip("buvhw", z.shape, strict=False))
    y = z.new_zeros(*z.shape[:-1], 4, z.shape[-1])
    for direction in range(4):
        axes = AXIS_ORDERS[order][direction % 2]
        outer_axes = [axis for axis in "buvhw" if axis not in axes]
        steps = list(itertools.product(*(range(sizes[axis]) for axis in axes)))[:: 1 if direction < 2 else -1]
        for sequence in itertools.product(*(range(sizes[axis]) for axis in outer_axes)):
            state = 0
            for step in steps:
                coordinates = dict(zip([*outer_axes, *axes], sequence + step, strict=True))
                token = tuple(coordinates[axis] for axis in "buvhw")
                r, b, c = proj[token][direction][: rank + 2 * states].split([rank, states, states])
                dt = torch.log1p(torch.exp(r @ weights[direction, states:-2] + weights[direction, -2]))
                state = torch.exp(dt * weights[direction, :states]) * state + dt * z[token] * b[:, None]
                y[token][direction] = c @ state + weights[direction, -1] * z[token]
    return y.flatten(-2)


def measure_scan_error(lowering, shape, order, chunk, states=3, rank=2, dtype=torch.float32):
    z, proj, weights = create_scan_operands(shape, states, rank, dtype)
    y = scan.selective_scan(lowering, z, proj, weights, order, states, chunk)
    return compute_relative_error(y, scan_sequentially(z, proj, weights, order, states))


@pytest.mark.parametrize(
    ("order", "dtype"), [("intra", torch.float16), ("inter", torch.float32), ("macpi", torch.float16)]
)
def test_scan_matches_oracle_at_default_widths(order, dtype):
    assert (
        measure_scan_error(run_guarded, (1, 2, 2, 2, 3, 64), order, 5, states=16, rank=4, dtype=dtype)
        < TOLERANCES[dtype]
    )


@settings(max_examples=10)
@given(
    batch=st.integers(1, 2),
    views=st.integers(1, 3),
    height=st.integers(1, 3),
    width=st.integers(1, 4),
    channels=st.sampled_from([16, 32, 128]),
    order=st.sampled_from(ORDERS),
    chunk=st.integers(3, 20),
    states=st.integers(1, 5),
    rank=st.integers(1, 3),
)
def test_scan_matches_oracle_at_any_shape(batch, views, height, width, channels, order, chunk, states, rank):
    """Each kernel must match its reference, and the references together must match the oracle."""
    shape = batch, views, views, height, width, channels
    assert (
        measure_scan_error(compare_with_reference(run_guarded), shape, order, chunk, states, rank)
        < TOLERANCES[torch.float32]
    )


@pytest.mark.parametrize("chunk_count", [2, 16, 17, 70])
def test_carry_over_many_chunks(chunk_count):
    summaries = torch.rand(2, chunk_count - 1, 4, 2, 16, generator=torch.Generator().manual_seed(0)) / 8
    _, _, weights = create_scan_operands((1, 16), states=1, rank=1)
    (starts,) = compare_with_reference(run_guarded)(scan.scan_carry, summaries, weights)
    assert torch.equal(starts[:, 1], summaries[:, 0, :, :1])


@pytest.mark.parametrize("fault", SCAN_FAULTS)
def test_injected_fault_is_detected(fault):
    assert measure_scan_error(fault(run_reference), (1, 2, 2, 2, 3, 16), "inter", 5) > 10 * TOLERANCES[torch.float16]
    with pytest.raises(AssertionError, match="scan_"):
        measure_scan_error(compare_with_reference(fault(run_reference)), (1, 2, 2, 2, 3, 16), "inter", 5)


def test_reference_softplus_is_accurate_for_small_dt():
    z, proj, weights = create_scan_operands((1, 2, 2, 12, 12, 16), states=2, rank=1)
    weights[:, -2] -= 4.5  # dt near 0.001
    y = scan.selective_scan(run_reference, z, proj, weights, "macpi", 2, 50)
    assert compute_relative_error(y, scan_sequentially(z, proj, weights, "macpi", 2)) < 1e-5


@pytest.mark.parametrize("sm_count", [8, 16, 84, 132, 170])
@pytest.mark.parametrize("order", ORDERS)
def test_chunks_fill_sms_in_one_wave(order, sm_count):
    shape, sequence_count = (1, 5, 5, 32, 32, 64), 25 if order == "intra" else 1
    chunk_count = math.ceil(25600 / sequence_count / scan.compute_chunk_length(shape, order, sm_count))
    warp_count, max_warps = 4 * sequence_count * chunk_count, sm_count * scan.WARPS_PER_SM
    assert chunk_count == 1 or 0.85 * max_warps < warp_count <= max_warps


@pytest.mark.parametrize(("channels", "padded_channels"), [(8, 16), (48, 64), (96, 128), (360, 512)])
@pytest.mark.parametrize("chunk", [4, 16])
def test_unsupported_channel_count_is_rejected(channels, padded_channels, chunk):
    with pytest.raises(ValueError, match=f"z has {channels} channels.*zero-pad z and weights to {padded_channels}"):
        measure_scan_error(run_guarded, (1, 2, 2, 2, 2, channels), "inter", chunk)
