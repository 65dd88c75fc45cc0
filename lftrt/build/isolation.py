"""Runs a function in a subprocess, so that a crash inside a GPU library becomes an exception.

`multiprocessing` is unsuitable: a fork inherits a CUDA context that it cannot use, and a spawn runs the caller's main
script again.
"""

import pickle
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from runtime.errors import BackendError, LftrtError

Result = TypeVar("Result")

WORKER_SCRIPT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import run_worker; run_worker(sys.argv[1])"
CALL_FILE, RESULT_FILE = "call", "result"
LOGGED_ERROR_PATTERN = re.compile(r"\[E\] *(.{1,300})")  # the log format of TensorRT and Polygraphy


def run_in_subprocess(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` with `arguments` in a subprocess, whose output goes to stderr.

    `function`, `arguments` and the result must be picklable.
    """
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, CALL_FILE).write_bytes(pickle.dumps((function, arguments)))
        status, first_error = _run_command([sys.executable, "-u", "-c", WORKER_SCRIPT, directory, *sys.path])
        result_file = Path(directory, RESULT_FILE)
        # A library may also crash at process exit, after the result is complete.
        result = pickle.loads(result_file.read_bytes()) if result_file.exists() else _create_exit_error(status)
    if isinstance(result, BackendError) and first_error:
        raise BackendError(f"{result} (first logged: {first_error})")
    if isinstance(result, Exception):
        raise result
    return result


def run_worker(directory: str) -> None:
    """Execute the call that is pickled in `directory`, and write its result or exception there atomically."""
    function, arguments = pickle.loads(Path(directory, CALL_FILE).read_bytes())
    try:
        result = function(*arguments)
    except (LftrtError, OSError) as error:
        result = error
    except Exception as error:  # the parent may be unable to import the exception types of CUDA and other libraries
        traceback.print_exc()
        result = BackendError(f"{type(error).__name__}: {error}")
    temporary_file = Path(directory, f"{RESULT_FILE}.part")
    temporary_file.write_bytes(pickle.dumps(result))
    temporary_file.rename(Path(directory, RESULT_FILE))


def _run_command(command: list[str]) -> tuple[int, str | None]:
    """Run `command`, and return its exit status and the first error that it logged."""
    first_error = None
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                sys.stderr.write(line)
                if first_error is None and (match := LOGGED_ERROR_PATTERN.search(line)):
                    first_error = match[1].strip()
            return process.wait(), first_error
        finally:
            process.kill()  # in case this process was interrupted


def _create_exit_error(status: int) -> BackendError:
    if status == -signal.SIGKILL:
        return BackendError("the build was killed with SIGKILL, most likely because it ran out of memory")
    if status < 0:
        return BackendError(f"the build crashed with {signal.Signals(-status).name}")
    return BackendError(f"the build exited with status {status} before returning a result")
