import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.sass import analyze_machine_code
from export.models.l2fmamba.fused import pack_scan_operands
from export.models.l2fmamba.reference import ORDERS
from plugins.adapter.op import run_reference
from plugins.adapter.torch_op import run_kernel
from plugins.scan_backward import MAX_CHUNK, SelectiveScanFunction
from tests.support.faults import drop_scan_carry
from tests.support.kernels import DEVICE, compare_with_reference, run_guarded
from tests.support.scan_gradients import compute_max_gradient_error

BACKWARD_OPS = ("adjoint_summaries", "scan_gradients")


def create_scan_function(lowering, chunk):
    def run_scan(mixer, z):
        proj_weight, weights = pack_scan_operands(mixer, z.shape[-1])
        options = {"order": mixer.order, "states": mixer.states, "chunk": chunk}
        return SelectiveScanFunction.apply(z, z @ proj_weight, weights, lowering, options)

    return run_scan


@settings(max_examples=8)
@given(
    order=st.sampled_from(ORDERS),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(2, 3), st.integers(1, 3)),
    channels=st.sampled_from([16, 64]),
    states=st.sampled_from([1, 3, 16]),
    chunk=st.integers(2, 12),
)
def test_kernels_match_references_and_autograd(order, shape, channels, states, chunk):
    batch, views, height, width = shape
    run_scan = create_scan_function(compare_with_reference(run_guarded), chunk)
    assert compute_max_gradient_error(run_scan, order, (batch, views, views, height, width, channels), states) < 1e-4


@pytest.mark.parametrize(("order", "chunk", "size"), [("intra", 4, 2), ("macpi", 5, 2), ("inter", MAX_CHUNK, 6)])
def test_torch_ops_match_autograd(order, chunk, size):
    assert (
        compute_max_gradient_error(
            create_scan_function(run_kernel, chunk), order, (1, 2, 2, size, size, 16), device=DEVICE
        )
        < 1e-4
    )


def test_dropped_carry_is_detected():
    assert (
        compute_max_gradient_error(
            create_scan_function(drop_scan_carry(run_reference), 5), "inter", (1, 2, 2, 2, 3, 16)
        )
        > 1e-2
    )


def count_spilled_bytes():
    spilled_bytes = {}

    def compile_backward_op(op, *tensors, **options):
        if op.name in BACKWARD_OPS:
            plugin = op.specialize(*tensors, **options)
            spilled_bytes[op.name] = [analyze_machine_code(plugin, capability).spilled_bytes for capability in (87, 90)]
        return run_reference(op, *tensors, **options)

    compute_max_gradient_error(create_scan_function(compile_backward_op, 16), "macpi", (1, 5, 5, 2, 2, 64), states=16)
    return spilled_bytes


def test_kernels_compile_without_spills(run_in_fresh_process):
    assert run_in_fresh_process(count_spilled_bytes) == {name: [0, 0] for name in BACKWARD_OPS}
