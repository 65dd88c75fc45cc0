"""Each plugin's exact PTX against its reference, launched through the CUDA driver as TensorRT launches it."""

import numpy as np
import pytest
import torch

from benchmarks.driver import TOLERANCES, BoundKernel, compute_relative_error, run_with_driver
from benchmarks.gpu_check.networks import DRY_RUN_TILE
from calibration.simulation import Fp32AccumulationMode
from export.models import MODELS
from export.target import DTYPES
from plugins import scan
from plugins.adapter.op import run_reference
from plugins.adapter.ptx import compile_ptx
from runtime.gpu import find_gpu
from tests.plugins.op_calls import (
    FP32_CASES,
    SMALL_CASES,
    OpCall,
    create_random_network,
    record_one_call_per_op,
    record_op_calls,
    record_small_network_calls,
)
from tests.plugins.test_ptx import FORBIDDEN_PTX_PATTERN
from tests.support.kernels import compare_with_reference

pytestmark = pytest.mark.gpu

L2FMAMBA_OPS = {"conv_project", "scan_summaries", "scan_carry", "scan_outputs", "gate_expand", "contract_project"}
L2FMAMBA_OPS |= {"pixel_patches", "overlap_add"}
LFAMF_OPS = {"warp_blend", "warp_blend_by_coverage", "narrow_conv", "gate_inputs", "gated_merge"}


def check_default_configs(calls):
    """Compare each of `calls` with its reference. Return the names of the ops that were checked."""
    lowering = compare_with_reference(run_with_driver)
    with Fp32AccumulationMode():
        for op, tensors, options in calls:
            lowering(op, *tensors, **options)
    return lowering.checked


def check_every_plugin(model_names, dtype, batch_size, tile):
    sm_count = find_gpu().multiprocessors
    return check_default_configs(
        call
        for name in model_names
        for call in record_op_calls(name, create_random_network(name), dtype, batch_size, tile, sm_count).values()
    )


def test_fp16_ptx_matches_reference(run_in_fresh_process):
    checked_ops = run_in_fresh_process(check_every_plugin, ["l2fmamba_x4", "lfamf_7x7"], torch.float16, 1, DRY_RUN_TILE)
    assert checked_ops == L2FMAMBA_OPS | LFAMF_OPS


def check_one_fp32_plugin_per_op():
    return check_default_configs(
        call
        for name, batch_size, tile in FP32_CASES
        for call in record_one_call_per_op(name, create_random_network(name), torch.float32, batch_size, tile)
    )


def test_fp32_ptx_matches_reference(run_in_fresh_process):
    assert run_in_fresh_process(check_one_fp32_plugin_per_op) == L2FMAMBA_OPS | LFAMF_OPS


@pytest.mark.real_gpu
@pytest.mark.parametrize(("batch_size", "tile"), [(1, (32, 32)), (3, (12, 20))])
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("model_name", MODELS)
def test_ptx_matches_reference_at_larger_sizes(run_in_fresh_process, model_name, precision, batch_size, tile):
    expected_ops = L2FMAMBA_OPS if model_name.startswith("l2fmamba") else LFAMF_OPS
    assert run_in_fresh_process(check_every_plugin, [model_name], DTYPES[precision], batch_size, tile) == expected_ops


def create_multi_lane_scan_calls():
    """Return scans with enough states for several lanes: a single pass, then the first and last of three passes."""
    torch.manual_seed(0)
    z = torch.randn(1, 2, 2, 2, 3, 16).half()
    proj = torch.randn(1, 2, 2, 2, 3, 4 * (4 + 16 + 16)).half()
    weights = -torch.rand(4, 16 + 4 + 2, 16)
    options = {"order": "macpi", "states": 16}
    fp32_inputs = z.float(), proj.float(), weights
    # The single-pass configurations ignore these initial states, so they must be the correct ones.
    starts = scan.compute_start_states(run_reference, *fp32_inputs, **options, chunk=9)
    return [
        OpCall(scan.scan_outputs, (z, proj, weights, None), options | {"chunk": 24}),
        OpCall(scan.scan_summaries, (z, proj, weights, None), options | {"chunk": 9}),
        OpCall(scan.scan_outputs, (*fp32_inputs, starts), options | {"chunk": 9}),
    ]


def check_alternative_configs(call):
    """Compare each alternative launch configuration of `call` with the reference. Return their names."""
    plugin = call.plugin
    inputs = [tensor for tensor in call.tensors if tensor is not None]
    tolerance = max(TOLERANCES[tensor.dtype] for tensor in inputs)
    operands = tuple(map(plugin.launch.to_operand, plugin.input_specs + plugin.output_specs))
    with Fp32AccumulationMode():
        expected = call.op.reference(*call.tensors, **call.options)
    for config_name in plugin.launch.alternative_configs:
        kernel = compile_ptx(plugin, config_name)
        assert (kernel.entry, kernel.operands, kernel.launch_shape) == (plugin.name, operands, config_name)
        assert f".reqntid {kernel.threads}" in kernel.ptx and not FORBIDDEN_PTX_PATTERN.search(kernel.ptx)
        buffers = [np.full(spec.shape, np.nan, spec.type_name) for spec in plugin.output_specs]
        outputs = BoundKernel(kernel, [tensor.contiguous().numpy() for tensor in inputs], buffers).compute_outputs()
        errors = [compute_relative_error(*pair) for pair in zip(outputs, expected, strict=True)]
        assert all(error < tolerance for error in errors), (plugin.name, config_name, errors)
    return list(plugin.launch.alternative_configs)


def check_all_alternative_configs():
    cases = {"lanes": create_multi_lane_scan_calls()} | {name: record_small_network_calls(name) for name in SMALL_CASES}
    return {case: [name for call in calls for name in check_alternative_configs(call)] for case, calls in cases.items()}


def test_alternative_launch_configs_match_reference(run_in_fresh_process):
    checked = run_in_fresh_process(check_all_alternative_configs)
    assert set(checked["lanes"]) == {"2 lanes", "4 lanes", "one pass", "one pass, 2 lanes", "one pass, 4 lanes"}
    assert all(len(checked[model_name]) >= 10 for model_name in SMALL_CASES)
