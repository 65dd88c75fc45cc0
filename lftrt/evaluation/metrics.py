"""PSNR and SSIM against ground truth by each paper's protocol: per scene, per dataset, and averaged."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from skimage.metrics import structural_similarity

from export.evaluation_protocol import EvaluationProtocol
from export.parity import compute_psnr
from runtime.backends.base import Runner
from runtime.errors import InputError
from runtime.geometry import Geometry, crop_central_views
from runtime.image import extract_planes, to_float
from runtime.tiling.plan import Progress

SSIM_WINDOW_SIZE = 11
# BasicLFSR and LFAMF pass no `data_range`, and their scikit-image then took 2 for floats, although luma is in [0, 1].
SSIM_DATA_RANGE = 2
TABLE_COLUMNS = {  # a field of SceneMetrics: (heading, format spec)
    "psnr": ("PSNR", ".3f"),
    "ssim": ("SSIM", ".4f"),
    "baseline_psnr": ("baseline PSNR", ".3f"),
    "baseline_ssim": ("baseline SSIM", ".4f"),
}
WHOLE_FRAME_COLUMNS = {
    "whole_frame_psnr": ("whole-frame PSNR", ".3f"),
    "baseline_whole_frame_psnr": ("its baseline", ".3f"),
}


@dataclass(frozen=True)
class Scene:
    """A network input and its ground truth, both FP32 luma."""

    frame: np.ndarray
    ground_truth: np.ndarray


@dataclass(frozen=True)
class OutputMetrics:
    """The metrics of one output, averaged over its views. Input views are excluded, and are NaN in `view_psnrs`."""

    psnr: float
    ssim: float
    whole_frame_psnr: float  # includes the border that the protocol crops
    view_psnrs: np.ndarray


@dataclass(frozen=True)
class SceneMetrics:
    """The metrics of the engine and of the interpolation baseline. The field names are JSON keys."""

    psnr: float
    ssim: float
    baseline_psnr: float
    baseline_ssim: float
    whole_frame_psnr: float
    baseline_whole_frame_psnr: float


@dataclass(frozen=True)
class EvaluationResults:
    scenes: dict[Path, SceneMetrics]
    has_border: bool  # whether the protocol crops a border; if not, the whole-frame PSNR equals the PSNR

    @property
    def mean(self) -> SceneMetrics:
        return average_metrics(self.scenes.values())

    @property
    def dataset_means(self) -> dict[str, SceneMetrics]:
        """The mean of each directory of scenes, keyed by its path relative to the directories' common parent."""
        datasets = defaultdict(list)
        for path, metrics in self.scenes.items():
            datasets[path.absolute().parent].append(metrics)
        root = os.path.commonpath([directory.parent for directory in datasets])
        return {os.path.relpath(directory, root): average_metrics(scenes) for directory, scenes in datasets.items()}

    def to_table(self) -> list[list[str]]:
        rows = [(str(path), metrics) for path, metrics in self.scenes.items()] + [("mean", self.mean)]
        if len(dataset_means := self.dataset_means) > 1:
            rows += [(f"data set {name}", metrics) for name, metrics in dataset_means.items()]
            rows.append((f"mean of the {len(dataset_means)} data sets", average_metrics(dataset_means.values())))
        columns = TABLE_COLUMNS | WHOLE_FRAME_COLUMNS if self.has_border else TABLE_COLUMNS
        table = [["scene", *(heading for heading, _ in columns.values())]]
        for name, metrics in rows:
            table.append([name, *(format(getattr(metrics, field), spec) for field, (_, spec) in columns.items())])
        return table

    def to_json(self) -> dict[str, Any]:
        dataset_means = self.dataset_means
        return asdict(self.mean) | {
            "scenes": {str(path): asdict(metrics) for path, metrics in self.scenes.items()},
            "data_sets": {name: asdict(metrics) for name, metrics in dataset_means.items()},
            "mean_of_data_sets": asdict(average_metrics(dataset_means.values())),
        }


def create_scene(lightfield: np.ndarray, task: Geometry, protocol: EvaluationProtocol) -> Scene:
    """Take the central views of `lightfield` as the ground truth, and derive the input for `task` from them."""
    height, width = (max(size - size % protocol.size_multiple, 1) for size in lightfield.shape[2:4])
    ground_truth = extract_planes(crop_central_views(lightfield, task.views_out)[:, :, :height, :width])["luma"]
    _validate_view_size(ground_truth, protocol)
    return Scene(task.make_network_input(ground_truth), ground_truth)


def create_benchmark_scene(
    frame: np.ndarray, ground_truth: np.ndarray, task: Geometry, protocol: EvaluationProtocol
) -> Scene:
    """Return the scene of a benchmark's own `frame` and `ground_truth`, after checking their shapes against `task`."""
    expected_shape = task.views_out, task.views_out, *(size * task.scale for size in frame.shape[2:])
    if len(frame) != task.views_in or ground_truth.shape != expected_shape:
        raise InputError(
            f"expected {task.views_in}x{task.views_in} input views and ground truth of shape {expected_shape}, "
            f"got input {frame.shape} and ground truth {ground_truth.shape}; the file is for another model's task"
        )
    _validate_view_size(ground_truth, protocol)
    return Scene(to_float(frame), to_float(ground_truth))


