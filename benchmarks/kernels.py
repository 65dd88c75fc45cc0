"""Compares each kernel's PTX with its reference, and its latency with its roofline bound.

The bound is the longest of the times for its memory traffic, matmuls and exponentials, at this GPU's peak throughput.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from calibration.simulation import PrecisionSimulator
from export import parity
from export.models.model import Model
from export.models.network import Network
from export.target import Target
from plugins.adapter.op import Op, Specialization
from runtime.environment import import_optional
from runtime.manifest import EngineSignature

from .driver import TOLERANCES, BoundKernel, compute_relative_error, require_gpu
from .launches import format_kernel_label
from .markdown import print_markdown

EXPONENTIALS_PER_CLOCK = 16  # per SM, on Ampere and later
CLOCK_KHZ = 13  # cudaDevAttrClockRate
LAUNCHES_PER_GRAPH, SAMPLE_COUNT = 20, 9


@dataclass(frozen=True)
class PeakThroughput:
    """All fields are per millisecond."""

    bytes: float
    flops: float
    exponentials: float


def benchmark_kernels(
    model: Model, network: Network, dtype: torch.dtype, graph: EngineSignature, *, timed: bool = True
) -> None:
    """Print each kernel's error at the shapes of `graph` and, if `timed`, its latency. Exit if a kernel is wrong.

    It runs the random-weight test network for `network`, in which every branch affects the output. It needs CuPy, but
    no CUDA build of PyTorch.
    """
    benchmark = KernelBenchmark(measure_peak_throughput(dtype) if timed else None)
    test_network = model.create_test_network(network) if model.create_test_network else network
    simulation = PrecisionSimulator(model, test_network)
    fused = model.fuse(test_network, Target(dtype, benchmark, require_gpu().multiprocessors)).to(simulation.device)
    simulation.run(fused, list(parity.render_synthetic_batch(graph).values()))

    title = f"Kernels for {'x'.join(map(str, graph.inputs['luma']))}"
    if timed:
        title += ", each in isolation with a warm cache, which can beat the memory bound"
    print_markdown(title, list(benchmark.rows.values()))
    if benchmark.failed_kernels:
        raise SystemExit(f"kernel outputs exceed the tolerance: {', '.join(benchmark.failed_kernels)}")


class KernelBenchmark:
    """A lowering that checks each distinct kernel, times it if given `throughput`, and returns the reference output."""

    def __init__(self, throughput: PeakThroughput | None) -> None:
        self.rows: dict[str, dict[str, str]] = {}
        self.failed_kernels: list[str] = []
        self._throughput = throughput

    def __call__(self, op: Op, *tensors: torch.Tensor | None, **options: Any) -> tuple[torch.Tensor, ...]:
        plugin = op.specialize(*tensors, **options)
        if plugin.name in self.rows:
            return op.reference(*tensors, **options)
        with FlopCounterMode(display=False) as counter:
            expected = op.reference(*tensors, **options)

        kernel = BoundKernel.from_op(op, *tensors, **options)
        error = np.max([compute_relative_error(*pair) for pair in zip(kernel.compute_outputs(), expected, strict=True)])
        tolerance = max(TOLERANCES[spec.dtype] for spec in plugin.input_specs)
        row = {"kernel": format_kernel_label(plugin), "error": f"{error:.1e}", "tolerance": f"{tolerance:.0e}"}
        if not error < tolerance:  # also true for NaN
            self.failed_kernels.append(format_kernel_label(plugin))
        if self._throughput:
            times = _time_kernel(kernel, plugin, counter.get_total_flops(), self._throughput)
            row |= times if error < tolerance else dict.fromkeys(times, "")  # omit a wrong kernel's timing
        self.rows[plugin.name] = row
        return expected


def measure_peak_throughput(dtype: torch.dtype) -> PeakThroughput:
    """Time a 256 MB copy and a 4096x4096 matmul in `dtype`. The values are random, since a GPU runs faster on zeros."""
    cupy = import_optional("cupy")
    values = np.random.default_rng(0).standard_normal(2**24, np.float32)
    source = cupy.asarray(np.tile(values, 4))
    target = cupy.empty_like(source)
    matrix = cupy.asarray(values.astype(np.float16) if dtype == torch.float16 else values).reshape(4096, 4096)
    clocks_per_ms = cupy.cuda.runtime.deviceGetAttribute(CLOCK_KHZ, 0)
    return PeakThroughput(
        bytes=2 * source.nbytes / _measure_gpu_ms(lambda: cupy.copyto(target, source)),
        flops=2 * len(matrix) ** 3 / _measure_gpu_ms(lambda: matrix.dot(matrix)),
        exponentials=EXPONENTIALS_PER_CLOCK * require_gpu().multiprocessors * clocks_per_ms,
    )


def _time_kernel(kernel: BoundKernel, plugin: Specialization, flops: int, throughput: PeakThroughput) -> dict[str, str]:
    bounds_ms = {
        "bytes": plugin.bytes_moved / throughput.bytes,
        "matmuls": flops / throughput.flops,
        "exponentials": _count_exponentials(plugin) / throughput.exponentials,
    }
    bottleneck = max(bounds_ms, key=bounds_ms.__getitem__)
    # Launch from a CUDA graph, since Python's launch overhead can exceed the kernel's duration.
    with import_optional("cupy").cuda.Stream() as stream:
        stream.begin_capture()
        for _ in range(LAUNCHES_PER_GRAPH):
            kernel.launch()
        milliseconds = _measure_gpu_ms(stream.end_capture().launch) / LAUNCHES_PER_GRAPH
    return {
        "µs": f"{milliseconds * 1000:.1f}",
        "roofline, µs": f"{bounds_ms[bottleneck] * 1000:.1f}",
        "bound by": bottleneck,
        "time / roofline": f"{milliseconds / bounds_ms[bottleneck]:.2f}",
    }


def _measure_gpu_ms(enqueue: Callable[[], object]) -> float:
    """Return the median GPU time of `enqueue`, between events on CuPy's current stream. It excludes host time."""
    cuda = import_optional("cupy").cuda
    events = []
    for _ in range(SAMPLE_COUNT + 1):
        enqueue()
        events.append(cuda.get_current_stream().record(cuda.Event()))
    events[-1].synchronize()
    return float(np.median([cuda.get_elapsed_time(start, end) for start, end in itertools.pairwise(events)]))


def _count_exponentials(plugin: Specialization) -> int:
    """Count one per state and one for the softplus if `plugin` is a scan pass. Other kernels' are negligible."""
    if plugin.op.name.startswith("mamba_"):
        u, _, a, *_ = plugin.input_specs
        return u.row_count * u.width * (a.shape[1] + 1)
    if "states" not in plugin.options:
        return 0
    z = plugin.input_specs[0]
    direction_count = 4
    return direction_count * z.row_count * z.width * (plugin.options["states"] + 1)
