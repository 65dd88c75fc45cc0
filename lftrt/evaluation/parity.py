"""The parity of a bundle's engine with PyTorch FP32 on the user's light fields, overall and per submodule."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from calibration.record import Calibration
from calibration.simulation import PrecisionSimulator, fuse_calibrated
from export import parity
from export.builders import BUILDERS
from export.builders.base import BuildInputs
from export.models.model import Model
from export.models.network import Network
from export.onnx_graph import write_graphs
from export.parity import Batch, compute_psnr
from export.target import FuseFunction, Target
from runtime.manifest import BuildConfig, EngineSignature, Manifest, Parity

from ..build.validation import build_and_run_engine
from ..build.workflows import load_bundle_calibration, load_bundle_network
from ..engine_options import EngineOptions
from ..inputs import ReadOptions, read_input
from ..terminal import escape_controls
from .report import Report

log = logging.getLogger("lftrt")

MIN_SIGNAL_TO_ERROR_DB = {"fp32": 80.0, "fp16": 40.0, "int8": 15.0}


@dataclass(frozen=True)
class Divergence:
    """The parity of each submodule's output. The field names are JSON keys."""

    signal_to_error: dict[str, float]  # in dB, in execution order
    first: str | None  # the first submodule below MIN_SIGNAL_TO_ERROR_DB


@dataclass(frozen=True)
class ParityResults:
    manifest: Manifest
    inputs: dict[str, Parity]  # the parity of each input's worst tile
    divergence: Divergence | None

    @property
    def passed(self) -> bool:
        return all(
            parity.is_within_tolerance(result, self.manifest.recipe.precision) for result in self.inputs.values()
        )

    def to_table(self) -> list[list[str]]:
        precision = self.manifest.recipe.precision
        table = [["input", "worst tile", "result"]]
        for name, result in self.inputs.items():
            status = "passed" if parity.is_within_tolerance(result, precision) else "FAILED"
            table.append([name, parity.format_parity(result, precision), status])
        if self.divergence:
            for layer, ratio in self.divergence.signal_to_error.items():
                status = "the first to diverge" if layer == self.divergence.first else ""
                table.append([f"  {layer}", f"{ratio:.1f} dB signal to error", status])
        return table

    def to_json(self) -> dict[str, Any]:
        return {
            "psnr": min(result.psnr for result in self.inputs.values()),
            "max_error": max(result.max_error for result in self.inputs.values()),
            "passed": self.passed,
            "precision": self.manifest.recipe.precision,
            "weights": self.manifest.weights_description,
            "inputs": {name: asdict(result) for name, result in self.inputs.items()},
            "layers": self.divergence and asdict(self.divergence),
        }


def check_parity(
    bundle_directory: Path,
    paths: Sequence[Path],
    *,
    engine_options: EngineOptions,
    read_options: ReadOptions,
    per_layer: bool,
    report: Report | None,
) -> ParityResults:
    """Compare the engine with PyTorch FP32 on the light fields at `paths`, or on a synthetic scene if there are none.

    With `per_layer`, also find the first layer that diverges. Each input's worst tile is added to `report`.
    """
    comparisons = {}
    with engine_options.open_engine(bundle_directory) as engine:
        manifest, graph = engine.manifest, engine.manifest.graph
        model, network = load_bundle_network(bundle_directory, manifest)
        for path in paths:
            batches = list(
                parity.iterate_tile_batches([read_input(path, graph.geometry, read_options)], graph, engine.tiling)
            )
            progress = tqdm(batches, escape_controls(path.name), leave=False, disable=None)
            comparisons[str(path)] = parity.compare_runners(engine.runner, network.run, progress)
        if not paths:
            comparisons["rendered scene"] = parity.compare_runners(
                engine.runner, network.run, [parity.render_synthetic_batch(graph)]
            )

    if report:
        for name, tile in comparisons.items():
            psnrs = [list(map(compute_psnr, *rows)) for rows in zip(tile.result, tile.expected, strict=True)]
            report.add_section(f"{name}, worst tile", tile.result, tile.expected, np.array(psnrs))
    divergence = None
    if per_layer:
        log.info("Rebuilding the engine with every layer's output")
        worst = min(comparisons.values(), key=lambda comparison: comparison.parity.psnr)
        calibration = load_bundle_calibration(bundle_directory, manifest)
        divergence = find_divergence(model, network, calibration, manifest.recipe, worst.batch)
    return ParityResults(manifest, {name: tile.parity for name, tile in comparisons.items()}, divergence)


def find_divergence(
    model: Model, network: Network, calibration: Calibration | None, config: BuildConfig, batch: Batch
) -> Divergence:
    """Build an engine for `config` with each submodule's output as a graph output, and compare those on `batch`."""
    simulator = PrecisionSimulator(model, network)
    fp32_network = simulator.fuse_network(torch.float32)
    fp32_outputs = simulator.run(_SubmoduleOutputWrapper(fp32_network), list(batch.values()))
    expected = dict(zip(fp32_network.parts, fp32_outputs[-len(fp32_network.parts) :], strict=True))

    builder = BUILDERS[config.backend]
    input_shapes, output_shapes = network.get_graph_shapes(config.batch, *config.tile)
    output_shapes |= {name: list(output.shape) for name, output in expected.items()}
    graph = EngineSignature(builder.engine_file, input_shapes, output_shapes)
    fuse = partial(_fuse_with_submodule_outputs, partial(fuse_calibrated, model, network, calibration))
    graph_file = builder.get_strategy(config).graph_file
    with tempfile.TemporaryDirectory() as directory:
        write_graphs(fuse, config, graph, Path(directory), [graph_file] if graph_file else [])
        outputs = build_and_run_engine(BuildInputs(Path(directory), graph, fuse), config, batch).outputs

    ratios = {name: _compute_signal_to_error(outputs[name], expected[name]) for name in expected}
    diverged = (name for name, ratio in ratios.items() if ratio < MIN_SIGNAL_TO_ERROR_DB[config.precision])
    return Divergence(ratios, next(diverged, None))


def _compute_signal_to_error(output: np.ndarray, expected: np.ndarray) -> float:
    return compute_psnr(output, expected) - compute_psnr(np.zeros_like(expected), expected)


def _fuse_with_submodule_outputs(fuse: FuseFunction, target: Target) -> nn.Module:
    return _SubmoduleOutputWrapper(fuse(target))


class _SubmoduleOutputWrapper(nn.Module):
    """A fused network that returns each submodule's output after its own outputs."""

    def __init__(self, fused: nn.Module) -> None:
        super().__init__()
        self.fused = fused

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        submodule_outputs: list[Tensor] = []

        def record_output(module: nn.Module, arguments: object, output: Tensor | tuple[Tensor, ...]) -> None:
            submodule_outputs.append((output[0] if isinstance(output, tuple) else output).float().clone())

        names: list[str] = self.fused.parts  # type: ignore[assignment]
        hooks = [self.fused.get_submodule(name).register_forward_hook(record_output) for name in names]
        outputs = self.fused(*inputs)
        for hook in hooks:
            hook.remove()
        return *outputs, *submodule_outputs
