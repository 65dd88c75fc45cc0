"""Evaluation of a bundle and of the interpolation baseline on scenes with ground truth."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from export.evaluation_protocol import get_protocol
from runtime import Engine
from runtime.errors import InputError
from runtime.manifest import Manifest

from ..engine_options import EngineOptions
from ..inputs import ReadOptions, read_benchmark_pair, read_views
from .comparison import BundleEvaluation
from .cost import measure_cost
from .metrics import (
    EvaluationResults,
    Scene,
    SceneMetrics,
    compute_metrics,
    create_benchmark_scene,
    create_scene,
    run_with_paper_tiling,
    validate_paper_tile,
)
from .report import Report


class Evaluator:
    def __init__(
        self,
        name: str,
        bundle_directory: Path,
        engine_options: EngineOptions,
        read_options: ReadOptions,
        paper_tiling: bool = False,
    ) -> None:
        """Read the bundle's manifest, and raise before any work if it does not support `paper_tiling`."""
        self.name, self.bundle_directory = name, bundle_directory
        self._engine_options, self._read_options, self._paper_tiling = engine_options, read_options, paper_tiling
        self._manifest = Manifest.read(bundle_directory)
        self._task = self._manifest.graph.geometry
        self._protocol = get_protocol(self._task)
        if paper_tiling:
            with _prefix_errors(str(bundle_directory)):
                validate_paper_tile(self._manifest.recipe.tile, self._protocol)

    @property
    def description(self) -> str:
        config, weights = self._manifest.recipe, self._manifest.weights_description
        return f"{self.name}: {config.model} on {config.library} in {config.precision}, with {weights}"

    def evaluate_scenes(self, paths: Iterable[Path], report: Report | None = None) -> BundleEvaluation:
        """Compute the metrics of the scene at each of `paths`, and add a section for each to `report`. Then time it."""
        # The bit depth is applied when a scene is read, so the engine receives normalized floats.
        with replace(self._engine_options, bits=None).open_engine(self.bundle_directory) as engine:
            scene_metrics = {path: self._evaluate_scene(engine, path, report) for path in paths}
            cost = measure_cost(self.bundle_directory, engine, self._engine_options, input_size=self._protocol.tile)
        results = EvaluationResults(scene_metrics, has_border=self._protocol.border > 0)
        return BundleEvaluation(self.name, self._manifest.weights_description, self._task, results, cost)

    def _evaluate_scene(self, engine: Engine, path: Path, report: Report | None) -> SceneMetrics:
        task, protocol = self._task, self._protocol
        scene = self._read_scene(path)
        progress = partial(tqdm, desc=path.name, unit="batch", leave=False, disable=None)
        with _prefix_errors(str(path)):
            if self._paper_tiling:
                output = run_with_paper_tiling(engine.runner, scene.frame, protocol, progress)
            else:
                output = engine(scene.frame, progress=progress)
        metrics = compute_metrics(output, scene.ground_truth, task, protocol)
        baseline_metrics = compute_metrics(task.interpolate_baseline(scene.frame), scene.ground_truth, task, protocol)
        if report:
            cropped, expected = protocol.crop_border(output), protocol.crop_border(scene.ground_truth)
            report.add_section(f"{self.name}: {path}", cropped, expected, metrics.view_psnrs, border=protocol.border)
        return SceneMetrics(
            psnr=metrics.psnr,
            ssim=metrics.ssim,
            baseline_psnr=baseline_metrics.psnr,
            baseline_ssim=baseline_metrics.ssim,
            whole_frame_psnr=metrics.whole_frame_psnr,
            baseline_whole_frame_psnr=baseline_metrics.whole_frame_psnr,
        )

    def _read_scene(self, path: Path) -> Scene:
        task, options = self._task, self._read_options
        pair = read_benchmark_pair(path, task, options)
        views = pair.ground_truth if pair else read_views(path, task, options, bits=self._engine_options.bits)
        with _prefix_errors(f"{path} cannot be evaluated"):
            if pair:
                return create_benchmark_scene(pair.input_views, views, task, self._protocol)
            return create_scene(views, task, self._protocol)


@contextlib.contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from error
