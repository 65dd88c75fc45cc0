"""What a bundle's network costs: its parameters, its FLOPs, and its latency on this machine."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode

from export.complexity import Complexity, count_complexity, count_scan_flops
from export.models.l2fmamba.reference import L2FMamba, Mixer
from runtime import Engine
from runtime.gpu import find_gpu
from runtime.manifest import WEIGHTS_FILE, Manifest

from ..build.workflows import load_bundle_network
from ..engine_options import EngineOptions

log = logging.getLogger("lftrt")

LATENCY_SECONDS = 1.0


@dataclass(frozen=True)
class NetworkCost:
    """`flops` and `latency_ms` are for views of `input_size`. The field names are JSON keys."""

    parameters: int | None  # this and `flops` are None for a bundle that was deployed without its weights
    flops: int | None
    latency_ms: float
    input_size: list[int]
    tile: list[int]
    batch: int
    precision: str
    backend: str
    device: str

    @property
    def conditions(self) -> str:
        height, width = self.tile
        return f"{self.backend} in {self.precision} on {self.device}, {height}x{width} tiles at batch {self.batch}"


def measure_cost(bundle: Path, engine: Engine, options: EngineOptions, input_size: int) -> NetworkCost:
    """Time `engine`, which must have run. Scale its tile's cost by area to views of `input_size` x `input_size`."""
    config = engine.manifest.recipe
    latency = engine.runner.measure_latency(LATENCY_SECONDS)
    complexity = count_bundle_complexity(bundle, engine.manifest)
    tile_count = input_size**2 / (config.tile[0] * config.tile[1])
    return NetworkCost(
        parameters=complexity.parameter_count if complexity else None,
        flops=round(complexity.flop_count * tile_count) if complexity else None,
        latency_ms=latency.median_ms / config.batch * tile_count,
        input_size=[input_size, input_size],
        tile=config.tile,
        batch=config.batch,
        precision=config.precision,
        # A portable engine may have been built with another version, and on another device.
        backend=f"{config.library} {engine.runner.get_versions(config.library)[config.library]}",
        device=gpu.name if config.gpu and (gpu := find_gpu(options.device)) else _describe_cpu(options.threads),
    )


def count_bundle_complexity(bundle: Path, manifest: Manifest) -> Complexity | None:
    """Return the complexity for one tile of the reference network of `bundle`, before lftrt's rewrites."""
    if manifest.parameter_count is not None and manifest.flop_count is not None:
        return Complexity(manifest.parameter_count, manifest.flop_count)
    if not manifest.has_valid_checksum(bundle, WEIGHTS_FILE):
        log.warning("%s is missing or modified, so parameters and FLOPs are not counted", bundle / WEIGHTS_FILE)
        return None
    return count_reference_complexity(load_bundle_network(bundle, manifest)[1], manifest.graph.inputs.values())


def count_reference_complexity(network: torch.nn.Module, input_shapes: Iterable[list[int]]) -> Complexity:
    """Count one of lftrt's own networks at batch 1. Only shapes are propagated."""
    scan_flop_counts = []

    def record_recurrence(z: torch.Tensor, dt: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        scan_flop_counts.append(count_scan_flops(z.numel(), state_count=b.shape[-1]))
        return z

    scan = [partial(Mixer.scan_directions, recurrence=record_recurrence)] if isinstance(network, L2FMamba) else []
    with FakeTensorMode(allow_non_fake_inputs=True):
        complexity = count_complexity(network, *(torch.empty(1, *shape[1:]) for shape in input_shapes), *scan)
    return Complexity(complexity.parameter_count, complexity.flop_count + sum(scan_flop_counts))


def _describe_cpu(threads: int | None) -> str:
    match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)  # absent on Arm
    name = f"the CPU ({match[1]})" if match else "the CPU"
    return f"{name} with --threads {threads}" if threads else name
