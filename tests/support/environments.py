"""Creates virtual environments with lftrt's wheel and exactly its declared dependencies, without a package index."""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

from packaging.requirements import Requirement


def install_wheel(wheel, directory, extra=""):
    """Install `wheel` in a new environment in `directory`, with symlinks to its dependencies. Return its `bin` path."""
    venv.create(directory, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", wheel], check=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    project = PathDistribution(next(site_packages.glob("lftrt-*.dist-info")))
    for dependency in _collect_dependencies(project, extra, {}).values():
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(dependency.locate_file(name))
    return directory / "bin"


def _collect_dependencies(dependent, extra, dependencies):
    for requirement in map(Requirement, dependent.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            for required_extra in {"", *requirement.extras}:
                if (requirement.name, required_extra) not in dependencies:
                    dependencies[requirement.name, required_extra] = distribution(requirement.name)
                    _collect_dependencies(dependencies[requirement.name, required_extra], required_extra, dependencies)
    return dependencies
