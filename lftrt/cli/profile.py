"""`lftrt profile`: measure a bundle's latency and memory, and write profile.json and profile.png."""

import itertools
import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from pathlib import Path

from runtime.io.atomic_write import OutputWriter

from ..inputs import list_bundle_files
from ..profiling import trtexec
from ..profiling.chart import draw_chart
from ..profiling.profiler import Profile, profile_bundle
from .arguments import add_bundle_argument, add_device_option, add_overwrite_option, parse_size
from .output import print_table

REPORT_FILE, CHART_FILE = "profile.json", "profile.png"
MAX_DURATION_SECONDS = 600
MAX_PRINTED_LAYERS, MAX_LAYER_NAME_LENGTH = 8, 90


def add_arguments(parser: ArgumentParser) -> None:
    add_bundle_argument(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="DIRECTORY", help="default: BUNDLE/profile")
    add("--frame", type=parse_size, metavar="N|HxW", help="view size in pixels (default: one tile)")
    add("--seconds", type=_parse_duration, default=3.0, help="duration of each measurement (default: 3)")
    add("--no-trtexec", action="store_true", help="use TensorRT's own profiler, even if trtexec is installed")
    add("--json", action="store_true", help="print JSON")
    add_overwrite_option(parser)
    add_device_option(parser)


def main(arguments: Namespace) -> int:
    output_directory = arguments.output or arguments.bundle / "profile"
    writer = OutputWriter(list_bundle_files(arguments.bundle), overwrite=arguments.overwrite)
    file_names = REPORT_FILE, CHART_FILE, *trtexec.EXPORT_FILES
    has_previous_report = _is_profile_report(output_directory / REPORT_FILE)
    generated_files = [output_directory / name for name in file_names] if has_previous_report else []
    writer.check_directory(output_directory, file_names, generated_files.__contains__)
    with writer.stage_output(output_directory, generated_files.__contains__) as staging_directory:
        staging_directory.mkdir()
        results = profile_bundle(
            arguments.bundle,
            staging_directory,
            frame_size=arguments.frame,
            duration_seconds=arguments.seconds,
            device=arguments.device,
            use_trtexec=not arguments.no_trtexec,
        )
        report_json = json.dumps(asdict(results), indent=2)
        (staging_directory / REPORT_FILE).write_text(report_json + "\n")
        draw_chart(results).save(staging_directory / CHART_FILE)
    if arguments.json:
        print(report_json)
    else:
        _print_tables(results)
        print(f"{output_directory / REPORT_FILE}\n{output_directory / CHART_FILE}")
    return 0


def _is_profile_report(path: Path) -> bool:
    """Return whether `lftrt profile` wrote `path`, in which case its other output files may be overwritten too."""
    try:
        return path.is_file() and {"stages_ms", "peak_memory", "tile_shape"} <= set(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return False


def _parse_duration(text: str) -> float:
    if not re.fullmatch(r"\d{0,3}\.?\d+", text) or float(text) > MAX_DURATION_SECONDS:
        raise ArgumentTypeError(f"expected a number of seconds from 0 to {MAX_DURATION_SECONDS}, got '{text}'")
    return float(text)


def _print_tables(results: Profile) -> None:
    network, memory = results.network, results.peak_memory
    fallback_reason = f" ({network.why_not_trtexec})" if network.why_not_trtexec else ""
    gpu_memory = "" if memory.gpu_mb is None else f"{memory.gpu_mb:.0f} MB on the GPU, "
    summary = [
        ("engine", results.engine),
        ("profiler", network.profiler + fallback_reason),
        *(("command", command) for command in network.trtexec_commands),
        ("start", f"{results.load_ms:.0f} ms to load, {results.first_frame_ms:.1f} ms for the first frame"),
        ("peak memory", f"{gpu_memory}{memory.host_mb:.0f} MB on the host"),
    ]

    tile_shape, frame_shape = ("x".join(map(str, shape)) for shape in (results.tile_shape, results.frame_shape[:4]))
    timings = {
        f"network, {tile_shape}": network.latency,
        "  without a CUDA graph": network.without_cuda_graph,
        f"Engine, {frame_shape} RGB, host to host": results.frame,
    }
    latencies = [
        (name, f"{timing.median_ms:.3f}", f"{timing.p99_ms:.3f}", f"{1000 / timing.median_ms:.2f}", str(timing.runs))
        for name, timing in timings.items()
        if timing
    ]
    latencies.append(("engine.stream", "", "", f"{results.streamed_frames_per_second:.2f}", str(results.frame.runs)))

    total_ms = sum(results.stages_ms.values())
    stages = [(stage, f"{ms:.3f}", f"{ms / total_ms:.1%}") for stage, ms in results.stages_ms.items()]
    slowest_layers = itertools.islice(network.layers_ms.items(), MAX_PRINTED_LAYERS)
    layers = [(name[:MAX_LAYER_NAME_LENGTH], f"{ms:.3f}") for name, ms in slowest_layers]
    for table in (
        summary,
        [("", "median ms", "p99 ms", "per second", "runs"), *latencies],
        [("stage", "ms per frame", "share"), *stages],
        [("slowest layers", "ms, profiled"), *layers],
    ):
        print_table(table)
        print()
