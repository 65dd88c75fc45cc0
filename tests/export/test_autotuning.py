"""Autotuning of launch configurations. The kernels' exact PTX runs; only the timings are stubbed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.driver import TOLERANCES, BoundKernel, compute_relative_error
from export.builders import autotuning
from plugins import scan
from plugins.adapter.op import allocate_outputs
from plugins.adapter.ptx import compile_candidates
from plugins.adapter.torch_op import create_tuned_lowering
from tests.plugins.test_scan import create_scan_operands, scan_sequentially
from tests.support.kernels import DEVICE

SHAPE, STATES, RANK, CHUNK = (1, 2, 2, 2, 3, 16), 8, 4, 7
TENSORS = create_scan_operands(SHAPE, STATES, RANK, torch.float16)


def run_scan(lower, order="macpi", device="cpu"):
    return scan.selective_scan(lower, *(tensor.to(device) for tensor in TENSORS), order, STATES, CHUNK)


def specialize_scans(*orders):
    plugins = {}

    def record_plugin(op, *tensors, **options):
        plugin = op.specialize(*tensors, **options)
        plugins[plugin.name] = plugin
        return allocate_outputs(op, *tensors, **options)

    for order in orders:
        run_scan(record_plugin, order)
    return list(plugins.values())


def compile_scans():
    return [compile_candidates(plugin) for plugin in specialize_scans("macpi", "inter")]


@pytest.fixture(scope="module")
def candidates(run_in_fresh_process):
    """Groups for summaries, carry and outputs of "macpi", then summaries and outputs of "inter" (same carry)."""
    return run_in_fresh_process(compile_scans)


@pytest.fixture
def tune_with_latencies(monkeypatch):
    """A function that tunes `candidate_groups`, with `get_latency(candidate)` instead of a measurement."""
    bind_kernel = autotuning._bind_kernel
    bound_kernels = []

    def record_binding(kernel, *arguments):
        bound_kernels.append(kernel)
        return bind_kernel(kernel, *arguments)

    def tune_groups(candidate_groups, get_latency):
        monkeypatch.setattr(autotuning, "_measure_kernel_ms", lambda launch, stream: get_latency(bound_kernels[-1]))
        return autotuning.tune_launch_configs(candidate_groups)

    monkeypatch.setattr(autotuning, "_bind_kernel", record_binding)
    return tune_groups


def create_ptx_lowering(kernels):
    kernels_by_entry = {kernel.entry: kernel for kernel in kernels}

    def launch(op, *tensors, **options):
        plugin = op.specialize(*tensors, **options)
        inputs = [np.asarray(tensor) for tensor in tensors if tensor is not None]
        outputs = [np.full(spec.shape, np.nan, spec.type_name) for spec in plugin.output_specs]
        return tuple(
            map(torch.as_tensor, BoundKernel(kernels_by_entry[plugin.name], inputs, outputs).compute_outputs())
        )

    return launch


def matches_reference(y, order="macpi"):
    return compute_relative_error(y.cpu(), scan_sequentially(*TENSORS, order, STATES)) < TOLERANCES[torch.float16]


@pytest.mark.gpu
@pytest.mark.parametrize(("latency", "expected"), [(0.5, "2 lanes"), (0.99, "default")])
def test_tuning_selects_fastest_valid_config(candidates, tune_with_latencies, caplog, latency, expected):
    default, other = candidates[0]
    partial_grid = replace(other, grid=(1, 1, 1), launch_shape="partial grid")
    latencies = {"default": 1, "partial grid": 0.1, "2 lanes": latency}
    selected = tune_with_latencies([[default, partial_grid, other]], lambda kernel: latencies[kernel.launch_shape])
    assert selected == {default.entry: expected}
    assert "partial grid differs from its default" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("macpi_latency", "inter_latency", "expected"),
    [
        (3.5, 3.5, ["default"] * 5),
        (2.5, 3.5, ["skipped", "default", "one pass, 2 lanes", "default", "default"]),
        (2.5, 2.5, ["skipped", "skipped", "one pass, 2 lanes", "skipped", "one pass, 2 lanes"]),
    ],
)
def test_single_pass_competes_with_three_pass_total(
    candidates, tune_with_latencies, caplog, macpi_latency, inter_latency, expected
):
    one_pass_latencies = {candidates[2][0].entry: macpi_latency, candidates[4][0].entry: inter_latency}

    def get_latency(kernel):
        return {"one pass": 9, "one pass, 2 lanes": one_pass_latencies.get(kernel.entry)}.get(kernel.launch_shape, 1)

    launch_configs = tune_with_latencies(candidates, get_latency)
    assert list(launch_configs.values()) == expected and "differs" not in caplog.text
    kernels = autotuning.select_kernels([kernel for group in candidates for kernel in group], launch_configs)
    assert [kernel.launch_shape for kernel in kernels] == expected
    for order in ("macpi", "inter"):
        assert matches_reference(run_scan(create_ptx_lowering(kernels), order), order)


def test_torch_backend_uses_selected_configs():
    summaries, carry, outputs = (plugin.name for plugin in specialize_scans("macpi"))
    assert matches_reference(run_scan(create_tuned_lowering({summaries: "2 lanes"}), device=DEVICE))

    def run_with_nan_initial_states(launch_config):
        tuned = create_tuned_lowering({summaries: "skipped", carry: "skipped", outputs: launch_config})

        def lower(op, *tensors, **options):
            results = tuned(op, *tensors, **options)
            return results if op is scan.scan_outputs else [result.fill_(torch.nan) for result in results]

        return run_scan(lower, device=DEVICE)

    assert matches_reference(run_with_nan_initial_states("one pass"))
    assert run_with_nan_initial_states("default").isnan().all()
