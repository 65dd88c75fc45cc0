"""Times eager FP32, compiled FP16 and a bundle's engine on one batch of tiles, and checks all three outputs."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from export import parity
from export.bundle import stored_network
from export.metrics import psnr
from export.timing import time_calls, time_runner
from runtime.backends import open_bundle
from runtime.manifest import Manifest

from . import peers


@torch.no_grad()
def compare(bundle: Path, seconds: float) -> None:
    manifest = Manifest.read(bundle)
    recipe, device = manifest.recipe, "cuda" if manifest.recipe.gpu else "cpu"
    _, network = stored_network(bundle)
    batch = parity.rendered_batch(manifest.graph)
    expected = network.run(batch)["luma_out"]
    inputs = [torch.tensor(values, device=device) for values in batch.values()]
    torch.backends.cudnn.benchmark = True

    def measured(call: Callable[[], torch.Tensor]) -> tuple[np.ndarray, np.ndarray]:
        output = call()
        luma = output[0] if isinstance(output, tuple) else output
        wait = torch.get_device_module(device).synchronize
        return luma.float().cpu().numpy(), time_calls(lambda: (call(), wait()), seconds)

    eager, eager_label = peers.eager_fp32(network, device)
    compiled, compiled_label = peers.compiled_fp16(network, device)
    runner = open_bundle(bundle, manifest)
    rows = {
        eager_label: measured(partial(eager, *inputs)),
        compiled_label: measured(peers.as_cuda_graph(compiled, inputs) if recipe.gpu else partial(compiled, *inputs)),
        f"engine, {recipe.library} {recipe.precision}": (runner(batch)["luma_out"], time_runner(runner, seconds)),
    }

    print(f"\n{recipe.model}, {manifest.graph.inputs['luma']}, on {recipe.gpu or 'the CPU'}\n")
    print("| | ms per tile | engine's speed-up | dB against the reference |\n|---|---|---|---|")
    engine_time = np.median([*rows.values()][-1][1])
    for label, (output, times) in rows.items():
        median = np.median(times)
        print(f"| {label} | {median / recipe.batch:.2f} | {median / engine_time:.2f} | {psnr(output, expected):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+", metavar="BUNDLE")
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each row")
    arguments = parser.parse_args()
    for path in arguments.bundles:
        compare(path, arguments.seconds)
