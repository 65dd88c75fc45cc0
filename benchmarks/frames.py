"""Times RGB uint8 frames through `Engine`, `Engine.stream` and `lftrt run`, and checks outputs and peak memory."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lftrt.cli.arguments import parse_size
from lftrt.profiling.profiler import TimedEngine
from runtime import read_lightfield, write_lightfield
from runtime.image import upsample_bicubic

from .markdown import print_markdown

NOISE_SCALE = 4  # upsampling factor: PNG encoding time on white noise is not representative of photographs


def time_command(*arguments: object) -> float:
    """Run `lftrt` with `arguments`, and return its wall-clock seconds, including process startup."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "lftrt", *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def benchmark_frames(
    bundle: Path,
    sizes: list[tuple[int, int]],
    frame_count: int | None = None,
    seconds: float = 1.0,
    baseline_ms: float | None = None,
) -> None:
    """Print a row for each of `sizes`. `baseline_ms` is PyTorch's latency for one batch.

    `frame_count` frames are streamed: by default, as many as `Engine` processed in `seconds`.
    """
    with TimedEngine(bundle) as engine:
        frames = [_smooth_noise(engine.create_random_frame(size)) for size in sizes]
        start = time.perf_counter()
        engine(frames[0])
        first_seconds = time.perf_counter() - start
        rows = [_measure_frame(bundle, engine, frame, frame_count, seconds) for frame in frames]
        if baseline_ms:
            for row, frame in zip(rows, frames, strict=True):
                row["fastest baseline x batches, ms"] = f"{baseline_ms * engine.count_batches(frame):.1f}"
    title = f"Frames (engine load: {engine.load_ms / 1000:.2f} s; first frame: {first_seconds:.3f} s)"
    print_markdown(title, rows)


def _measure_frame(
    bundle: Path, engine: TimedEngine, frame: np.ndarray, frame_count: int | None, seconds: float
) -> dict[str, object]:
    result = engine(frame)
    latency = engine.measure_latency(frame, seconds, min_iterations=1)
    before_stream = engine.get_peak_memory()
    frame_rate, last_streamed = engine.measure_throughput(frame, frame_count or latency.runs)
    after_stream = engine.get_peak_memory()
    command_seconds, written = _time_run_command(bundle, frame, result.shape[:2])
    for interface, output in (("Engine.stream", last_streamed), ("lftrt run", written)):
        if (error := np.abs(output.astype(np.int16) - result).max()) > 1:
            raise SystemExit(f"`{interface}` differs from `Engine` by {error}/255 (maximum 1): the timings are invalid")
    return {
        "frame": "x".join(map(str, frame.shape[2:4])),
        "batches": engine.count_batches(frame),
        "Engine, ms": f"{latency.median_ms:.1f}",
        "outside the network, ms": f"{engine.measure_pre_post_processing(frame, seconds / 3).median_ms:.1f}",
        "streamed, frames/s": f"{frame_rate:.3g}",
        "lftrt run, s": f"{command_seconds:.2f}",
        "peak MB": f"{before_stream.gpu_mb or before_stream.host_mb:.0f}",
        "after the stream": f"{after_stream.gpu_mb or after_stream.host_mb:.0f}",
    }


def _smooth_noise(noise: np.ndarray) -> np.ndarray:
    height, width = noise.shape[2:4]
    coarse = np.moveaxis(noise[:, :, ::NOISE_SCALE, ::NOISE_SCALE], -1, 2).astype(np.float32)
    smooth = upsample_bicubic(coarse, NOISE_SCALE)[..., :height, :width]
    return np.moveaxis(smooth, 2, -1).clip(0, 255).astype(np.uint8, order="C")


def _time_run_command(bundle: Path, frame: np.ndarray, output_grid: tuple[int, int]) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "in")
        output = Path(directory, "out")
        write_lightfield(source, frame)
        skip_validation = ["--view-order", "keep", "--no-disparity-check"]  # the views are independent noise
        seconds = time_command("run", bundle, source, "-o", output, *skip_validation)
        return seconds, read_lightfield(output, views=output_grid)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frames", description=__doc__)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("sizes", type=parse_size, nargs="+", metavar="HxW")
    parser.add_argument("--frames", dest="frame_count", type=int, default=100, metavar="N", help="number to stream")
    benchmark_frames(**vars(parser.parse_args()))
