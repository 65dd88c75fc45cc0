"""The benchmarks print consistent tables, and reject wrong outputs. No test depends on this machine's speed."""

import ast
import re
from unittest import mock

import pytest
import torch

from benchmarks import baselines, frames, kernels, sass, tiles
from benchmarks.driver import BoundKernel
from benchmarks.gpu_check.networks import DRY_RUN_TILE
from calibration.simulation import Fp32AccumulationMode
from export.models import find_model
from export.target import Target
from runtime.manifest import Manifest
from tests.support.networks import as_runner, create_signature, generate_random_inputs, list_specializations


def parse_table(text):
    """Return the rows of the only Markdown table in `text`, as dictionaries by column heading."""
    headings, _, *rows = (line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("|"))
    return [dict(zip(headings, row, strict=True)) for row in rows]


def list_module_references(source):
    """Yield the absolute imports of `source`, and its strings, any of which `importlib` may receive."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_benchmarks_import_neither_tests_nor_mock(pytestconfig):
    references = {
        (path.name, name)
        for path in (pytestconfig.rootpath / "benchmarks").rglob("*.py")
        for name in list_module_references(path.read_text())
    }
    assert {("stages.py", ".streams.check_streams"), ("driver.py", "torch")} <= references
    assert not {(file, name) for file, name in references if re.fullmatch(r"(tests|unittest)(\.\w*)*", name)}


def test_batch_table_matches_results(tiny_bundle, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda network, dynamic: network)  # Inductor would take a minute
    results = tiles.benchmark_batch(tiny_bundle, Manifest.read(tiny_bundle), seconds=0)
    rows = parse_table(capsys.readouterr().out)
    assert [row[""] for row in rows] == [
        "eager FP32, token-by-token scan",
        "torch.compile FP32, token-by-token scan",
        "engine, onnxruntime fp32",
    ]
    batch_size, engine_ms = 2, results[-1].latency.median_ms
    for row, result in zip(rows, results, strict=True):
        assert float(row["ms per tile"]) == pytest.approx(result.latency.median_ms / batch_size, abs=0.006)
        assert float(row["engine's speed-up"]) == pytest.approx(result.latency.median_ms / engine_ms, abs=0.006)
        assert float(row["dB against the reference"]) > 100


def test_batch_benchmark_rejects_wrong_baseline(tiny_bundle, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda network, dynamic: network)
    monkeypatch.setattr(baselines, "_create_loop_scan", lambda mixer: lambda z: z)
    with pytest.raises(SystemExit, match=r"eager FP32.* dB against the reference \(minimum 50\)"):
        tiles.benchmark_batch(tiny_bundle, Manifest.read(tiny_bundle), seconds=0)


def test_frame_table_scales_baseline_by_batch_count(tiny_bundle, capsys):
    frames.benchmark_frames(tiny_bundle, [(9, 13)], frame_count=2, seconds=0, baseline_ms=1000)
    (row,) = parse_table(capsys.readouterr().out)
    assert (row.pop("frame"), row["batches"], row["fastest baseline x batches, ms"]) == ("9x13", "2", "2000.0")
    assert all(0 < float(cell) < float("inf") for cell in row.values())


def test_frame_benchmark_rejects_wrong_command_output(tiny_bundle, monkeypatch):
    def run_nearest_neighbor(bundle, frame, output_grid):
        return 1.0, frame.repeat(2, axis=2).repeat(2, axis=3)

    monkeypatch.setattr(frames, "_time_run_command", run_nearest_neighbor)
    with pytest.raises(SystemExit, match=r"`lftrt run` differs from `Engine` by \d+/255"):
        frames.benchmark_frames(tiny_bundle, [(9, 13)], frame_count=1, seconds=0)


def benchmark_kernels_without_carry():
    """Return the table's rows by kernel, and the failed kernels, when `scan_carry` is never launched."""
    model = find_model("l2fmamba_x4")
    network = model.create_test_network(model.load()[0])
    graph = create_signature(network, 1, *DRY_RUN_TILE)
    benchmark = kernels.KernelBenchmark(kernels.PeakThroughput(bytes=1e9, flops=1e12, exponentials=1e6))
    launch, launched_entries = BoundKernel.launch, set()

    def launch_once(kernel):  # the output check needs one launch, and the timings are not under test
        if kernel.entry not in launched_entries and not kernel.entry.startswith("scan_carry"):
            launch(kernel)
        launched_entries.add(kernel.entry)

    with mock.patch.object(BoundKernel, "launch", launch_once), Fp32AccumulationMode():
        as_runner(model.fuse(network, Target(torch.float16, benchmark, 16)), graph)(generate_random_inputs(graph))
    return {row["kernel"]: row for row in benchmark.rows.values()}, benchmark.failed_kernels


@pytest.mark.usefixtures("software_gpu")
def test_kernel_table_has_rooflines_and_omits_wrong_timing(run_in_fresh_process):
    rows, failed_kernels = run_in_fresh_process(benchmark_kernels_without_carry)
    tokens, directions, channels, states = 25 * 8 * 12, 4, 64, 16
    exponentials = tokens * directions * channels * (states + 1)
    scan = rows["scan_outputs inter"]
    assert (scan["bound by"], scan["roofline, µs"]) == ("exponentials", f"{exponentials / 1e3:.1f}")
    assert rows["gate_expand"]["bound by"] == "bytes"
    assert set(failed_kernels) == {"scan_carry"} and rows["scan_carry"]["µs"] == ""


def analyze_h100_scan_passes():
    plugins = list_specializations("l2fmamba_x4", find_model("l2fmamba_x4").load()[0], torch.float16, 132)
    return [
        sass.analyze_machine_code(plugin, 90)
        for plugin in plugins
        if plugin.op.name in ("scan_summaries", "scan_outputs")
    ]


def test_scan_loop_has_minimal_mufu_count(run_in_fresh_process):
    scan_passes = run_in_fresh_process(analyze_h100_scan_passes)
    assert len(scan_passes) == 6
    for code in scan_passes:
        assert sum(opcode.startswith("MUFU") for opcode in code.longest_loop) == 2 * (16 + 1)
        assert code.blocks_per_sm >= 3 and not code.spilled_bytes
