"""Compares an engine with the reference network in PyTorch FP32 on the CPU, before any clipping or blending.

Inputs and reference outputs are stored as the JSON of `polygraphy run --load-inputs` and `--load-outputs`. This module
reads and writes that itself: Polygraphy's reader imports PyTorch if it is installed, and only TensorRT builds need
Polygraphy.
"""

import base64
import io
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime.geometry import Geometry
from runtime.image import extract_planes
from runtime.manifest import EngineSignature, Parity
from runtime.tiling.plan import Tiling

if TYPE_CHECKING:
    from .models.network import Network

Batch = Mapping[str, np.ndarray]
RunFunction = Callable[[Batch], Batch]

# The calibration budget bounds INT8 accuracy. The INT8 tolerance here only detects a broken engine.
PARITY_TOLERANCES = {"fp32": Parity(100, 4 / 255), "fp16": Parity(66, 4 / 255), "int8": Parity(40, 64 / 255)}
MAX_PSNR = 200.0  # for equal arrays, since JSON has no infinity
DISPARITY_FULL_SCALE = 16  # pixels per view
SCENE_SEED = 1
POLYGRAPHY_CLASS_KEY = "polygraphy_class"
RUNNER_NAME = "pytorch-fp32"


@dataclass(frozen=True)
class Comparison:
    """The parity over all batches, and the tile with the lowest luma PSNR: its batch, and its two lumas."""

    parity: Parity
    batch: Batch
    result: np.ndarray
    expected: np.ndarray


def compute_psnr(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the PSNR of `actual` against `expected`, for a data range of 1. NaN or infinity gives 0."""
    mse = float(np.mean(np.square(actual - expected), dtype=np.float64))
    return min(MAX_PSNR, -10 * math.log10(mse + 1e-300)) if math.isfinite(mse) else 0.0


def get_full_scale(output_name: str) -> int:
    return DISPARITY_FULL_SCALE if output_name == "disparity" else 1


def compute_parity(outputs: Batch, expected: Batch) -> Parity:
    """Return the lowest per-tile PSNR and the maximum absolute error of all `outputs` against `expected`."""
    parities = []
    for name in expected:
        scale = get_full_scale(name)
        for tile, expected_tile in zip(outputs[name] / scale, expected[name] / scale, strict=True):
            max_error = np.nan_to_num(np.abs(tile - expected_tile).max(), nan=1, posinf=1)
            parities.append(Parity(compute_psnr(tile, expected_tile), float(max_error)))
    return _combine_worst_case(parities)


def compare_runners(run: RunFunction, run_reference: RunFunction, batches: Iterable[Batch]) -> Comparison:
    parities = []
    min_luma_psnr = math.inf
    for batch in batches:
        outputs = run(batch)
        expected = run_reference(batch)
        parities.append(compute_parity(outputs, expected))
        for tile, expected_tile in zip(outputs["luma_out"], expected["luma_out"], strict=True):
            if (luma_psnr := compute_psnr(tile, expected_tile)) < min_luma_psnr:
                min_luma_psnr = luma_psnr
                worst_tile = batch, tile, expected_tile
    return Comparison(_combine_worst_case(parities), *worst_tile)


def measure_parity(run: RunFunction, network: "Network", batches: Iterable[Batch]) -> Parity:
    return compare_runners(run, network.run, batches).parity


def _combine_worst_case(parities: list[Parity]) -> Parity:
    return Parity(min(parity.psnr for parity in parities), max(parity.max_error for parity in parities))


def is_within_tolerance(parity: Parity, precision: str) -> bool:
    return (
        parity.psnr >= PARITY_TOLERANCES[precision].psnr and parity.max_error <= PARITY_TOLERANCES[precision].max_error
    )


def format_parity(parity: Parity, precision: str) -> str:
    tolerance = PARITY_TOLERANCES[precision]
    return (
        f"{parity.psnr:.1f} dB (limit {tolerance.psnr:.0f}), "
        f"worst pixel {parity.max_error * 255:.2g}/255 (limit {tolerance.max_error * 255:.0f})"
    )


def iterate_synthetic_scenes(geometry: Geometry, tile: tuple[int, int]) -> Iterator[np.ndarray]:
    """Yield the ground truth of each sample of `render_synthetic_batch`."""
    from .scenes import SceneRenderer  # imports PyTorch, which a machine that only compares may lack

    renderer = SceneRenderer(SCENE_SEED)
    while True:
        yield renderer.render(geometry.views_out, tile[0] * geometry.scale, tile[1] * geometry.scale)


def render_synthetic_batch(graph: EngineSignature) -> Batch:
    """Render a batch for `graph`, one synthetic scene per sample. No engine has seen it: export traces on zeros."""
    batch_size, *_, height, width = graph.inputs["luma"]
    scenes = itertools.islice(iterate_synthetic_scenes(graph.geometry, (height, width)), batch_size)
    samples = [extract_planes(graph.geometry.make_network_input(ground_truth)) for ground_truth in scenes]
    return {name: np.stack([planes[name] for planes in samples]) for name in graph.inputs}


def iterate_tile_batches(frames: Iterable[np.ndarray], graph: EngineSignature, tiling: Tiling) -> Iterator[Batch]:
    """Yield every tile that `Engine` would extract from `frames`, in batches. Pad the last batch by repetition."""
    batch_size = graph.inputs["luma"][0]

    def stack_tiles(tiles: list[dict[str, np.ndarray]]) -> Batch:
        samples = [tiles[index % len(tiles)] for index in range(batch_size)]
        return {name: np.stack([sample[name] for sample in samples]) for name in graph.inputs}

    pending = []
    for frame in frames:
        gray_chroma = np.broadcast_to(np.float32(0.5), (*frame.shape[:2], 2, *frame.shape[2:4]))
        for tile in tiling.iter_tiles({"chroma": gray_chroma} | extract_planes(frame)):
            pending.append(tile)
            if len(pending) == batch_size:
                yield stack_tiles(pending)
                pending = []
    if pending:
        yield stack_tiles(pending)


def write_inputs(inputs: Batch, path: Path) -> None:
    path.write_text(json.dumps([{name: _encode_array(values) for name, values in inputs.items()}]))


def read_inputs(path: Path) -> Batch:
    (inputs,) = json.loads(path.read_bytes())
    return {name: _decode_array(array) for name, array in inputs.items()}


def write_outputs(outputs: Batch, path: Path) -> None:
    arrays = {name: {POLYGRAPHY_CLASS_KEY: "LazyArray", "values": _encode_array(x)} for name, x in outputs.items()}
    run = {POLYGRAPHY_CLASS_KEY: "IterationResult", "outputs": arrays, "runtime": None, "runner_name": RUNNER_NAME}
    path.write_text(json.dumps({POLYGRAPHY_CLASS_KEY: "RunResults", "lst": [[RUNNER_NAME, [run]]]}))


def read_outputs(path: Path) -> Batch:
    ((_, (run,)),) = json.loads(path.read_bytes())["lst"]
    return {name: _decode_array(array["values"]) for name, array in run["outputs"].items()}


def _encode_array(values: np.ndarray) -> dict[str, str]:
    npy = io.BytesIO()
    np.save(npy, np.ascontiguousarray(values))
    return {POLYGRAPHY_CLASS_KEY: "ndarray", "array": base64.b64encode(npy.getvalue()).decode()}


def _decode_array(array: dict[str, Any]) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(array["array"])))
