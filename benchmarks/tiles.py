"""Times one batch of tiles in eager PyTorch, compiled PyTorch and a bundle's engine, and checks each output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from export import parity
from export.models.network import Network
from export.parity import compute_psnr
from lftrt.build.workflows import load_bundle_network
from runtime.backends import open_bundle
from runtime.backends.base import Latency, time_calls
from runtime.manifest import Manifest

from . import baselines
from .markdown import print_markdown

MIN_ITERATIONS = 3
MIN_BASELINE_PSNR = 50  # the FP16 baseline stores the image in FP16, so it cannot meet the engine's tolerance


@dataclass(frozen=True)
class BenchmarkResult:
    label: str
    luma: np.ndarray
    latency: Latency
    min_psnr: float


def benchmark_batch(bundle: Path, manifest: Manifest, seconds: float) -> list[BenchmarkResult]:
    """Time each implementation for `seconds`, and print a table. Return the baselines' results, then the engine's."""
    recipe = manifest.recipe
    _, network = load_bundle_network(bundle, manifest)
    batch = parity.render_synthetic_batch(manifest.graph)
    expected = network.run(batch)["luma_out"]

    runner = open_bundle(bundle, manifest)
    engine = BenchmarkResult(
        label=f"engine, {recipe.library} {recipe.precision}",
        luma=runner(batch)["luma_out"],
        latency=runner.measure_latency(seconds, MIN_ITERATIONS),
        min_psnr=parity.PARITY_TOLERANCES[recipe.precision].psnr,
    )
    if recipe.gpu and not torch.cuda.is_available():
        print(f"\nThe baselines are skipped: PyTorch {torch.__version__} cannot use the GPU")
        results = [engine]
    else:
        results = [*benchmark_baselines(network, batch, "cuda" if recipe.gpu else "cpu", seconds), engine]

    rows = [
        {
            "": result.label,
            "ms per tile": f"{result.latency.median_ms / recipe.batch:.2f}",
            "engine's speed-up": f"{result.latency.median_ms / engine.latency.median_ms:.2f}",
            "dB against the reference": f"{compute_psnr(result.luma, expected):.1f}",
        }
        for result in results
    ]
    print_markdown(f"One batch, {'x'.join(map(str, manifest.graph.inputs['luma']))}", rows)
    for result in results:
        if (score := compute_psnr(result.luma, expected)) < result.min_psnr:
            raise SystemExit(
                f"'{result.label}' has a PSNR of {score:.1f} dB against the reference "
                f"(minimum {result.min_psnr:.0f}): its timing is invalid"
            )
    return results


@torch.no_grad()
def benchmark_baselines(network: Network, batch: parity.Batch, device: str, seconds: float) -> list[BenchmarkResult]:
    torch.backends.cudnn.benchmark = True
    inputs = [torch.tensor(values, device=device) for values in batch.values()]
    synchronize = torch.get_device_module(device).synchronize

    def time_baseline(label: str, call: Callable[[], torch.Tensor]) -> BenchmarkResult:
        outputs = call()
        luma = outputs[0] if isinstance(outputs, tuple) else outputs
        return BenchmarkResult(
            label=label,
            luma=luma.float().cpu().numpy(),
            latency=time_calls(lambda: (call(), synchronize()), seconds, MIN_ITERATIONS),
            min_psnr=MIN_BASELINE_PSNR,
        )

    eager = baselines.create_eager_baseline(network, device)
    compiled = baselines.create_compiled_baseline(network, device)
    run_compiled: Callable[[], torch.Tensor] = partial(compiled.run, *inputs)
    if device != "cpu":
        run_compiled = baselines.capture_cuda_graph(compiled.run, inputs)
    return [time_baseline(eager.label, partial(eager.run, *inputs)), time_baseline(compiled.label, run_compiled)]
