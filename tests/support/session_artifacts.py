"""Slow artifacts that are built once per test session, and shared between modules and pytest-xdist workers."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.environments import install_wheel

ROOT = Path(__file__).parents[2]


def build_once(tmp_path_factory, name, build):
    """Return the directory `name`, which the first caller fills with `build(directory)`. Treat it as read-only."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    directory, marker = base_directory / name, base_directory / f"{name}.done"
    with (base_directory / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(directory, ignore_errors=True)  # the output of a build that failed
            directory.mkdir()
            build(directory)
            marker.touch()
    return directory


def build_wheel(tmp_path_factory):
    def build(directory):
        command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory]
        subprocess.run(command, cwd=ROOT, check=True)

    return next(build_once(tmp_path_factory, "wheel", build).glob("*.whl"))


def install_without_extras(tmp_path_factory):
    """Return the `bin` directory of a virtual environment that has the wheel and only its required dependencies."""
    wheel = build_wheel(tmp_path_factory)
    return build_once(tmp_path_factory, "without_extras", lambda directory: install_wheel(wheel, directory)) / "bin"
