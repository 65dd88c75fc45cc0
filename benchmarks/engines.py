"""Engines without a bundle, for comparing the GPU's pre- and post-processing with NumPy's."""

from dataclasses import replace

from export.models.model import Model
from export.parity import RunFunction
from runtime import Engine
from runtime.backends.base import Runner
from runtime.gpu import Gpu
from runtime.manifest import BuildConfig, EngineSignature, Manifest, Parity


class HostRunner(Runner):
    """A runner that calls a host function from input to output arrays, such as a reference network's `run`."""

    def __init__(self, manifest: Manifest, run: RunFunction) -> None:
        super().__init__(replace(manifest.recipe, gpu=None), manifest.graph, gpu_index=0)
        self._run = run

    def execute(self) -> None:
        for name, values in self._run(self.inputs).items():
            self.outputs[name][...] = values

    def profile_layers(self) -> dict[str, float]:
        return {}


def create_host_engine(manifest: Manifest, run: RunFunction, **options: object) -> Engine:
    """Return an `Engine` that tiles and blends in NumPy as `manifest` specifies, and calls `run` on each batch."""
    return Engine.from_runner(manifest, HostRunner(manifest, run), **options)


def create_placeholder_manifest(model: Model, graph: EngineSignature, precision: str, gpu: Gpu | None) -> Manifest:
    """Return a manifest that describes `graph` to `Engine`, with placeholders for its parity and latency."""
    batch, *_, height, width = graph.inputs["luma"]
    recipe = BuildConfig(
        model=model.name,
        weights_sha256="",
        tile=[height, width],
        batch=batch,
        precision=precision,
        backend="none",
        library="none",
        plugins="none",
        gpu=gpu,
        versions={"none": ""},
    )
    quarter_tile = min(height, width) // 4
    return Manifest(
        recipe=recipe,
        graph=graph,
        weights_name="",
        overlap=min(model.overlap, quarter_tile),
        margin=min(model.margin, quarter_tile),
        parity=Parity(psnr=0, max_error=1),
        witness_parity=None,
        latency_ms=0,
        fp16_latency_ms=None,
        sha256={},
    )
