"""The per-model checks: kernels, engine builds, engines against their baselines, and training.

Each imports PyTorch only after its skip conditions.
"""

import importlib.util
import logging
import pickle
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from export.models import find_model
from runtime import Engine
from runtime.backends import open_bundle
from runtime.backends.base import time_calls
from runtime.manifest import EngineSignature, Manifest

from ..markdown import print_markdown
from .check import CheckContext, CheckSkipped, require_torch_cuda

if TYPE_CHECKING:
    from export.models.model import Model
    from export.models.network import Network

DRY_RUN_TILE = (8, 12)
FRAME_SIZES = {"l2fmamba_x4": (128, 128), "lfamf_7x7": (376, 541)}  # of the papers' test scenes
NO_VALIDATION = {"check_view_order": False, "check_disparity": False}  # input validation is not under test
DURATION_SECONDS = 1.0  # per measurement
TRAINING_STEPS = 30  # the FP16 loss scale needs the first few to stabilize


def check_kernels(context: CheckContext, model_name: str) -> None:
    import torch

    from .. import kernels

    model, network, graph = load_default_network(context, model_name)
    kernels.benchmark_kernels(model, network, torch.float16, graph, timed=not context.is_dry_run)


def check_build(context: CheckContext, model_name: str, backend: str, sizing: str = "tile") -> None:
    """Build and validate a bundle as `lftrt engine` does, but without the demo, which needs the image libraries.

    `sizing` is "tile" for the model's default tile, or "frame" for a tile that is fitted to `FRAME_SIZES`.
    """
    _require_backend(context, backend)
    from export import parity
    from lftrt.build.config import BuildOptions
    from lftrt.build.workflows import build_bundle

    logging.basicConfig(format="%(message)s")
    logging.getLogger("lftrt").setLevel(logging.INFO)
    bundle = _get_bundle_directory(context, model_name, backend, sizing)
    tile_size = find_model(model_name).tile
    options = BuildOptions(backend, tile=(tile_size, tile_size), batch=1)
    if sizing == "frame":
        options = BuildOptions(backend, frame=FRAME_SIZES[model_name])
    manifest = build_bundle(model_name, bundle, options, demo=False)
    bundle.with_suffix(".pickle").write_bytes(pickle.dumps(manifest))  # reading a manifest.json needs msgspec

    print(f"- {manifest.recipe.description}; plugins: {manifest.recipe.plugins}")
    for name, measured in (
        ("default weights", manifest.parity),
        ("random-weight test network", manifest.witness_parity),
    ):
        if measured:
            print(f"- {name}: {parity.format_parity(measured, manifest.recipe.precision)}")
    for fallback in manifest.steps_down:
        print(f"- fell back from {fallback.plugins} plugins: {fallback.reason}")
    if manifest.capture_failure:
        print(f"- runs without a CUDA graph: {manifest.capture_failure}")


def compile_baselines(context: CheckContext, model_name: str) -> None:
    """Fill `torch.compile`'s cache for `model_name`. It runs concurrently with the engine builds."""
    require_torch_cuda(context)
    from export import parity

    from .. import tiles

    _, network, graph = load_default_network(context, model_name)
    tiles.benchmark_baselines(network, parity.render_synthetic_batch(graph), "cuda", seconds=0)


def check_engine(context: CheckContext, model_name: str, backend: str, sizing: str = "tile") -> None:
    _require_backend(context, backend)
    bundle = _get_bundle_directory(context, model_name, backend, sizing)
    if not bundle.with_suffix(".pickle").exists():
        raise CheckSkipped("its engine was not built")
    from .. import tiles

    manifest = pickle.loads(bundle.with_suffix(".pickle").read_bytes())
    *baselines, _ = tiles.benchmark_batch(bundle, manifest, DURATION_SECONDS)
    _check_frames(bundle, manifest, min((baseline.latency.median_ms for baseline in baselines), default=None))


def check_training(context: CheckContext, model_name: str) -> None:
    """Train `model_name` briefly. If that does not improve the default weights, `lftrt train` writes `*.rejected`."""
    require_torch_cuda(context)
    output = context.directory / f"{model_name}.safetensors"
    command = ["train", model_name, "--steps", str(TRAINING_STEPS), "--output", str(output)]
    status = subprocess.run([sys.executable, "-m", "lftrt", *command]).returncode
    rejected_path = output.with_name(f"{output.name}.rejected")
    if status and not rejected_path.exists():
        sys.exit(status)

    model = find_model(model_name)
    _, initial = model.load()
    _, trained = model.load(rejected_path if status else output)  # rejects non-finite weights
    changed_count = sum(not weight.equal(initial[name].to(weight)) for name, weight in trained.items())
    print(f"\n{TRAINING_STEPS} steps changed {changed_count} of {len(trained)} tensors")
    if not changed_count:
        raise SystemExit(f"{TRAINING_STEPS} training steps changed no weight tensor; expected at least one")


def _check_frames(bundle: Path, manifest: Manifest, baseline_batch_ms: float | None) -> None:
    """Time a synthetic RGB frame from host to host, and compare it with NumPy's tiling and color conversion."""
    from export.scenes import SceneRenderer

    from ..engines import create_host_engine

    height, width = FRAME_SIZES[manifest.recipe.model]
    geometry = manifest.graph.geometry
    scene = SceneRenderer(seed=0).render(geometry.views_out, height, width)
    frame = np.rint(geometry.select_input_views(scene).clip(0, 1) * 255).astype(np.uint8)
    with Engine.from_runner(manifest, open_bundle(bundle, manifest), **NO_VALIDATION) as engine:
        expected = create_host_engine(manifest, engine.runner, **NO_VALIDATION)(frame)
        error = np.abs(engine(frame).astype(np.int16) - expected).max()
        if error > 1:
            raise SystemExit(f"the output frame differs from NumPy's by {error}/255 (maximum 1)")
        latency = time_calls(lambda: engine(frame), DURATION_SECONDS)
        stream_latency = time_calls(lambda: sum(1 for _ in engine.stream([frame] * latency.runs)), seconds=0)
        tile_count = engine.tiling.count_tiles((height, width))
        row = {
            "frame": f"{height}x{width}",
            "tiles": tile_count,
            "Engine, ms": f"{latency.median_ms:.1f}",
            "streamed, frames/s": f"{latency.runs / stream_latency.median_ms * 1000:.3g}",
            "GPU memory, MB": f"{engine.runner.device.get_used_memory_mb():.0f}",
        }
    if baseline_batch_ms:
        row["fastest baseline x tiles, ms"] = f"{baseline_batch_ms * tile_count / manifest.recipe.batch:.1f}"
    print_markdown("RGB `uint8` frames, from host to host", [row])


def load_default_network(context: CheckContext, model_name: str) -> tuple["Model", "Network", EngineSignature]:
    model = find_model(model_name)
    network, _ = model.load()
    tile = DRY_RUN_TILE if context.is_dry_run else (model.tile, model.tile)
    return model, network, EngineSignature("", *network.get_graph_shapes(1, *tile))


def _require_backend(context: CheckContext, backend: str) -> None:
    if backend == "torch":
        require_torch_cuda(context)
    elif context.is_dry_run:
        raise CheckSkipped("TensorRT cannot use the software GPU")
    elif not importlib.util.find_spec("tensorrt"):
        raise CheckSkipped("TensorRT is not installed")


def _get_bundle_directory(context: CheckContext, model_name: str, backend: str, sizing: str) -> Path:
    return context.directory / f"{model_name}_{backend}_{sizing}"
