"""Terminal output, in which the control characters of users' file names and metadata are printed as text."""

import contextlib
import io
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

# C0 and C1 controls except tabs and line endings, and the bidirectional overrides that reorder a line.
CONTROL_PATTERN = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    return CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


class EscapingStream:
    """Wraps `stream`, and escapes the control characters that are written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escape_controls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


@contextlib.contextmanager
def configure_output() -> Iterator[None]:
    """Escape stdout, and send the log to stderr, escaped too. A progress bar must escape its own label."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for file names that are not UTF-8
    log = logging.getLogger("lftrt")
    previous_state = log.handlers, log.propagate, log.level
    log.handlers = [logging.StreamHandler()]
    log.handlers[0].setFormatter(EscapingFormatter())
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        with contextlib.redirect_stdout(EscapingStream(sys.stdout)):
            yield
    finally:
        log.handlers, log.propagate, level = previous_state
        log.setLevel(level)
