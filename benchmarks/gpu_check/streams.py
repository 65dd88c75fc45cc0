"""Compares `Engine` on CuPy with `Engine` on NumPy, for each way in which an application can use CUDA streams.

The network is nearest-neighbor upsampling, so nothing is built. A spin kernel delays the application's stream, so
that a missing synchronization gives a wrong result.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from export.models import find_model
from runtime import Engine
from runtime.backends.base import Runner
from runtime.environment import import_optional
from runtime.gpu import find_gpu
from runtime.image import Array
from runtime.manifest import EngineSignature

from ..engines import create_placeholder_manifest
from ..markdown import print_markdown
from .check import CheckContext, CheckSkipped, require_torch_cuda

SCALE, TILE, BATCH, FRAME_COUNT = 4, 8, 2, 4
SPIN_CLOCKS = 50_000_000  # about 30 ms
SPIN = 'extern "C" __global__ void spin(long long n) { for (long long start = clock64(); clock64() - start < n;); }'


class UpsamplingRunner(Runner):
    def execute(self) -> None:
        pixels = self.outputs["luma_out"].reshape(-1, TILE, SCALE, TILE, SCALE)
        pixels[...] = self.inputs["luma"].reshape(-1, TILE, 1, TILE, 1)

    def profile_layers(self) -> dict[str, float]:
        return {}


class Application:
    """A caller of `Engine` on CuPy's current stream. Each scenario returns the outputs for all of `frames`."""

    def __init__(self, engine: Engine, frames: Sequence[np.ndarray], delay_stream: Callable[[], None]) -> None:
        self._cupy = import_optional("cupy")
        self._engine = engine
        self._frames = frames
        self._delay_stream = delay_stream
        self._stream = self._cupy.cuda.get_current_stream()
        self._gpu_frames = [self._cupy.asarray(frame) for frame in frames]

    def get_scenarios(self) -> dict[str, Callable[[], list[Array]]]:
        engine = self._engine
        return {
            "host frames": lambda: list(map(engine, self._frames)),
            "host frames, streamed": lambda: list(engine.stream(self._frames)),
            "host frames, from two threads": self._run_in_two_threads,
            "GPU frames": lambda: [
                self._read_after_delay(engine(self._fill_after_delay(frame))) for frame in self._gpu_frames
            ],
            "GPU frames, streamed": self._run_streamed,
            "GPU frames as pycuda passes them, with `out`": lambda: list(map(self._run_like_pycuda, self._gpu_frames)),
            "managed memory": self._run_managed_memory,
            "host and GPU frames, while another thread captures": self._run_during_capture,
        }

    def _fill_after_delay(self, frame: Array) -> Array:
        pending = self._cupy.zeros_like(frame)
        self._delay_stream()
        pending[...] = frame
        return pending

    def _read_after_delay(self, result: Array) -> Array:
        """Copy `result` after a delay. It is released before the copy runs, so the engine could reuse its memory."""
        self._delay_stream()
        return result.copy()

    def _run_in_two_threads(self) -> list[Array]:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(self._engine, self._frames))

    def _run_streamed(self) -> list[Array]:
        frames = list(map(self._fill_after_delay, self._gpu_frames))
        return list(map(self._read_after_delay, self._engine.stream(frames, stream=self._stream)))

    def _run_during_capture(self) -> list[Array]:
        """Capture in global mode, the strictest. `end_capture` raises if the engine has invalidated the capture."""
        cuda, engine = self._cupy.cuda, self._engine
        captured = cuda.Stream(non_blocking=True)
        self._stream.synchronize()
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(captured.begin_capture, cuda.runtime.streamCaptureModeGlobal).result()
            try:
                engine(self._gpu_frames[0])  # released, so that the next call frees it
                results = [engine(self._frames[0]), engine(self._gpu_frames[1])]
                return [*results, *engine.stream(self._gpu_frames[2:], stream=self._stream)]
            finally:
                other_thread.submit(captured.end_capture).result()

    def _run_like_pycuda(self, frame: Array) -> Array:
        pending = self._fill_after_delay(frame)
        interface = pending.__cuda_array_interface__ | {"version": 2}
        del interface["stream"]
        out = self._cupy.empty(self._engine.output_shape(frame.shape), frame.dtype)
        self._engine(SimpleNamespace(__cuda_array_interface__=interface), out=out, stream=self._stream.ptr)
        return out

    def run_torch_tensors(self) -> list[Array]:
        """Pass tensors on PyTorch's current stream, which only DLPack communicates to the engine."""
        import torch

        sources = list(map(torch.from_dlpack, self._gpu_frames))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            results = []
            for source in sources:
                pending = torch.zeros_like(source)
                out = source.new_zeros(self._engine.output_shape(tuple(source.shape)))
                torch.cuda._sleep(SPIN_CLOCKS)
                pending.copy_(source)
                results.append(self._engine(pending, out=out).cpu().numpy())
        return results

    def _run_managed_memory(self) -> list[Array]:
        with self._cupy.cuda.using_allocator(self._cupy.cuda.malloc_managed):
            frames = list(map(self._fill_after_delay, self._gpu_frames))
        return list(map(self._engine, frames))


def check_streams(context: CheckContext) -> None:
    cupy = import_optional("cupy")
    frames = list(np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, 5, 5, 9, 13, 3), np.uint8))
    expected = list(map(_create_engine(on_gpu=False), frames))

    def delay_stream() -> None:
        if not context.is_dry_run:  # the software GPU always defers a stream's work
            cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(SPIN_CLOCKS),))

    try:
        require_torch_cuda(context)
        has_pytorch = True
    except CheckSkipped as reason:
        print(f"PyTorch tensors are skipped: {reason}")
        has_pytorch = False

    rows = []
    for name, stream in (("non-blocking", cupy.cuda.Stream(non_blocking=True)), ("default", cupy.cuda.Stream.null)):
        with _create_engine(on_gpu=True) as engine, stream:
            application = Application(engine, frames, delay_stream)
            scenarios = application.get_scenarios()
            if has_pytorch:
                scenarios["PyTorch tensors, with `out`"] = application.run_torch_tensors
            for scenario, run_scenario in scenarios.items():
                pairs = zip(map(cupy.asnumpy, run_scenario()), expected, strict=True)
                wrong_count = sum(np.abs(result.astype(int) - reference).max() > 1 for result, reference in pairs)
                rows.append({"scenario": scenario, "application stream": name, "wrong frames": wrong_count})
    print_markdown(f"{FRAME_COUNT} frames per scenario, against NumPy with a tolerance of 1/255", rows)
    if failures := {str(row["scenario"]) for row in rows if row["wrong frames"]}:
        raise SystemExit(f"frames differ from NumPy's by more than 1/255 in: {'; '.join(sorted(failures))}")


def _create_engine(on_gpu: bool) -> Engine:
    graph = EngineSignature(
        "", {"luma": [BATCH, 5, 5, TILE, TILE]}, {"luma_out": [BATCH, 5, 5, TILE * SCALE, TILE * SCALE]}
    )
    manifest = create_placeholder_manifest(find_model("l2fmamba_x4"), graph, "fp32", find_gpu() if on_gpu else None)
    return Engine.from_runner(manifest, UpsamplingRunner(manifest.recipe, graph, gpu_index=0), check_view_order=False)
