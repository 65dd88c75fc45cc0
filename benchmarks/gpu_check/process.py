"""Runs one check in a subprocess, whose entry point is this module."""

import importlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .check import SKIPPED_EXIT_CODE, Check, CheckContext, CheckSkipped

PASSED, SKIPPED, FAILED = "passed", "skipped", "FAILED"


@dataclass(frozen=True)
class CheckResult:
    status: str
    reason: str = ""
    stdout: str = ""
    stderr: str = ""


class CheckProcess:
    def __init__(self, check: Check, context: CheckContext) -> None:
        self.check = check
        self._stdout_path = context.directory / f"{check.name}.out"
        self._stderr_path = context.directory / f"{check.name}.err"
        arguments = [str(context.directory), str(context.is_dry_run), check.function, *check.arguments]
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", __name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,  # so that `kill` also reaches the compilers that it starts
            )

    def wait_for_result(self, deadline: float) -> CheckResult:
        """Wait for the process, and kill it at `deadline`, a value of `time.monotonic`."""
        try:
            exit_code = self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            exit_code = None
        self.kill()
        stdout = self._stdout_path.read_text(errors="replace").strip()
        stderr = self._stderr_path.read_text(errors="replace").strip()
        last_error = stderr.rpartition("\n")[2]
        if exit_code == 0:
            return CheckResult(PASSED, "", stdout, stderr)
        if exit_code == SKIPPED_EXIT_CODE:
            return CheckResult(SKIPPED, last_error, stdout)
        if exit_code is None:
            return CheckResult(FAILED, "timed out; on a slower machine, raise PATIENCE", stdout, stderr)
        if exit_code < 0:
            return CheckResult(FAILED, f"terminated by {signal.Signals(-exit_code).name}", stdout, stderr)
        return CheckResult(FAILED, last_error, stdout, stderr)

    def kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _run_check(directory: str, is_dry_run: str, function_path: str, *arguments: str) -> None:
    module_name, _, function_name = function_path.rpartition(".")
    function = getattr(importlib.import_module(module_name, __package__), function_name)
    try:
        function(CheckContext(Path(directory), is_dry_run == "True"), *arguments)
    except CheckSkipped as reason:
        print(reason, file=sys.stderr)
        sys.exit(SKIPPED_EXIT_CODE)


if __name__ == "__main__":
    _run_check(*sys.argv[1:])
