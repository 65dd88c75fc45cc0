import os
import signal

import pytest

from lftrt.build.isolation import run_in_subprocess
from runtime import BackendError, InputError


def test_subprocess_returns_result():
    assert run_in_subprocess(os.getppid) == os.getpid()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((signal.raise_signal, signal.SIGSEGV), "crashed with SIGSEGV"),
        ((signal.raise_signal, signal.SIGKILL), "SIGKILL.*out of memory"),
        ((os._exit, 0), "exited with status 0"),
        ((int, "fp8"), "ValueError: invalid literal .* 'fp8'"),
    ],
)
def test_subprocess_failure_raises_backend_error(call, message):
    with pytest.raises(BackendError, match=message):
        run_in_subprocess(*call)


def test_subprocess_preserves_error_type_and_logs_to_stderr(capsys):
    with pytest.raises(InputError, match="invalid input"):
        run_in_subprocess(exec, "import runtime; print('a log line'); raise runtime.InputError('invalid input')", {})
    assert capsys.readouterr() == ("", "a log line\n")
