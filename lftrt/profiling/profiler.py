"""Profiling of a bundle: frame latency, throughput and memory, and the network's time by layer and by stage."""

import functools
import importlib.resources
import itertools
import json
import logging
import math
import re
import resource
import shlex
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.backends.base import Latency, Runner, time_calls
from runtime.engine import Engine
from runtime.errors import InputError
from runtime.image import check_size

from . import trtexec

log = logging.getLogger("lftrt")

# These stage names are JSON keys in profile.json.
CONVOLUTION_STAGE = "convolutions"
OTHER_STAGE = "other layers"
PRE_POST_PROCESSING_STAGE = "outside the network"
LIBRARY_CONVOLUTION_PATTERN = re.compile(r"conv(?!ert)|fprop|dgrad|winograd", re.IGNORECASE)
MIN_ITERATIONS = 3
SINGLE_ITERATION_MS = 2000  # a longer run averages out its own noise


@dataclass(frozen=True)
class PeakMemory:
    host_mb: float  # the process's peak resident set size
    gpu_mb: float | None  # allocated since the engine was loaded


@dataclass(frozen=True)
class NetworkProfile:
    """The timings of one batch of tiles, without memory copies."""

    profiler: str
    why_not_trtexec: str | None
    trtexec_commands: list[str]
    latency: Latency
    without_cuda_graph: Latency | None
    layers_ms: dict[str, float]


@dataclass(frozen=True)
class Profile:
    """The contents of profile.json. The field names here and in the nested dataclasses are its keys."""

    engine: str
    tile_shape: list[int]
    frame_shape: list[int]
    batches_per_frame: int
    load_ms: float
    first_frame_ms: float
    frame: Latency
    streamed_frames_per_second: float
    peak_memory: PeakMemory
    stages_ms: dict[str, float]  # per frame
    network: NetworkProfile


class _NoOpRunner(Runner):
    """A runner that shares the device and buffers of `runner`, and executes no network."""

    def __init__(self, runner: Runner) -> None:
        self.device, self.inputs, self.outputs = runner.device, runner.inputs, runner.outputs

    def execute(self) -> None:
        pass

    def profile_layers(self) -> dict[str, float]:
        return {}


class TimedEngine(Engine):
    """An `Engine` that times itself as an application calls it: on RGB uint8 frames, from and to host memory."""

    def __init__(self, bundle_directory: Path, device: int = 0) -> None:
        start = time.perf_counter()
        # Random frames have no view order or disparity to validate.
        super().__init__(bundle_directory, device, check_view_order=False, check_disparity=False)
        self.load_ms = (time.perf_counter() - start) * 1000

    def create_random_frame(self, size: tuple[int, int]) -> np.ndarray:
        """Return a random frame with views of `size`. A GPU runs faster on zeros, which would bias the timings."""
        if min(size) < 1:
            raise InputError(f"the frame size must be at least 1x1, got {size[0]}x{size[1]}")
        shape = (*self.manifest.graph.inputs["luma"][1:3], *size, 3)
        check_size(shape, "the frame")
        self.output_shape(shape)
        return np.random.default_rng(0).integers(0, 256, shape, np.uint8)

    def count_batches(self, frame: np.ndarray) -> int:
        return math.ceil(self.tiling.count_tiles(frame.shape[2:4]) / self.manifest.recipe.batch)

    def measure_latency(
        self, frame: np.ndarray, duration_seconds: float, min_iterations: int = MIN_ITERATIONS
    ) -> Latency:
        return time_calls(lambda: self(frame), duration_seconds, min_iterations)

    def measure_pre_post_processing(self, frame: np.ndarray, duration_seconds: float) -> Latency:
        """Time the pre- and post-processing of `frame` with a no-op network.

        Subtracting the network's latency from the frame's would yield mostly noise.
        """
        # This engine must not be closed: that would close the device that it shares with `self`.
        engine = Engine.from_runner(
            self.manifest, _NoOpRunner(self.runner), check_view_order=False, check_disparity=False
        )
        engine(frame)  # warm-up: the first call estimates the disparity
        return time_calls(lambda: engine(frame), duration_seconds, MIN_ITERATIONS)

    def measure_throughput(self, frame: np.ndarray, frame_count: int) -> tuple[float, np.ndarray]:
        """Stream `frame` `frame_count` times. Return the frames per second, and the last output."""
        start = time.perf_counter()
        (last_output,) = deque(self.stream(itertools.repeat(frame, frame_count)), maxlen=1)
        return frame_count / (time.perf_counter() - start), last_output

    def get_peak_memory(self) -> PeakMemory:
        """Return the peak memory use. The backends and CuPy cache their allocations, so current GPU use is the peak."""
        host_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        return PeakMemory(host_mb, self.runner.device.get_used_memory_mb())


