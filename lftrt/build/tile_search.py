"""`--frame`: the search for the cheapest tiling of a frame that keeps the PSNR of the model's default tile.

A network is trained on small patches, so its scans or gating layers may lose accuracy on a large tile.
"""

import hashlib
import itertools
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from calibration.options import CalibrationOptions
from calibration.simulation import PrecisionSimulator
from export.memory import estimate_max_pixels, estimate_max_pytorch_pixels
from export.models.captured.network import CapturedNetwork
from export.models.model import Model
from export.models.network import Network
from export.parity import Batch, compute_psnr
from export.scenes import SceneRenderer
from export.target import Target
from runtime.errors import InputError
from runtime.exposure import IntensityRange
from runtime.image import extract_planes
from runtime.tiling.host import HostTileProcessor
from runtime.tiling.plan import Tiling

from .config import MAX_BATCH, BuildOptions, ExportConfig, FrameConstraint
from .tile_cost import MIN_TILE_TO_OVERLAP_RATIO, Size, find_cheapest_tile, find_largest_batch

log = logging.getLogger("lftrt")

MAX_PSNR_LOSS = 0.05  # dB, against ground truth
SEED = 3
MAX_FRAME_SIZE = 16384
GPU_MEMORY_GB = 3.0
CPU_MEMORY_GB = 8.0  # a larger tile saves few more pixels, and is slower per pixel
CAPTURED_TILE_MULTIPLE = 4  # a user's network may downsample twice
MAX_SCENE_COUNT = 3  # of the calibration scenes on which a tile is evaluated


def validate_options(options: BuildOptions) -> None:
    if options.frame is None:
        if options.memory_gb is not None:
            raise InputError("--memory limits the tile that --frame chooses; add --frame, or omit --memory")
        return
    if options.tile or options.batch is not None:
        raise InputError("--frame chooses the tile and the batch; omit --tile and --batch")
    height, width = options.frame
    if not all(1 <= size <= MAX_FRAME_SIZE for size in options.frame):
        raise InputError(f"--frame (one input view's size) must be from 1 to {MAX_FRAME_SIZE}, got {height}x{width}")
    if options.memory_gb is not None and not 0 < options.memory_gb < math.inf:
        raise InputError(f"--memory must be a positive number of gigabytes, got {options.memory_gb}")


def fit_config_to_frame(
    config: ExportConfig,
    model: Model,
    network: Network,
    options: BuildOptions,
    calibration_options: CalibrationOptions,
    uses_kernels: bool,
    previous: ExportConfig | None,
) -> ExportConfig:
    """Return `config` with the tile and the batch for `options.frame`: those of `previous` if its search was equal."""
    assert options.frame
    all_scenes = calibration_options.load_scenes(network.geometry) if calibration_options.load_scenes else []
    with_ground_truth = (scene for scene in all_scenes if len(scene) == network.geometry.views_out)
    scenes = list(itertools.islice(with_ground_truth, MAX_SCENE_COUNT))
    digest = hashlib.sha256()
    for scene in scenes:
        digest.update(scene.tobytes())
    memory_gb = options.memory_gb or (GPU_MEMORY_GB if config.gpu else min(CPU_MEMORY_GB, _get_host_memory_limit_gb()))
    config = replace(config, frame=FrameConstraint(list(options.frame), memory_gb, digest.hexdigest()))

    if previous:
        cached = replace(config, tile=previous.tile, batch=previous.batch)
        if cached == replace(previous, calibration_sha256=None):
            return cached
    max_pixels = estimate_max_pixels(model, network, config, uses_kernels, memory_gb * 1e9)
    tile, batch = find_tile_and_batch(model, network, options.frame, max_pixels, bool(config.gpu), scenes)
    return replace(config, tile=tile, batch=batch)


