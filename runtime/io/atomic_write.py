"""Atomic output: every file is written in a hidden staging directory, then renamed to its destination.

`OutputWriter` guarantees that:

1. An output never overwrites an input, through any symbolic or hard link.
2. Only files that lftrt generated are replaced without `overwrite`, and no other file is ever removed.
3. Any other file is replaced only with `overwrite`, and only by a file of the same name.
"""

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError

STAGING_PREFIX = ".lftrt-"
NO_SPACE_REASONS = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is exceeded",
    errno.EFBIG: "the file size limit is exceeded",
}

OwnershipTest = Callable[[Path], bool]  # whether an existing file is an earlier output of the kind being written
Move = tuple[Path, Path]  # source, target


def is_never_owned(path: Path) -> bool:
    return False


@dataclass(frozen=True)
class FileMarker:
    """Text near the start of a file that identifies it as one `kind` of lftrt output."""

    kind: str

    @property
    def text(self) -> str:
        return f"lftrt wrote this {self.kind}"  # stored in users' files: do not reword

    def is_in(self, path: Path) -> bool:
        with path.open("rb") as file:
            return self.text.encode() in file.read(4096)


class OutputFile(io.BufferedRandom):
    """A new file on which every incomplete write raises.

    It hides its descriptor, to which Pillow and NumPy would write directly, without noticing a short write.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(os.fspath(path), "w+"))

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


class OutputWriter:
    """Validates and stages outputs. A directory in `inputs` protects itself and the files directly in it."""

    def __init__(self, inputs: Iterable[Path] = (), *, overwrite: bool = False) -> None:
        self.overwrite = overwrite
        self._inputs: dict[tuple[int, int], Path] = {}
        self._cleaned_directories: set[Path] = set()
        for source in inputs:
            files = [path for path in source.iterdir() if path.is_file()] if source.is_dir() else []
            self._inputs |= {_get_file_id(path): path for path in (source, *files) if path.exists()}

    def check_file(self, file: Path, is_owned: OwnershipTest = is_never_owned) -> None:
        """Raise if `file` may not be written. Call this before the computation, to fail early."""
        if (mode := self._get_file_mode(file)) is None:
            return
        if not stat.S_ISREG(mode):
            raise InputError(f"{file} exists, and is not a regular file; choose another output")
        if not (self.overwrite or is_owned(file)):
            raise InputError(f"{file} exists; choose another output, or add --overwrite")

    def check_directory(
        self, directory: Path, names: Iterable[str] = (), is_owned: OwnershipTest = is_never_owned
    ) -> None:
        """Raise if files with these `names` may not be written in `directory`."""
        if (mode := self._get_file_mode(directory)) is None:
            return
        if not stat.S_ISDIR(mode):
            raise InputError(f"{directory} is a file, but this output is a directory; choose another output")
        for name in names:
            self.check_file(directory / name, is_owned)

    @contextlib.contextmanager
    def stage_output(
        self, destination: Path, is_owned: OwnershipTest = is_never_owned, remove_stale: bool = True
    ) -> Iterator[Path]:
        """Yield a path at which to create a file or directory. On success, validate it and move it to `destination`.

        An existing directory is merged file by file, recursively. Its other files are removed only if `is_owned`
        and `remove_stale`.
        """
        self._get_file_mode(destination)
        target = destination.resolve()
        # An existing directory may be a mount point or a shell's working directory, so it is never replaced.
        parent = target if target.is_dir() else target.parent
        if parent not in self._cleaned_directories:  # once, since it lists `parent`, which may hold a long sequence
            self._cleaned_directories.add(parent)
            _remove_abandoned_staging_directories(parent)
        with explain_full_disk(destination), _create_staging_directory(parent) as staging_directory:
            staged_path = staging_directory / "new" / target.name
            yield staged_path
            if staged_path.is_dir():
                directory = destination if target.exists() else target
                removed, moves = self._plan_merge(staged_path, directory, is_owned, remove_stale)
                backups = [(path, staging_directory / "old" / str(index)) for index, path in enumerate(removed)]
                _move_with_rollback(backups + moves)
            else:
                self.check_file(destination, is_owned)
                staged_path.replace(target)

    @contextlib.contextmanager
    def lock_output(self, output: Path, create_directory: bool = False) -> Iterator[None]:
        """Hold an exclusive lock on `output`, or raise if another run holds it.

        The lock file is in `output` if that is a directory, or becomes one with `create_directory`, and else beside it.
        """
        self._get_file_mode(output)
        target = output.resolve()
        directory = target if target.is_dir() or (create_directory and not target.exists()) else target.parent
        name_hash = hashlib.sha256(os.fsencode(target.relative_to(directory))).hexdigest()[:16]
        path = directory / f"{STAGING_PREFIX}{name_hash}.lock"
        with contextlib.ExitStack() as stack:
            for missing in reversed([parent for parent in path.parents if not parent.exists()]):
                stack.callback(_remove_if_empty, missing)
            while True:
                with explain_full_disk(output):
                    directory.mkdir(parents=True, exist_ok=True)
                    lock = stack.enter_context(path.open("a"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(
                        f"another run is writing {output}; wait for it, or choose another output"
                    ) from None
                with contextlib.suppress(FileNotFoundError):  # the previous holder may have removed the opened file
                    if os.path.samestat(os.fstat(lock.fileno()), path.stat()):
                        break
            stack.callback(path.unlink, missing_ok=True)
            yield

    def _plan_merge(
        self, source: Path, directory: Path, is_owned: OwnershipTest, remove_stale: bool
    ) -> tuple[list[Path], list[Move]]:
        """Return the files to remove from `directory`, and the moves that then merge `source` into it."""
        self.check_directory(directory)
        if not directory.exists():
            return [], [(source, directory)]
        stale = [path for path in directory.iterdir() if path.is_file() and not (source / path.name).exists()]
        removed = [path for path in stale if remove_stale and is_owned(path)]
        for path in removed:
            self.check_file(path, is_owned)
        moves = []
        for path in sorted(source.iterdir()):
            target = directory / path.name
            if path.is_dir():
                nested_removed, nested_moves = self._plan_merge(path, target, is_owned, remove_stale)
                removed += nested_removed
                moves += nested_moves
                continue
            self.check_file(target, is_owned)
            if target.exists():
                removed.append(target)
            moves.append((path, target))
        return removed, moves

    def _get_file_mode(self, output: Path) -> int | None:
        """Return the `st_mode` of `output`, or None if it is absent. Raise if it is an input or cannot be resolved."""
        try:
            mode = output.stat().st_mode
        except FileNotFoundError:
            return None
        except OSError as error:
            reason = "symbolic link loop" if error.errno == errno.ELOOP else error.strerror
            raise InputError(f"{output} cannot be written ({reason}); choose another output") from error
        if source := self._inputs.get(_get_file_id(output)):
            raise InputError(f"writing {output} would overwrite an input, {source}; choose another output")
        return mode


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return the device and inode of `path`, which all links to a file share."""
    status = path.stat()
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def explain_full_disk(output: Path) -> Iterator[None]:
    """Reword an `OSError` for lack of space, so that it names `output` and not a staging file."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SPACE_REASONS:
            raise
        message = f"{NO_SPACE_REASONS[error.errno]}, so {output} was not written; free space, and run the command again"
        raise OSError(error.errno, message) from error


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()


def _remove_abandoned_staging_directories(parent: Path) -> None:
    for other in parent.glob(f"{STAGING_PREFIX}*/new"):
        with contextlib.suppress(OSError), _lock_directory(other.parent):  # fails while its owner is running
            shutil.rmtree(other.parent)


@contextlib.contextmanager
def _create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent` with an empty `new` and `old`."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent) as name, _lock_directory(Path(name)):
        Path(name, "new").mkdir()
        Path(name, "old").mkdir()
        yield Path(name)


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    with (directory / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _move_with_rollback(moves: Iterable[Move]) -> None:
    """Apply all `moves`. If one fails or is interrupted, revert the earlier ones."""
    with contextlib.ExitStack() as rollback:
        for source, target in moves:
            rollback.callback(source.rename(target).rename, source)
        rollback.pop_all()
