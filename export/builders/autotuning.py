"""Selects each plugin's launch configuration by timing the candidates' exact PTX on this GPU. It needs only CuPy."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from plugins.adapter.compiled_kernel import SKIPPED_CONFIG, CompiledKernel, Operand
from runtime.backends.base import time_calls
from runtime.device import PtxKernel
from runtime.environment import import_optional

log = logging.getLogger("lftrt")

MIN_SPEEDUP = 1.03  # a smaller speedup may be noise, so the default is kept
SECONDS_PER_CANDIDATE = 0.05
REPLAY_MS, MAX_LAUNCH_COUNT = 2.0, 50  # the timed CUDA graph repeats the kernel, to amortize the host's overhead
TOLERANCES = {"float16": 3e-3, "float32": 1e-4}  # relative to the largest magnitude in the default's output
PATTERN_LENGTH = 65521  # a prime, so that the inputs are not periodic along any axis
# Negative, as the scan's state matrix must be, and far enough from zero for its rounding errors to decay.
PATTERN_RANGE = -0.25, -0.05


def group_by_entry(candidates: Iterable[CompiledKernel]) -> dict[str, list[CompiledKernel]]:
    """Group `candidates` by entry point. Each group starts with the plugin's default."""
    groups = defaultdict(list)
    for candidate in candidates:
        groups[candidate.entry].append(candidate)
    return groups


def select_kernels(candidates: Iterable[CompiledKernel], launch_configs: Mapping[str, str]) -> list[CompiledKernel]:
    """Return one of `candidates` per entry point: the one that `launch_configs` names, or else the default."""
    kernels = []
    for entry, group in group_by_entry(candidates).items():
        by_config = {candidate.launch_shape: candidate for candidate in (*group, group[0].to_no_op())}
        kernels.append(by_config.get(launch_configs.get(entry, ""), group[0]))
    return kernels


def tune_launch_configs(candidate_groups: Sequence[Sequence[CompiledKernel]]) -> dict[str, str]:
    """Return, by entry point, the fastest launch configuration whose output matches the default's.

    `candidate_groups` must be in execution order. A candidate's time includes that of its dependencies.
    """
    defaults = {group[0].entry: group[0] for group in candidate_groups}
    fastest: dict[str, CompiledKernel] = {}
    latencies_ms: dict[str, float] = {}
    for group in tqdm(candidate_groups, "Tuning", unit="kernel", mininterval=1):
        default = group[0]
        own_ms = _time_valid_candidates(group, producers=[defaults[entry] for entry in default.needs])
        total_ms = {kernel: ms + sum(latencies_ms[entry] for entry in kernel.needs) for kernel, ms in own_ms.items()}
        total_ms[default] /= MIN_SPEEDUP
        fastest[default.entry] = best = min(total_ms, key=total_ms.__getitem__)
        latencies_ms[default.entry] = own_ms[best]
    unused = _collect_dependencies(defaults.values()) - _collect_dependencies(fastest.values())
    return {entry: SKIPPED_CONFIG if entry in unused else kernel.launch_shape for entry, kernel in fastest.items()}


def _collect_dependencies(kernels: Iterable[CompiledKernel]) -> set[str]:
    return {entry for kernel in kernels for entry in kernel.needs}


def _time_valid_candidates(
    candidates: Sequence[CompiledKernel], producers: Sequence[CompiledKernel]
) -> dict[CompiledKernel, float]:
    """Return the latency, in ms, of each of `candidates` whose output matches that of the first, the default.

    `producers` run first, to compute the inputs. The parity check later compares the selected kernels with PyTorch.
    """
    default = candidates[0]
    tolerance = max(TOLERANCES[operand.dtype] for operand in default.operands)
    with import_optional("cupy").cuda.Stream(non_blocking=True) as stream:
        produced: dict[Operand, Any] = {}
        for producer in producers:
            outputs = _allocate_nan_outputs(producer)
            inputs = _create_inputs(producer, produced)
            launch = _bind_kernel(producer, [*inputs, *outputs], stream)
            launch()
            stream.synchronize()  # before its inputs and its module are freed
            produced = dict(zip(producer.outputs, outputs, strict=True))
        inputs = _create_inputs(default, produced)
        expected = None
        latencies_ms = {}
        for candidate in candidates:
            outputs = _allocate_nan_outputs(candidate)
            launch = _bind_kernel(candidate, [*inputs, *outputs], stream)
            launch()
            if expected is None:
                expected = outputs
            elif not all(map(partial(_is_close, tolerance), outputs, expected)):
                log.warning("%s with %s differs from its default: excluded", default.entry, candidate.launch_shape)
                continue
            latencies_ms[candidate] = _measure_kernel_ms(launch, stream)
    return latencies_ms


def _create_inputs(kernel: CompiledKernel, produced: Mapping[Operand, Any]) -> list[Any]:
    """Return the inputs of `kernel`. Those not in `produced` depend only on their shape, so its producers' match."""
    pattern = np.random.default_rng(0).uniform(*PATTERN_RANGE, PATTERN_LENGTH)
    upload = import_optional("cupy").asarray
    return [
        produced[x] if x in produced else upload(np.resize(pattern.astype(x.dtype), math.prod(x.shape)))
        for x in kernel.inputs
    ]


def _allocate_nan_outputs(kernel: CompiledKernel) -> list[Any]:
    return [import_optional("cupy").full(math.prod(x.shape), np.nan, x.dtype) for x in kernel.outputs]


def _bind_kernel(candidate: CompiledKernel, buffers: Sequence[Any], stream: Any) -> Callable[[], None]:
    kernel = PtxKernel(candidate.ptx, candidate.entry, candidate.grid, candidate.threads, candidate.shared_bytes)
    return partial(kernel.launch, [buffer.data.ptr for buffer in buffers], stream)


def _is_close(tolerance: float, actual: Any, expected: Any) -> bool:
    """Compare `actual` with `expected`. A NaN in either, which marks an unwritten element, is a mismatch."""
    return float(abs(actual - expected).max()) <= tolerance * float(abs(expected).max())


def _measure_kernel_ms(launch: Callable[[], None], stream: Any) -> float:
    def measure_median_ms(enqueue: Callable[[], None], seconds: float) -> float:
        def run_synchronously() -> None:
            enqueue()
            stream.synchronize()

        stream.synchronize()
        return time_calls(run_synchronously, seconds).median_ms

    single_launch_ms = measure_median_ms(launch, seconds=0)
    if single_launch_ms > SECONDS_PER_CANDIDATE * 1000:
        return single_launch_ms
    launch_count = min(MAX_LAUNCH_COUNT, math.ceil(REPLAY_MS / single_launch_ms))
    stream.begin_capture()
    for _ in range(launch_count):
        launch()
    graph = stream.end_capture()
    return measure_median_ms(partial(graph.launch, stream), SECONDS_PER_CANDIDATE) / launch_count
