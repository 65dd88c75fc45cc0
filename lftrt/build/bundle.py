"""The state of a bundle directory before a build: its manifests, and the files that the build may replace."""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from calibration import record
from calibration.record import Calibration
from export.builders import BUILDERS
from runtime.backends.tensorrt import PLUGIN_LIBRARY_FILE, PLUGINS_FILE
from runtime.errors import BundleError, InputError
from runtime.io.atomic_write import OutputWriter
from runtime.manifest import EXPORT_FILE, MANIFEST_FILE, WEIGHTS_FILE, Manifest, has_sha256

from . import demo
from .config import TIMING_CACHE_FILE, ExportManifest, StagedExport

Record = TypeVar("Record")

# A checksum mismatch in these files may be a user's edit. In any other file it is corruption.
USER_EDITABLE_PREFIXES = (WEIGHTS_FILE, record.FILE_NAME, demo.VIEWS_DIRECTORY)


class StoredBundle:
    """A bundle directory. `manifest` and `export` are None if missing or corrupt; format 1 has no export."""

    def __init__(self, directory: Path, overwrite: bool = False, inputs: Iterable[Path] = ()) -> None:
        """Protect `inputs`, the files that the build reads, except for the bundle's own weights and calibration."""
        self.directory = directory
        self.manifest = _try_read(Manifest.read, directory, MANIFEST_FILE)
        self.export = _try_read(ExportManifest.read, directory, EXPORT_FILE)
        self.sha256: dict[str, str] = {}
        if self.export:
            self.sha256 |= self.export.sha256
        if self.manifest:
            self.sha256 |= self.manifest.sha256
        self._writer = OutputWriter([path for path in inputs if not self.is_generated_file(path)], overwrite=overwrite)

    def has_valid_checksum(self, name: str) -> bool:
        return has_sha256(self.directory / name, self.sha256.get(name))

    def has_complete_export(self) -> bool:
        return self.export is not None and all(map(self.has_valid_checksum, self.export.sha256))

    def read_calibration(self) -> Calibration | None:
        is_valid = self.has_valid_checksum(record.FILE_NAME)
        return Calibration.read(self.directory / record.FILE_NAME) if is_valid else None

    def copy_files(self, names: Iterable[str], destination: Path) -> None:
        for name in names:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.directory / name, destination / name)

    def copy_export(self, staging_directory: Path) -> StagedExport:
        assert self.export
        self.copy_files([EXPORT_FILE, *self.export.sha256], staging_directory)
        return StagedExport(staging_directory, self.export, self.read_calibration())

    def is_generated_file(self, path: Path) -> bool:
        """Return whether a previous build wrote `path`."""
        name = self._get_relative_name(path)
        if name in self.sha256:
            return self.has_valid_checksum(name) or not name.startswith(USER_EDITABLE_PREFIXES)
        return name in self._list_unhashed_files()

    def check_replaceable(self, new_files: Iterable[str] = ()) -> None:
        """Raise now what `open_staging_directory` would raise after minutes of work, if that wrote `new_files`."""
        directory = self.directory
        self._writer.check_directory(directory)
        is_bundle = self.manifest or self.export
        has_files = directory.is_dir() and any(not path.name.startswith(".") for path in directory.iterdir())
        if has_files and not is_bundle and not self._writer.overwrite:
            raise InputError(
                f"{directory} exists and is not a bundle, or its {MANIFEST_FILE} is corrupt; "
                "choose another output directory, or add --overwrite"
            )
        names = [WEIGHTS_FILE, EXPORT_FILE, *self.sha256, *new_files]
        self._writer.check_directory(directory, names, self.is_generated_file)

    @contextlib.contextmanager
    def open_staging_directory(self) -> Iterator[Path]:
        """Yield an empty directory, whose files replace those of the previous build if the block succeeds."""
        subdirectories = {Path(name).parent for name in [*self.sha256, *self._list_unhashed_files()]} - {Path()}
        with self._writer.stage_output(self.directory, self.is_generated_file) as staging_directory:
            staging_directory.mkdir()
            yield staging_directory
            for subdirectory in subdirectories:  # the writer cleans only those that the new bundle also has
                (staging_directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for subdirectory in sorted(subdirectories, reverse=True):
            with contextlib.suppress(OSError):  # not empty
                (self.directory / subdirectory).rmdir()

    def _list_unhashed_files(self) -> set[str]:
        """Return the generated files that have no stored checksum, and are recognized by name."""
        manifest, export = self.manifest, self.export
        if manifest and EXPORT_FILE in manifest.sha256:
            return {MANIFEST_FILE}
        if manifest:  # format 1 did not list its demo
            return {MANIFEST_FILE, *demo.list_output_files(manifest.graph.geometry)}
        if export and (self.directory / MANIFEST_FILE).exists():  # the manifest is corrupt, so its checksums are lost
            engine_files = [builder.engine_file for builder in BUILDERS.values()]
            built_files = [TIMING_CACHE_FILE, PLUGINS_FILE, PLUGIN_LIBRARY_FILE, *engine_files]
            return {MANIFEST_FILE, EXPORT_FILE, *built_files, *demo.list_output_files(export.get_signature().geometry)}
        return {EXPORT_FILE} if export else set()

    def _get_relative_name(self, path: Path) -> str:
        """Return `path` relative to the bundle, or "" if it is not a file in the bundle."""
        if not (path.is_file() and self.directory.is_dir()):
            return ""
        path = path.parent.resolve() / path.name
        directory = self.directory.resolve()
        return path.relative_to(directory).as_posix() if path.is_relative_to(directory) else ""


def _try_read(read: Callable[[Path], Record], directory: Path, name: str) -> Record | None:
    with contextlib.suppress(BundleError):
        if (directory / name).is_file():
            return read(directory)
    return None
