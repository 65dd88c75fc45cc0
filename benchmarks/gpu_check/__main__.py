"""Checks and times all that needs a GPU, and writes one report."""

import argparse
import contextlib
import importlib
import sys
import tempfile
import time
from pathlib import Path

from runtime.gpu import find_gpu

from . import plan
from .check import Setting
from .child import Child
from .report import Report

REPORT = Path("build/gpu-check.md")
REHEARSAL_PATIENCE = 20  # a CPU does the GPU's work


def run(stages: list[plan.Stage], report_path: Path, patience: float, is_rehearsal: bool) -> Report:
    report = Report(report_path, [check.name for stage in stages for check in stage.checks], is_rehearsal)
    deadline = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as on_interruption:
        setting = Setting(Path(folder), is_rehearsal)
        for stage in stages:
            deadline += stage.seconds * patience
            children = [Child(check, setting) for check in stage.checks]
            for child in children:
                on_interruption.callback(child.stop)
            for child in children:
                outcome = child.outcome(deadline)
                report.add(child.check.name, outcome)
                reason = f" ({outcome.reason})" if outcome.reason else ""
                print(f"{child.check.name}: {outcome.verdict}{reason}", flush=True)
    return report


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--gpu", choices=("real", "software"), default="real", help="software is a rehearsal")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits, which suit an H100")
    parser.add_argument(
        "--only", metavar="WORD", help="run the checks that have this in their name; `frame` adds its own"
    )
    options = parser.parse_args(arguments)

    is_rehearsal = options.gpu == "software"
    if not is_rehearsal and find_gpu() is None:
        parser.error("no NVIDIA GPU was found; `make gpu-check GPU=software` rehearses without one")
    stages = plan.stages(is_rehearsal)
    if options.only:
        stages = plan.only(stages + (plan.on_request() if options.only == "frame" else []), options.only)
        if len(stages) == 1:
            parser.error(f"no check has '{options.only}' in its name")

    with contextlib.ExitStack() as stack:
        if is_rehearsal:
            software_gpu = importlib.import_module("tests.support.software_gpu")
            if not software_gpu.is_available():
                parser.error("the software GPU needs CuPy 14.3 or later; `make test` installs it")
            stack.enter_context(software_gpu.plugged_in())
        patience = options.patience * (REHEARSAL_PATIENCE if is_rehearsal else 1)
        report = run(stages, REPORT, patience, is_rehearsal)
    print(f"The report is {REPORT}")
    return int(report.has_failures)


if __name__ == "__main__":
    sys.exit(main())
