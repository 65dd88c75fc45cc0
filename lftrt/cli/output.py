"""Command output: the summaries of a build and an export, and the reports of `evaluate` and `parity`."""

import json
import logging
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from calibration import record
from calibration.record import Calibration
from export import gpus, parity
from export.builders import BUILDERS
from export.builders.base import BuildStrategy
from export.graph_files import NATIVE_GRAPH, STANDARD_GRAPH
from plugins.adapter.compiled_kernel import DEFAULT_CONFIG
from runtime.backends import get_runner_class
from runtime.io.atomic_write import OutputWriter
from runtime.manifest import EXPORT_FILE, EngineSignature, Manifest, describe_weights
from runtime.tiling.plan import Tiling

from ..build import demo, tool_commands
from ..build.config import ExportManifest
from ..build.fallback import format_reasons
from ..build.tile_cost import compute_overhead
from ..build.workflows import load_bundle_calibration
from ..evaluation.report import Report
from ..inputs import list_bundle_files, list_scene_files
from .arguments import add_overwrite_option

log = logging.getLogger("lftrt")

MIN_INT8_SPEEDUP = 1.03

Row = tuple[str, str]


def print_table(rows: Collection[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_build_summary(bundle: Path, manifest: Manifest, frame_size: Sequence[int] | None = None) -> None:
    config = manifest.recipe
    calibration = load_bundle_calibration(bundle, manifest)
    precision = _describe_precision(config.precision, calibration)
    if config.gpu is None and calibration and not calibration.source.for_cpu:
        precision += "; a CPU does the arithmetic in fp32, and gains no speed"
    tile = "x".join(map(str, manifest.graph.inputs["luma"][1:]))
    latency = f"{manifest.latency_ms / config.batch:.2f} ms per {tile} tile, at batch {config.batch}"
    executable = tool_commands.find_executable("lftrt").removeprefix(f"{Path.cwd()}/")
    run_command = [executable, "run", str(bundle), str(bundle / demo.VIEWS_DIRECTORY), "-o", str(bundle / "demo_out")]
    rows = [
        ("bundle", f"{bundle} ({config.model})"),
        ("weights", manifest.weights_description),
        *_describe_strategy(manifest),
        *_describe_gpu_mismatch(bundle, manifest),
        ("precision", precision),
        *_describe_frame_tiling(Tiling.from_manifest(manifest), config.batch, frame_size),
        ("parity", parity.format_parity(manifest.parity, config.precision)),
        ("latency", latency + _format_int8_speedup(manifest)),
        ("image", str(bundle / demo.IMAGE_FILE)),
        *_describe_check_commands(bundle, manifest),
        *_describe_trtexec_build(bundle, manifest.graph, manifest.sha256),
        ("next", shlex.join(run_command)),
    ]
    print_table(rows)


def print_export_summary(bundle: Path, export: ExportManifest) -> None:
    config, signature = export.specification, export.get_signature()
    calibration = Calibration.read(bundle / record.FILE_NAME) if config.calibration_sha256 else None
    tiling = Tiling(config.tile, signature.geometry.scale, export.overlap, export.margin)
    name = f"./{bundle.name}" if bundle.name.startswith("-") else bundle.name
    rows = [
        ("export", f"{bundle} ({config.model})"),
        ("weights", describe_weights(export.weights_name)),
        ("target", f"{config.backend} on {config.gpu or 'the CPU; --gpu names a GPU'}"),
        ("precision", _describe_precision(config.precision, calibration)),
        *_describe_frame_tiling(tiling, config.batch, config.frame.size if config.frame else None),
        ("graphs", ", ".join(file for file in config.graph_files if file in export.sha256)),
        ("check", tool_commands.format_onnx_check(bundle, export.outputs, config.precision)),
        *_describe_trtexec_build(bundle, signature, export.sha256),
        ("next", f"copy the directory to the target, and there run {shlex.join(['lftrt', 'rebuild', name])}"),
    ]
    print_table(rows)


def _describe_precision(precision: str, calibration: Calibration | None) -> str:
    if calibration and calibration.layers:
        precision += f" for {calibration.int8_mac_fraction:.0%} of the multiply-adds, with {calibration.score}"
    if calibration and calibration.fp32_stages:
        precision += f"; {', '.join(calibration.fp32_stages)} kept in fp32"
    return precision


def _describe_strategy(manifest: Manifest) -> list[Row]:
    """Return rows for the build strategy of `manifest`, its fallbacks, autotuning and CUDA graph capture."""
    config, fallbacks = manifest.recipe, manifest.steps_down
    backend = config.platform
    if len(BUILDERS[config.backend].strategies) > 1:
        backend += f", with --plugins {config.plugins}"
    reasons = {fallback.reason for fallback in fallbacks}
    if len(reasons) == 1 and not any(fallback.was_tried for fallback in fallbacks):
        rows = [("backend", f"{backend}, because {reasons.pop()}")]
    else:
        lines = format_reasons(
            (BuildStrategy(fallback.backend, fallback.plugins), fallback.reason) for fallback in fallbacks
        )
        rows = [("backend", backend), *(("stepped down", f"from {line}") for line in lines)]
    if launch_configs := manifest.launch_shapes.values():
        tuned = sum(name != DEFAULT_CONFIG for name in launch_configs)
        rows.append(("tuning", f"{tuned} of {len(launch_configs)} kernels are faster here in another launch shape"))
    if manifest.capture_failure:
        rows.append(("CUDA graph", f"none, which is slower: {manifest.capture_failure}"))
    return rows


def _describe_gpu_mismatch(bundle: Path, manifest: Manifest) -> list[Row]:
    """Return a row if the export's default batch and scan chunks were sized for another SM count."""
    gpu = manifest.recipe.gpu
    export_gpu = ExportManifest.read(bundle).specification.gpu if EXPORT_FILE in manifest.sha256 else None
    if not (gpu and export_gpu) or gpu.multiprocessors == export_gpu.multiprocessors:
        return []
    hint = f"for full speed, export with --gpu {gpus.format_gpu_option(gpu)}"
    return [("exported for", f"{export_gpu}, and this GPU has {gpu.multiprocessors}, which may be slower; {hint}")]


def _describe_trtexec_build(bundle: Path, signature: EngineSignature, files: Collection[str]) -> list[Row]:
    return [("trtexec", tool_commands.format_trtexec_build(bundle, signature))] if NATIVE_GRAPH in files else []


def _describe_frame_tiling(tiling: Tiling, batch: int, frame_size: Sequence[int] | None) -> list[Row]:
    if frame_size is None:
        return []
    frame, tile = ("x".join(map(str, size)) for size in (frame_size, tiling.tile))
    tile_count, overhead = tiling.count_tiles(frame_size), compute_overhead(tiling, batch, frame_size)
    return [("frame", f"{frame} as {tile_count} x {tile} at batch {batch}: {overhead:.2f} times its pixels")]


def _describe_check_commands(bundle: Path, manifest: Manifest) -> list[Row]:
    config, signature = manifest.recipe, manifest.graph
    if get_runner_class(config.backend).get_trtexec_incompatibility(config) is None:
        return [
            ("check", tool_commands.format_plan_check(bundle, signature, config)),
            ("time", tool_commands.format_trtexec_run(bundle, signature, config)),
        ]
    if signature.file == STANDARD_GRAPH:
        return [("check", tool_commands.format_onnx_check(bundle, signature.outputs, config.precision))]
    return []


def _format_int8_speedup(manifest: Manifest) -> str:
    if manifest.fp16_latency_ms is None:
        return ""
    speedup = manifest.fp16_latency_ms / manifest.latency_ms
    warning = ": INT8 gained nothing here" if speedup < MIN_INT8_SPEEDUP else ""
    return f"; {speedup:.2f}x the speed of FP16{warning}"


def add_report_options(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report")
    add_overwrite_option(parser)


class ResultReporter:
    """Prints a command's results as a table or as JSON, and optionally writes them as HTML."""

    def __init__(self, arguments: Namespace, scenes: Sequence[Path], *, title: str, expected_name: str) -> None:
        """Raise before any work if `arguments.html` may not be written."""
        self._bundle = arguments.bundle
        self._prints_json = arguments.json
        self.manifest = manifest = Manifest.read(self._bundle)
        config = manifest.recipe
        description = f"{config.model} on {config.library} in {config.precision}, with {manifest.weights_description}"
        self.html_report = None
        if arguments.html:
            writer = OutputWriter(
                [*list_scene_files(scenes), *list_bundle_files(self._bundle)], overwrite=arguments.overwrite
            )
            self.html_report = Report(
                arguments.html, writer, title=title, subtitle=description, expected_name=expected_name
            )
        log.info("%s", description)

    def write_results(self, table: list[list[str]], metrics: dict[str, Any]) -> None:
        if self._prints_json:
            print(json.dumps(metrics, indent=2))
        else:
            print_table(table)
        if self.html_report:
            self.html_report.write(table, load_bundle_calibration(self._bundle, self.manifest))
