"""Runs all checks and timings that need a GPU, and writes one report."""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from runtime.gpu import find_gpu

from .check import CheckContext
from .process import CheckProcess
from .report import Report
from .stages import Stage, filter_stages, list_default_stages, list_frame_stages

REPORT_PATH = Path("build/gpu-check.md")
DRY_RUN_TIMEOUT_SCALE = 20  # the software GPU runs on the CPU


def run_stages(stages: list[Stage], report_path: Path, timeout_scale: float, is_dry_run: bool) -> Report:
    """Run `stages` in order, with their timeouts multiplied by `timeout_scale`, and write `report_path`."""
    report = Report(report_path, [check.name for stage in stages for check in stage.checks], is_dry_run)
    deadline = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as cleanup:
        context = CheckContext(Path(directory), is_dry_run)
        for stage in stages:
            deadline += stage.timeout_seconds * timeout_scale
            processes = [CheckProcess(check, context) for check in stage.checks]
            for process in processes:
                cleanup.callback(process.kill)
            for process in processes:
                result = process.wait_for_result(deadline)
                report.add_result(process.check.name, result)
                reason = f" ({result.reason})" if result.reason else ""
                print(f"{process.check.name}: {result.status}{reason}", flush=True)
    return report


def main(arguments: list[str] | None = None, dry_run_stages: Sequence[Stage] = ()) -> int:
    """Return 1 if a check failed. A caller that has enabled the software GPU passes its extra `dry_run_stages`."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--gpu", choices=("real", "software"), default="real", help="software is a dry run")
    parser.add_argument(
        "--patience", dest="timeout_scale", type=float, default=1, help="multiplies the timeouts, which suit an H100"
    )
    parser.add_argument("--only", metavar="WORD", help="run the checks whose name contains WORD; `frame` adds its own")
    options = parser.parse_args(arguments)

    is_dry_run = bool(dry_run_stages)
    if not is_dry_run and options.gpu == "software":
        parser.error("--gpu software needs the software GPU, which `make gpu-check GPU=software` enables")
    if not is_dry_run and find_gpu() is None:
        parser.error("no NVIDIA GPU was found; `make gpu-check GPU=software` is a dry run without one")
    stages = list_default_stages(dry_run_stages)
    if options.only:
        stages = filter_stages(stages + (list_frame_stages() if options.only == "frame" else []), options.only)
        if len(stages) == 1:
            parser.error(f"--only: no check has '{options.only}' in its name")

    timeout_scale = options.timeout_scale * (DRY_RUN_TIMEOUT_SCALE if is_dry_run else 1)
    report = run_stages(stages, REPORT_PATH, timeout_scale, is_dry_run)
    print(f"The report is {REPORT_PATH}")
    return int(report.has_failures)