def profile_bundle(
    bundle_directory: Path,
    output_directory: Path,
    frame_size: tuple[int, int] | None,
    duration_seconds: float,
    device: int = 0,
    use_trtexec: bool = True,
) -> Profile:
    """Profile the bundle on frames of `frame_size`, or if that is None, of the largest size that fits in one tile.

    Each latency is measured for `duration_seconds`. trtexec's exports are written to `output_directory`.
    """
    with TimedEngine(bundle_directory, device) as engine:
        manifest = engine.manifest
        height, width = (size - 2 * manifest.margin for size in manifest.recipe.tile)
        frame = engine.create_random_frame(frame_size or (height, width))
        log.info("Timing frames")
        first_frame_ms = engine.measure_latency(frame, duration_seconds=0, min_iterations=1).median_ms
        frame_latency = engine.measure_latency(frame, duration_seconds, _choose_min_iterations(first_frame_ms))
        frames_per_second, _ = engine.measure_throughput(frame, frame_latency.runs)
        peak_memory = engine.get_peak_memory()
        processing_latency = engine.measure_pre_post_processing(frame, duration_seconds / 3)
        log.info("Timing the network and its layers")
        network = _profile_network(engine, bundle_directory, output_directory, duration_seconds, device, use_trtexec)

    batch_count = engine.count_batches(frame)
    # Profiling adds overhead, so the layer times only set each stage's fraction of the unprofiled latency.
    fractions = compute_stage_fractions(network.layers_ms)
    stages_ms = {stage: fraction * batch_count * network.latency.median_ms for stage, fraction in fractions.items()}
    return Profile(
        engine=manifest.recipe.description,
        tile_shape=manifest.graph.inputs["luma"],
        frame_shape=list(frame.shape),
        batches_per_frame=batch_count,
        load_ms=engine.load_ms,
        first_frame_ms=first_frame_ms,
        frame=frame_latency,
        streamed_frames_per_second=frames_per_second,
        peak_memory=peak_memory,
        stages_ms=stages_ms | {PRE_POST_PROCESSING_STAGE: processing_latency.median_ms},
        network=network,
    )


def _profile_network(
    engine: TimedEngine,
    bundle_directory: Path,
    output_directory: Path,
    duration_seconds: float,
    device: int,
    use_trtexec: bool,
) -> NetworkProfile:
    """Time the network with trtexec if possible, and otherwise with the backend's own profiler."""
    runner = engine.runner
    config = engine.manifest.recipe
    commands = []
    fallback_reason = runner.get_trtexec_incompatibility(config)
    if runner.capture_failure:
        fallback_reason = f"the plan runs without a CUDA graph: {runner.capture_failure}"
    if fallback_reason is None:
        executable, fallback_reason = (
            trtexec.find_executable(config) if use_trtexec else ("trtexec", "trtexec was turned off")
        )
        plan_file = bundle_directory / engine.manifest.graph.file
        commands = trtexec.build_commands(executable, plan_file, config, duration_seconds, device)

    without_cuda_graph: Latency | None
    if fallback_reason is None:
        latency, without_cuda_graph, layers_ms = trtexec.run_commands(commands, output_directory)
    else:
        min_iterations = _choose_min_iterations(engine.manifest.latency_ms)
        latency = runner.measure_latency(duration_seconds, min_iterations)
        without_cuda_graph = runner.measure_latency_without_cuda_graph(duration_seconds, min_iterations)
        with runner.device.use_compute_stream():
            layers_ms = runner.profile_layers()
    return NetworkProfile(
        profiler=runner.profiler if fallback_reason else "trtexec",
        why_not_trtexec=fallback_reason,
        trtexec_commands=[shlex.join(command) for command in commands],
        latency=latency,
        without_cuda_graph=without_cuda_graph,
        layers_ms=_sort_slowest_first(runner.map_layers_to_onnx_nodes(layers_ms)),
    )


def compute_stage_fractions(layers_ms: Mapping[str, float]) -> dict[str, float]:
    """Return each stage's fraction of the total of `layers_ms`, largest first."""
    total_ms = sum(layers_ms.values())
    fractions = defaultdict[str, float](float)
    for layer_name, milliseconds in layers_ms.items():
        fractions[classify_layer(layer_name)] += milliseconds / total_ms
    return _sort_slowest_first(fractions)


def classify_layer(layer_name: str) -> str:
    """Return the stage of `layer_name`, which names an ONNX node, or a kernel in a torch package.

    Op names take precedence, so a convolution in an op's standard-ONNX form counts toward that op's stage.
    """
    if layer_name.startswith("Reformatting"):  # TensorRT names a reformat after the layer that requires it
        return OTHER_STAGE
    op_stages = load_op_stages()
    if match := re.search("|".join(op_stages), layer_name):
        return op_stages[match[0]]
    return CONVOLUTION_STAGE if LIBRARY_CONVOLUTION_PATTERN.search(layer_name) else OTHER_STAGE


@functools.cache
def load_op_stages() -> dict[str, str]:
    """Return the stage of each op and kernel name, from every op family's `stages.json`."""
    op_stages: dict[str, str] = {}
    for family in importlib.resources.files("plugins").iterdir():
        if (file := family / "stages.json").is_file():
            op_stages |= json.loads(file.read_bytes())
    return op_stages


def _choose_min_iterations(latency_ms: float) -> int:
    return 1 if latency_ms > SINGLE_ITERATION_MS else MIN_ITERATIONS


def _sort_slowest_first(times: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(times.items(), key=lambda item: -item[1]))
