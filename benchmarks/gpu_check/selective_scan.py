"""The checks of `selective_scan_fn`: its plugins' exact PTX, and its Triton kernels in PyTorch beside `mamba_ssm`."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from triton.testing import do_bench_cudagraph

from plugins.adapter.op import run_reference
from plugins.mamba import selective_scan_fn, use_lowering
from runtime.backends.base import time_calls

from ..driver import TOLERANCES, compute_relative_error, require_gpu
from ..kernels import KernelBenchmark, measure_peak_throughput
from ..markdown import print_markdown
from .check import CheckContext, require_torch_cuda

DURATION_SECONDS = 0.3  # per measurement


class ScanCase(NamedTuple):
    batch_size: int
    groups: int
    channels: int
    states: int
    length: int
    dtype: torch.dtype = torch.float16
    has_gate: bool = False

    @property
    def label(self) -> str:
        shape = f"{self.batch_size}x{self.channels}x{self.length}, {self.groups} groups, {self.states} states"
        return f"{shape}, {str(self.dtype).removeprefix('torch.')}{', z' if self.has_gate else ''}"


# The first is the four-direction scan of one 5x5x32x32 light field. The last has unaligned rows and several lanes.
CASES = [
    ScanCase(1, 4, 256, 16, 25_600),
    ScanCase(1, 4, 256, 16, 25_600, torch.float32),
    ScanCase(8, 4, 256, 16, 25_600),
    ScanCase(2, 1, 75, 20, 197, has_gate=True),
]
DRY_RUN_CASE = ScanCase(1, 2, 6, 3, 100, has_gate=True)


def create_arguments(case: ScanCase, device: str = "cpu") -> dict[str, Any]:
    """Return random keyword arguments of `selective_scan_fn`, with A and dt in the ranges of a new Mamba block."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, dtype: torch.dtype = case.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    sequence_shape = case.batch_size, case.channels, case.length
    return {
        **{name: draw(*sequence_shape) for name in ("u", "delta")},
        **{name: draw(case.batch_size, case.groups, case.states, case.length) for name in ("B", "C")},
        "A": -draw(case.channels, case.states, dtype=torch.float32).exp(),
        "D": draw(case.channels, dtype=torch.float32),
        "z": draw(*sequence_shape) if case.has_gate else None,
        "delta_bias": draw(case.channels, dtype=torch.float32) - 4,
        "delta_softplus": True,
    }


def check_plugins(context: CheckContext) -> None:
    """Compare each pass's PTX with its reference, and time it. It needs CuPy, but no CUDA build of PyTorch."""
    case = DRY_RUN_CASE if context.is_dry_run else CASES[0]
    benchmark = KernelBenchmark(None if context.is_dry_run else measure_peak_throughput(case.dtype))
    with use_lowering(benchmark, require_gpu().multiprocessors):
        selective_scan_fn(**create_arguments(case, "cuda" if torch.cuda.is_available() else "cpu"))
    print_markdown(f"Plugins for {case.label}, each in isolation with a warm cache", list(benchmark.rows.values()))
    if benchmark.failed_kernels:
        raise SystemExit(f"kernel outputs exceed the tolerance: {', '.join(benchmark.failed_kernels)}")


def check_function(context: CheckContext) -> None:
    """Compare `selective_scan_fn` on CUDA tensors with its PyTorch reference and with `mamba_ssm`, and time both."""
    require_torch_cuda(context)
    functions: dict[str, Callable[..., Any]] = {"lftrt": selective_scan_fn}
    if importlib.util.find_spec("mamba_ssm") and importlib.util.find_spec("selective_scan_cuda"):
        functions["mamba_ssm"] = importlib.import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
    else:
        print("mamba_ssm and its extension selective_scan_cuda are not installed, so there is no baseline.")

    rows, failed_labels = [], []
    for case in CASES:
        arguments = create_arguments(case, "cuda")
        with use_lowering(run_reference):
            expected = selective_scan_fn(**arguments)
        row, graph_ms = {"batch x channels x tokens": case.label}, {}
        for name, function in functions.items():
            run_scan = partial(function, **arguments)
            error = compute_relative_error(run_scan(), expected)
            if name == "lftrt" and not error < TOLERANCES[case.dtype]:
                failed_labels.append(case.label)
            graph_ms[name] = do_bench_cudagraph(run_scan, return_mode="median")
            row[f"{name}: error"] = f"{error:.1e}"
            row[f"{name}: CUDA graph, ms"] = f"{graph_ms[name]:.3f}"
            row[f"{name}: eager, ms"] = f"{_measure_eager_ms(run_scan):.3f}"
        if "mamba_ssm" in graph_ms:
            row["speedup, CUDA graph"] = f"{graph_ms['mamba_ssm'] / graph_ms['lftrt']:.2f}"
        rows.append(row)
    print_markdown("Median latencies of selective_scan_fn. An eager call includes the host's time", rows)
    if failed_labels:
        raise SystemExit(f"selective_scan_fn exceeds the tolerance for: {'; '.join(failed_labels)}")


def _measure_eager_ms(run_scan: Callable[[], object]) -> float:
    def run_synchronously() -> None:
        run_scan()
        torch.cuda.synchronize()

    return time_calls(run_synchronously, DURATION_SECONDS).median_ms
