"""Static checks of each plugin's PTX: TensorRT's ahead-of-time interface rules, and register spills on every GPU.

`test_contract.py` checks the rules that require running the kernels.
"""

import re
import subprocess
from pathlib import Path

import torch
import triton

from benchmarks.sass import analyze_machine_code
from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.l2fmamba.reference import Config
from plugins.adapter.ptx import MAX_SHARED_BYTES, compile_ptx
from tests.plugins.op_calls import (
    FP32_CASES,
    H100_SM_COUNT,
    create_random_network,
    record_one_call_per_op,
    select_one_per_op,
)
from tests.support.networks import list_specializations

CAPABILITIES = (80, 86, 87, 89, 90, 100, 110, 120)
ORIN_CAPABILITY, ORIN_SM_COUNT = 87, 16
PTXAS_DIRECTORY = Path(triton.__file__).parent / "backends/nvidia/bin"
FORBIDDEN_PTX_PATTERN = re.compile(r"cp\.async\.bulk|tensormap|cluster|wgmma|tcgen05|\.tf32|\.local|\.file|\.debug_")
CUSTOM_WIDTHS = [
    (Config(blocks=1, channels=32, states=8), torch.float16),
    (Config(blocks=1, channels=10, states=3), torch.float16),
    (Config(blocks=1, channels=128, states=32, ratio=2), torch.float16),
    (Config(blocks=1, channels=128, states=4), torch.float32),
]


def count_spilled_bytes(kernel, capability, output_directory):
    """Assemble `kernel` for a GPU of `capability`, as that GPU's driver would, and return its spill stores."""
    (output_directory / "kernel.ptx").write_text(kernel.ptx)
    ptxas = PTXAS_DIRECTORY / ("ptxas-blackwell" if capability >= 100 else "ptxas")
    command = [ptxas, "-v", "-arch", f"sm_{capability}", "kernel.ptx"]
    report = subprocess.run(command, cwd=output_directory, capture_output=True, text=True, check=True).stderr
    assert f"entry function '{kernel.entry}' for 'sm_{capability}'" in report
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


def check_interface_rules(kernels):
    assert len({kernel.entry for kernel in kernels}) == len(kernels) > 0
    for kernel in kernels:
        (name, parameters), *other_entries = re.findall(r"\.entry (\w+)\((.*?)\)", kernel.ptx, re.DOTALL)
        assert (name, other_entries) == (kernel.entry, [])
        assert re.findall(r"\.param (\.\w+)", parameters) == [".u64"] * len(kernel.operands)
        assert ".version 7.8\n.target sm_80\n" in kernel.ptx
        assert re.search(rf"\.reqntid {kernel.threads}\b", kernel.ptx)
        assert kernel.shared_bytes <= MAX_SHARED_BYTES and max(kernel.grid[1:]) < 2**16
        assert not FORBIDDEN_PTX_PATTERN.search(kernel.ptx), kernel.entry


def compile_default_fp16_kernels():
    """Return all kernels for an H100, and the scan kernels for an Orin: only their PTX depends on the SM count."""

    def list_plugins(model_name, sm_count):
        return list_specializations(model_name, find_model(model_name).load()[0], torch.float16, sm_count)

    h100_plugins = list_plugins("l2fmamba_x4", H100_SM_COUNT) + list_plugins("lfamf_7x7", H100_SM_COUNT)
    orin_plugins = [plugin for plugin in list_plugins("l2fmamba_x4", ORIN_SM_COUNT) if plugin.name.startswith("scan")]
    return list(map(compile_ptx, h100_plugins)), list(map(compile_ptx, orin_plugins))


def test_default_fp16_kernels_have_no_spills(run_in_fresh_process, tmp_path):
    kernels, orin_scan_kernels = run_in_fresh_process(compile_default_fp16_kernels)
    check_interface_rules(kernels)
    for kernel in kernels:
        spilled_bytes = {capability: count_spilled_bytes(kernel, capability, tmp_path) for capability in CAPABILITIES}
        assert not any(spilled_bytes.values()), (kernel.entry, spilled_bytes)
        if kernel.entry.startswith(("gate", "contract", "conv", "pixel")):
            assert "mma.sync" in kernel.ptx and "ld.global.v4" in kernel.ptx, kernel.entry
        if kernel.entry.startswith(("scan_summaries", "scan_outputs")):
            assert kernel.shared_bytes == 0, "the scan's loop must not move data between threads"

    check_interface_rules(orin_scan_kernels)
    for kernel in orin_scan_kernels:
        assert count_spilled_bytes(kernel, ORIN_CAPABILITY, tmp_path) == 0, kernel.entry


def assemble_with_register_limit():
    plugins = list_specializations("l2fmamba_x4", find_model("l2fmamba_x4").load()[0], torch.float16, H100_SM_COUNT)
    limited = [plugin for plugin in plugins if "128 registers" in plugin.launch.alternative_configs]
    return {plugin.op.name: analyze_machine_code(plugin, 90, "128 registers") for plugin in limited}


def test_register_limit_keeps_four_blocks_per_h100_sm(run_in_fresh_process):
    machine_code = run_in_fresh_process(assemble_with_register_limit)
    assert set(machine_code) == {"gate_expand", "pixel_patches"}
    assert all(code.registers <= 128 and code.spilled_bytes == 0 for code in machine_code.values())


def compile_fp32_kernels():
    return [
        compile_ptx(call.plugin)
        for name, batch_size, tile in FP32_CASES
        for call in record_one_call_per_op(name, create_random_network(name), torch.float32, batch_size, tile)
    ]


def test_fp32_kernels_use_no_tensor_cores(run_in_fresh_process):
    kernels = run_in_fresh_process(compile_fp32_kernels)
    check_interface_rules(kernels)
    assert not any("mma.sync" in kernel.ptx for kernel in kernels)


def compile_custom_width_kernels():
    return [
        list(
            map(
                compile_ptx,
                select_one_per_op(
                    list_specializations("l2fmamba_x4", create_random_l2fmamba(config), dtype, H100_SM_COUNT)
                ),
            )
        )
        for config, dtype in CUSTOM_WIDTHS
    ]


def test_custom_widths_follow_interface_rules(run_in_fresh_process):
    for kernels in run_in_fresh_process(compile_custom_width_kernels):
        check_interface_rules(kernels)