def find_tile_and_batch(
    model: Model, network: Network, frame_size: Size, max_pixels: int, on_gpu: bool, scenes: Sequence[np.ndarray]
) -> tuple[list[int], int]:
    """Return the tile and the batch size for `frame_size`, with at most `max_pixels` in a batch.

    Each of `scenes` must have all of the model's output views. If there are none, a synthetic scene is used.
    """
    geometry = network.geometry
    # `Engine` may shift the corner views relative to each other, which pads the frame. Allow one pixel per view.
    is_shifted = "disparity" in network.get_graph_shapes(1, 1, 1)[1] and (geometry.views_in, geometry.scale) == (2, 1)
    padding = geometry.views_out - 1 if is_shifted else 0
    frame_size = frame_size[0] + padding, frame_size[1] + padding
    max_pixels = min(max_pixels, model.max_pixels)
    # This machine must also run one tile in PyTorch, for the parity check.
    max_tile_pixels = estimate_max_pytorch_pixels(model, network, _get_host_memory_limit_gb() * 1e9)
    tiling = _search_tiling(model, network, frame_size, min(max_pixels, max_tile_pixels), scenes)
    tile_pixels = math.prod(tiling.tile)
    if tile_pixels > max_pixels:
        raise InputError(
            f"--memory is too small: it allows {max_pixels} pixels, and {model.name} needs tiles of {tile_pixels} "
            "to keep its quality; increase it"
        )
    max_batch = min(max_pixels // tile_pixels, MAX_BATCH) if on_gpu else 1  # batching does not speed up a CPU
    return list(tiling.tile), find_largest_batch(tiling.count_tiles(frame_size), max_batch)


def _search_tiling(
    model: Model, network: Network, frame_size: Size, max_pixels: int, scenes: Sequence[np.ndarray]
) -> Tiling:
    """Halve the tile's area from `max_pixels` until its PSNR loss is acceptable, down to the model's default tile."""
    captured = network if isinstance(network, CapturedNetwork) else None
    default_tile = captured.size[1:] if captured else (model.tile, model.tile)
    overlap, margin = (min(pixels, model.tile // MIN_TILE_TO_OVERLAP_RATIO) for pixels in (model.overlap, model.margin))
    default = Tiling(default_tile, network.geometry.scale, overlap, margin)
    multiple = CAPTURED_TILE_MULTIPLE if captured else model.tile_multiple
    while tile := find_cheapest_tile(frame_size, model.overlap, model.margin, multiple, max_pixels):
        tiling = replace(default, tile=tile, overlap=model.overlap, margin=model.margin)
        if tiling == default:
            break
        if captured:
            try:
                captured.get_graph((1, *tile))
            except InputError as error:
                log.info("The network does not run at %dx%d, so it keeps its tile: %s", *tile, error)
                break
        log.info("Comparing %dx%d tiles with the model's default", *tile)
        loss = _measure_psnr_loss(model, network, tiling, default, scenes)
        log.info("The PSNR changes by %+.3f dB (limit -%.2f)", -loss, MAX_PSNR_LOSS)
        if loss <= MAX_PSNR_LOSS:
            return tiling
        if math.prod(tile) <= model.tile**2:
            break
        max_pixels = math.prod(tile) // 2
    return default


def _measure_psnr_loss(
    model: Model, network: Network, tiling: Tiling, default: Tiling, scenes: Sequence[np.ndarray]
) -> float:
    """Return the maximum PSNR loss of `tiling` against `default` over `scenes`.

    Each scene is cropped to one tile of `tiling`: a whole frame would take minutes longer, and only add seams.
    """
    geometry = network.geometry
    height, width = ((size - 2 * tiling.margin) * geometry.scale for size in tiling.tile)
    run = _create_pytorch_runner(model, network)
    losses = []
    for scene in scenes or [SceneRenderer(SEED).render(geometry.views_out, height, width)]:
        ground_truth = extract_planes(_crop_center(scene, height, width, geometry.scale))["luma"]
        frame = geometry.make_network_input(ground_truth)
        before, after = (
            compute_psnr(_run_tiled(run, network, frame, item), ground_truth) for item in (default, tiling)
        )
        losses.append(before - after)
    return max(losses)


def _create_pytorch_runner(model: Model, network: Network) -> Callable[[Batch], Batch]:
    if forward := model.fast_cpu_forward:
        return torch.no_grad()(lambda batch: {"luma_out": forward(network, torch.tensor(batch["luma"])).numpy()})
    simulator = PrecisionSimulator(model, network)
    fused = model.fuse(network, Target(for_cpu=simulator.device == "cpu"))
    return simulator.create_runner(fused.to(simulator.device))


def _crop_center(scene: np.ndarray, height: int, width: int, multiple: int) -> np.ndarray:
    crop = []
    for requested, length in zip((height, width), scene.shape[2:4], strict=True):
        size = min(requested, length - length % multiple)
        start = (length - size) // 2
        crop.append(slice(start, start + size))
    return scene[:, :, crop[0], crop[1]]


def _run_tiled(run: Callable[[Batch], Batch], network: Network, luma: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Tile `luma` and blend the outputs of `run`, as `Engine` does."""
    input_shapes, output_shapes = network.get_graph_shapes(1, *tiling.tile)
    inputs = {name: np.zeros(shape, np.float32) for name, shape in input_shapes.items()}
    views = output_shapes["luma_out"][1:3]
    result = np.zeros((*views, *(size * tiling.scale for size in luma.shape[2:])), np.float32)
    processor = HostTileProcessor(
        luma[..., None], IntensityRange(white_level=1, max_value=1), tiling, {"luma_out": result}
    )
    for index in range(tiling.count_tiles(luma.shape[2:])):
        processor.extract_tiles(range(index, index + 1), inputs)
        processor.blend_tiles(range(index, index + 1), run(inputs))
    return result.clip(0, 1)


def _get_host_memory_limit_gb() -> float:
    """Return half of the physical memory."""
    return round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2e9, 1)