def validate_paper_tile(tile: Sequence[int], protocol: EvaluationProtocol) -> None:
    if set(tile) != {protocol.tile}:
        raise InputError(
            f"the paper's tiling needs a bundle built with --tile {protocol.tile}, got {tile[0]}x{tile[1]}"
        )


def run_with_paper_tiling(
    runner: Runner, luma: np.ndarray, protocol: EvaluationProtocol, progress: Progress = iter
) -> np.ndarray:
    """Return the raw output of `runner` for `luma`, tiled as in the paper.

    The input has symmetric padding, the stride is half of `protocol.tile`, and only each tile's center is kept.
    """
    tile_size = protocol.tile
    batch_size, _, _, height, width = runner.inputs["luma"].shape
    validate_paper_tile((height, width), protocol)
    _, view_count, _, output_tile_size, _ = runner.outputs["luma_out"].shape
    scale = output_tile_size // tile_size
    stride = tile_size // 2
    margin = tile_size // 4

    padding = [(margin, margin + -size % stride) for size in luma.shape[2:]]
    padded = np.pad(luma, [(0, 0), (0, 0), *padding], "symmetric")
    tiles = np.lib.stride_tricks.sliding_window_view(padded, (tile_size, tile_size), (2, 3))[:, :, ::stride, ::stride]
    row_count, column_count = tiles.shape[2:4]
    tile_indices = list(np.ndindex(row_count, column_count))
    crop_size = stride * scale
    center = slice(margin * scale, margin * scale + crop_size)

    crops = np.empty((view_count, view_count, row_count, crop_size, column_count, crop_size), np.float32)
    inputs = {name: np.zeros(buffer.shape, np.float32) for name, buffer in runner.inputs.items()}
    for start in progress(range(0, len(tile_indices), batch_size)):
        for batch_index, (row, column) in enumerate(tile_indices[start : start + batch_size]):
            inputs["luma"][batch_index] = tiles[:, :, row, column]
        for output, (row, column) in zip(runner(inputs)["luma_out"], tile_indices[start:], strict=False):
            crops[:, :, row, :, column] = output[..., center, center]
    stitched = crops.reshape(view_count, view_count, row_count * crop_size, column_count * crop_size)
    return stitched[..., : luma.shape[2] * scale, : luma.shape[3] * scale]


def compute_metrics(
    output: np.ndarray, ground_truth: np.ndarray, task: Geometry, protocol: EvaluationProtocol
) -> OutputMetrics:
    """Compute the PSNR and SSIM of `output` against `ground_truth` by `protocol`."""
    psnrs = compute_view_psnrs(output, ground_truth, task, protocol)
    options = {"gaussian_weights": True, "use_sample_covariance": protocol.sample_covariance}
    outputs, targets = (protocol.crop_border(views)[~np.isnan(psnrs)] for views in (output, ground_truth))
    ssims = [
        structural_similarity(*pair, data_range=SSIM_DATA_RANGE, **options)
        for pair in zip(outputs, targets, strict=True)
    ]
    return OutputMetrics(
        psnr=float(np.nanmean(psnrs)),
        ssim=float(np.mean(ssims)),
        whole_frame_psnr=float(np.nanmean(_compute_uncropped_psnrs(output, ground_truth, task))),
        view_psnrs=psnrs,
    )


def compute_view_psnrs(
    output: np.ndarray, ground_truth: np.ndarray, task: Geometry, protocol: EvaluationProtocol
) -> np.ndarray:
    """Return the PSNR of each view of `output` with the border of `protocol` cropped, or NaN for an input view."""
    return _compute_uncropped_psnrs(protocol.crop_border(output), protocol.crop_border(ground_truth), task)


def _compute_uncropped_psnrs(output: np.ndarray, ground_truth: np.ndarray, task: Geometry) -> np.ndarray:
    psnrs = np.full(ground_truth.shape[:2], np.nan)
    for view in np.ndindex(psnrs.shape):
        is_input_view = task.is_angular and task.scale == 1 and all(index % task.view_step == 0 for index in view)
        if not is_input_view:
            psnrs[view] = compute_psnr(output[view], ground_truth[view])
    return psnrs


def average_metrics(metrics: Iterable[SceneMetrics]) -> SceneMetrics:
    return SceneMetrics(*np.mean(list(map(astuple, metrics)), axis=0).tolist())


def _validate_view_size(ground_truth: np.ndarray, protocol: EvaluationProtocol) -> None:
    height, width = ground_truth.shape[2:]
    min_size = 2 * protocol.border + SSIM_WINDOW_SIZE
    if min(height, width) < min_size:
        raise InputError(f"the views must be at least {min_size}x{min_size} pixels, got {height}x{width}")
