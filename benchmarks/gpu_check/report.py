"""The Markdown report. It is rewritten atomically after each check, so an interrupted run still leaves one."""

from pathlib import Path

from runtime.io.atomic_write import FileMarker, OutputWriter

from ..markdown import format_markdown_table
from .process import FAILED, CheckResult

SIGNATURE = FileMarker("GPU check")
STDERR_LINE_COUNT = 40
DRY_RUN_NOTICE = "**This is a dry run on the software GPU, which is neither a GPU nor TensorRT. It has no timings.**"


class Report:
    def __init__(self, path: Path, check_names: list[str], is_dry_run: bool) -> None:
        self._path = path
        self._results = dict.fromkeys(check_names, CheckResult("not run"))
        self._notices = [DRY_RUN_NOTICE] if is_dry_run else []
        self._write_file()

    @property
    def has_failures(self) -> bool:
        return any(result.status == FAILED for result in self._results.values())

    def add_result(self, name: str, result: CheckResult) -> None:
        self._results[name] = result
        self._write_file()

    def _write_file(self) -> None:
        rows = [{"check": name, "result": item.status, "reason": item.reason} for name, item in self._results.items()]
        parts = [f"<!-- {SIGNATURE.text} -->", "# lftrt's GPU check", *self._notices, format_markdown_table(rows)]
        for name, result in self._results.items():
            if result.stdout or result.stderr:
                parts += [f"## {name}", result.stdout]
            if result.stderr:
                last_lines = result.stderr.splitlines()[-STDERR_LINE_COUNT:]
                parts += ["End of standard error:", "\n".join(f"    {line}" for line in last_lines)]
        with OutputWriter().stage_output(self._path, SIGNATURE.is_in) as temporary_path:
            temporary_path.write_text("\n\n".join(filter(None, parts)) + "\n")
