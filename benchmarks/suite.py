"""Builds each case, and times its tiles against PyTorch, its kernels and its frames. Every output is checked."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from lftrt.build.bundle import StoredBundle
from lftrt.cli.arguments import parse_size
from runtime.backends import BACKENDS
from runtime.manifest import Manifest

from . import frames

Result = TypeVar("Result")

# Small, the paper's scene size, and large with odd dimensions. A CPU runs only the first: the others take an hour.
FRAME_SIZES = {
    "l2fmamba": [(21, 45), (128, 128), (217, 311)],
    "lfamf": [(93, 141), (376, 541), (721, 1283)],
}


@dataclass(frozen=True)
class Case:
    model: str
    options: tuple[str, ...]  # for `lftrt engine`
    is_narrow: bool = False  # 6 blocks of 32 channels, with random weights


MODELS = ("l2fmamba_x4", "l2fmamba_x2", "lfamf_7x7", "lfamf_8x8")
CASES = {f"{model}_b{batch}": Case(model, ("--batch", str(batch))) for batch in (1, 8) for model in MODELS}
CASES["l2fmamba_k6_c32"] = Case("l2fmamba_x4", ("--batch", "1"), is_narrow=True)
CASES["l2fmamba_x4_frame"] = Case("l2fmamba_x4", ("--frame", "128x128"))
CASES["lfamf_7x7_frame"] = Case("lfamf_7x7", ("--frame", "376x541"))


def build_case(case: Case, backend: str, output_directory: Path) -> Path:
    options: list[object] = [*case.options, "--backend", backend]
    if case.is_narrow:
        call_in_new_process(_save_narrow_weights, output_directory / "narrow.safetensors")
        options += ["--weights", output_directory / "narrow.safetensors"]
    seconds = frames.time_command("engine", case.model, "-o", output_directory / "bundle", *options)
    print(f"\nBuilt and verified in {seconds:.0f} s")
    return output_directory / "bundle"


def benchmark_bundle(bundle: Path, sizes: list[tuple[int, int]] | None, seconds: float) -> None:
    recipe = Manifest.read(bundle).recipe
    print(f"\n{recipe.description}", flush=True)
    baseline_ms = call_in_new_process(_compare_with_pytorch, bundle, seconds)
    export = StoredBundle(bundle).export
    if sizes is None and export and export.specification.frame:
        height, width = export.specification.frame.size
        sizes = [(height, width)]
    elif sizes is None:
        family = recipe.model.partition("_")[0]
        sizes = FRAME_SIZES[family] if recipe.gpu else FRAME_SIZES[family][:1]
    call_in_new_process(frames.benchmark_frames, bundle, sizes, None, seconds, baseline_ms)


def call_in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` in a new process, so that earlier work and imports affect neither load time nor peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _compare_with_pytorch(bundle: Path, seconds: float) -> float | None:
    """Benchmark the tiles and kernels of `bundle`. Return the fastest baseline's milliseconds per batch."""
    from export.target import Target
    from lftrt.build.workflows import load_bundle_network

    from . import kernels, tiles

    manifest = Manifest.read(bundle)
    *baselines, _ = tiles.benchmark_batch(bundle, manifest, seconds)
    if manifest.recipe.gpu:
        model, network = load_bundle_network(bundle, manifest)
        kernels.benchmark_kernels(model, network, Target.from_platform(manifest.recipe).dtype, manifest.graph)
    else:
        print("\nKernels are not timed without a GPU; `python -m benchmarks.sass` counts their instructions")
    return min((baseline.latency.median_ms for baseline in baselines), default=None)


def _save_narrow_weights(path: Path) -> None:
    import safetensors.torch

    from export.models import find_model
    from export.models.l2fmamba.random_weights import create_random_l2fmamba
    from export.models.l2fmamba.reference import Config

    safetensors.torch.save_file(
        find_model("l2fmamba_x4").get_checkpoint_tensors(create_random_l2fmamba(Config(blocks=6, channels=32))), path
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="*", metavar="BUNDLE", help="time these, and build nothing")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--backend", choices=["auto", *BACKENDS], default="auto")
    parser.add_argument("--sizes", type=parse_size, nargs="+", metavar="HxW", help="frame sizes")
    parser.add_argument("--seconds", type=float, default=3, help="duration of each measurement")
    arguments = parser.parse_args()
    for bundle in arguments.bundles:
        print(f"\n## {bundle}")
        benchmark_bundle(bundle, arguments.sizes, arguments.seconds)
    if arguments.bundles:
        return
    for name in arguments.cases:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            bundle = build_case(CASES[name], arguments.backend, Path(directory))
            benchmark_bundle(bundle, arguments.sizes, arguments.seconds)
