"""The hidden journal of a sequence's output: what each file was computed from, and which run wrote each frame.

Each line is a `JournalEntry`, or else maps the names of frames to the ID of their run. Later lines take precedence.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.errors import InputError
from runtime.io.atomic_write import OutputWriter, explain_full_disk

JOURNAL_FILE = ".lftrt_take.jsonl"
RUN_IDS_KEY = "run_ids"
OUTDATED = "outdated"  # the run ID of a frame that a run has yet to replace


@dataclass(frozen=True)
class JournalEntry:
    """The field names are the JSON keys, and paths are relative to the journal's directory."""

    output: str  # a file or a directory
    digest: str  # of the configuration and the inputs' content
    files: dict[str, list[int]]  # the size and mtime of each file when it was written


class Journal:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / JOURNAL_FILE
        self._entries: dict[tuple[str, str], JournalEntry] = {}  # keyed by the output, and its files' suffix
        self._run_ids: dict[str, str] = {}
        self._run_id = uuid.uuid4().hex[:8]
        self._owned_files: set[str] = set()
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):  # a killed process may leave a truncated line
                self._apply_record(json.loads(line))

    def list_outputs(self) -> set[Path]:
        """Return the existing outputs in the journal's directory that have an entry."""
        return {output for output, _ in self._list_entries() if output.exists()}

    def is_owned(self, path: Path) -> bool:
        """Return whether an earlier run of the same command wrote `path`, which may thus be replaced."""
        return os.path.normpath(path) in self._owned_files

    def find_complete_outputs(
        self, outputs: Collection[Path], get_versions: Callable[[Path], Mapping[str, str]], output_writer: OutputWriter
    ) -> dict[Path, str]:
        """Return the result version of each unmodified one of `outputs`, which `get_versions` gives for its digest.

        Raise if the others may not be written. Without --overwrite, also raise if there is any other command's output.
        """
        output_writer.check_directory(self._directory, [JOURNAL_FILE], lambda path: True)
        complete = {}
        for output, entry in self._list_entries():
            if not (unmodified := self._list_unmodified_files(entry)):
                continue
            if output in outputs and (version := get_versions(output).get(entry.digest)):
                self._owned_files.update(unmodified)
                if len(unmodified) == len(entry.files):
                    complete[output] = version
            elif not output_writer.overwrite:
                raise InputError(
                    f"{output} was computed from another input, bundle or options; "
                    "choose another output, or add --overwrite"
                )
        for output in set(outputs).difference(complete):
            for path in output.iterdir() if output.is_dir() else [output]:
                if not path.is_dir():
                    output_writer.check_file(path, self.is_owned)
        # The outputs outside the directory are final ones, which an interrupted run assembled from those in it.
        for entry in self._entries.values():
            if entry.output.startswith(os.pardir):
                self._owned_files.update(self._list_unmodified_files(entry))
        return complete

    def start_run(self, is_complete_by_frame: Mapping[Path, bool]) -> None:
        """Record that these frames now form the sequence, and which existing ones are outdated until replaced."""
        run_ids = {
            frame.name: self._run_id if is_complete or not frame.exists() else OUTDATED
            for frame, is_complete in is_complete_by_frame.items()
        }
        if not (all(is_complete_by_frame.values()) and self._have_one_run(run_ids)):
            self._append_record({RUN_IDS_KEY: run_ids})

    @contextlib.contextmanager
    def stage_output(self, output: Path, output_writer: OutputWriter, get_digest: Callable[[], str]) -> Iterator[Path]:
        """Stage `output`, record it with the result of `get_digest`, and then publish it. No other file is removed."""
        with output_writer.stage_output(output, self.is_owned, remove_stale=False) as staged_path:
            yield staged_path
            self.record_output(output, staged_path, get_digest())
        if output.parent == self._directory and self._run_ids.get(output.name) == OUTDATED:
            self._append_record({RUN_IDS_KEY: {output.name: self._run_id}})

    def record_output(self, output: Path, staged_path: Path, digest: str) -> None:
        """Append an entry for `output`. Call this before `staged_path` is moved, so that no output lacks an entry."""
        name = os.path.relpath(output, self._directory)
        paths = (
            {f"{name}/{path.name}": path for path in staged_path.iterdir()}
            if staged_path.is_dir()
            else {name: staged_path}
        )
        files = {file_name: _get_size_and_mtime(path) for file_name, path in paths.items()}
        self._append_record(vars(JournalEntry(output=name, digest=digest, files=files)))

    def check_one_run(self, frame_names: list[str]) -> None:
        """Raise if the frames in the journal's directory with these names are the results of different runs."""
        if not self._have_one_run(frame_names):
            run_ids = [self._run_ids.get(name) for name in frame_names]
            other = next(
                (name for name, run_id in zip(frame_names, run_ids, strict=True) if run_id != run_ids[0]), None
            )
            raise InputError(
                f"{self._directory} has frames from different runs, like {frame_names[0]} and "
                f"{other or frame_names[-1]}; finish the last run, or remove the frames that do not belong. "
                f"If they are one sequence, remove {self._path}"
            )

    def _have_one_run(self, frame_names: Collection[str]) -> bool:
        run_ids = {self._run_ids.get(name) for name in frame_names}
        return len(run_ids) == 1 and OUTDATED not in run_ids

    def _apply_record(self, record: Any) -> None:
        if RUN_IDS_KEY in record:
            self._run_ids.update(record[RUN_IDS_KEY])
        else:
            entry = JournalEntry(**record)
            self._entries[entry.output, Path(next(iter(entry.files), "")).suffix] = entry

    def _append_record(self, record: dict[str, Any]) -> None:
        with explain_full_disk(self._path), self._path.open("a") as file:
            file.write("\n" + json.dumps(record))
        if RUN_IDS_KEY in record:  # new entries are not kept, so that memory does not grow with the sequence
            self._apply_record(record)

    def _list_entries(self) -> list[tuple[Path, JournalEntry]]:
        entries = (entry for entry in self._entries.values() if not entry.output.startswith(os.pardir))
        return [(self._directory / entry.output, entry) for entry in entries]

    def _list_unmodified_files(self, entry: JournalEntry) -> list[str]:
        expected = {Path(os.path.normpath(self._directory / name)): status for name, status in entry.files.items()}
        return [
            str(path) for path, status in expected.items() if path.is_file() and _get_size_and_mtime(path) == status
        ]


def _get_size_and_mtime(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
