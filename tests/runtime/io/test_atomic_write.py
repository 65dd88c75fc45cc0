"""`OutputWriter` protects inputs and user files."""

import errno
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from runtime import InputError, write_lightfield
from runtime.io.atomic_write import FileMarker, OutputWriter

NOTE_MARKER = FileMarker("note")


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(("source", "output"), [("orig", "sel/a"), ("sel", "orig/a"), ("sel/a", "sel/../orig/a")])
def test_linked_input_is_never_overwritten(tmp_path, link, source, output):
    write_files(tmp_path, {"orig/a": NOTE_MARKER.text, "sel/b": "other"})
    link(tmp_path / "orig/a", tmp_path / "sel/a")
    output_writer, before = OutputWriter([tmp_path / source], overwrite=True), read_files(tmp_path)
    with (
        pytest.raises(InputError, match="would overwrite an input"),
        output_writer.stage_output(tmp_path / output) as staged_path,
    ):
        staged_path.write_text("new")
    # An input is not removed as a stale output either.
    with (
        pytest.raises(InputError, match="an input"),
        output_writer.stage_output((tmp_path / output).parent, NOTE_MARKER.is_in) as staged_path,
    ):
        write_files(staged_path, {"c": "new"})
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("existing_text", "overwrite", "is_replaced"),
    [
        (NOTE_MARKER.text, False, True),
        (FileMarker("view").text, False, False),
        ("user", False, False),
        ("user", True, True),
    ],
)
def test_replacement_needs_marker_or_overwrite(tmp_path, existing_text, overwrite, is_replaced):
    write_files(tmp_path, {"a": existing_text})
    try:
        with OutputWriter(overwrite=overwrite).stage_output(tmp_path / "a", NOTE_MARKER.is_in) as staged_path:
            staged_path.write_text("new")
    except InputError as error:
        assert "--overwrite" in str(error)
    assert read_files(tmp_path) == {"a": "new" if is_replaced else existing_text}


def test_merge_removes_only_stale_generated_files(tmp_path):
    user_files = {"user": "1", "demo/user": "2", "a.bak/kept": NOTE_MARKER.text}
    write_files(tmp_path, user_files | {"stale": NOTE_MARKER.text, "demo/stale": NOTE_MARKER.text, "demo/clash": "3"})
    files, before = {"a": "new", "demo/clash": "new", "more/b": "new"}, read_files(tmp_path)
    with (
        pytest.raises(InputError, match="clash exists"),
        OutputWriter().stage_output(tmp_path, NOTE_MARKER.is_in) as staged_path,
    ):
        write_files(staged_path, files)
    assert read_files(tmp_path) == before
    with OutputWriter(overwrite=True).stage_output(tmp_path, NOTE_MARKER.is_in) as staged_path:
        write_files(staged_path, files)
    assert read_files(tmp_path) == user_files | files


def test_non_regular_destination_is_rejected(tmp_path):
    write_files(tmp_path, {"directory/a": "user"})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    messages = {
        "directory": "not a regular",
        "pipe": "not a regular",
        "loop/a": "link loop",
        "directory/a/b": "Not a dir",
    }
    for name, message in messages.items():
        with (
            pytest.raises(InputError, match=message),
            OutputWriter(overwrite=True).stage_output(tmp_path / name) as staged_path,
        ):
            staged_path.write_text("new")
    with pytest.raises(InputError, match="is a file"):
        OutputWriter(overwrite=True).check_directory(tmp_path / "directory/a")


def test_staging_directory_is_removed_only_after_owner_dies(tmp_path):
    program = """
import sys
import numpy
from runtime import write_lightfield
from runtime.io.formats import npy
def write_and_block(file, lightfield):
    file.write(b"partial")
    file.flush()
    print(flush=True)
    input()
npy.write_array = write_and_block
write_lightfield(sys.argv[1], numpy.zeros((2, 2, 8, 8)))
"""
    command = [sys.executable, "-c", program, tmp_path / "killed.npy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with OutputWriter().stage_output(tmp_path / "a") as staged_path:
            staged_path.write_text("a")
        assert "partial" in read_files(tmp_path).values()
        process.kill()
    with OutputWriter().stage_output(tmp_path / "b") as staged_path:
        staged_path.write_text("b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("suffix", ["jpg", "bmp", "webp", "png", "tif", "ppm", "npy", "npz", "mat", "h5"])
@pytest.mark.parametrize("missing_byte_count", [1, 3000])
def test_short_write_keeps_old_file(tmp_path, suffix, missing_byte_count):
    """Like a full disk, the file size limit makes a write succeed in part, and only the next one fail."""
    old, new = np.random.default_rng(0).integers(0, 255, (2, 2, 2, 24, 24, 3), np.uint8)
    write_lightfield(path := tmp_path / f"a.{suffix}", new)
    size_limit, original_limits = path.stat().st_size - missing_byte_count, resource.getrlimit(resource.RLIMIT_FSIZE)
    write_lightfield(path, old)
    expected = path.read_bytes()
    with pytest.raises(OSError, match=rf"limit is exceeded, so .*a\.{suffix} was not written"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, original_limits[1]))
            write_lightfield(path, new)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert path.read_bytes() == expected and list(tmp_path.iterdir()) == [path]


def test_full_disk_is_named(tmp_path):
    with pytest.raises(OSError, match="the disk is full") as error, OutputWriter().stage_output(tmp_path / "a"):
        Path("/dev/full").write_text("text")
    assert error.value.errno == errno.ENOSPC


@pytest.mark.parametrize("create_directory", [False, True])
def test_lock_excludes_aliases_and_leaves_nothing(tmp_path, create_directory):
    (tmp_path / "link").symlink_to("a/b")
    with OutputWriter().lock_output(tmp_path / "a/b", create_directory), OutputWriter().lock_output(tmp_path / "a/c"):
        for alias in ("a/b", "link", "link"):
            with (
                pytest.raises(InputError, match="another run is writing"),
                OutputWriter().lock_output(tmp_path / alias),
            ):
                pass
    assert list(tmp_path.iterdir()) == [tmp_path / "link"]
