"""The import rules between packages and modules."""

import ast
import functools
import graphlib
import importlib.util
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import runtime

ROOT = Path(__file__).parents[1]
ALLOWED_IMPORTS = {
    "runtime": set(),
    "plugins": set(),
    "export": {"runtime", "plugins"},
    "calibration": {"runtime", "plugins", "export"},
    "lftrt": {"runtime", "plugins", "export", "calibration"},
}
MAX_ENGINE_LINE_COUNT = 2800
IMPORT_ENGINE = """
import json, sys
from runtime import Engine
print(json.dumps({name: vars(module).get("__file__") for name, module in sys.modules.items()}))
"""


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


@functools.cache
def list_imports(path):
    """Return (absolute name, is_relative) for each import in `path`, including local and type-checking imports."""
    imports = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imports += [(alias.name, False) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = get_module_name(path).rpartition(".")[0]
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imports += [(f"{base}.{alias.name}", node.level > 0) for alias in node.names]
    return imports


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_imports_only_lower_layers(package):
    """A package imports itself relatively, so that an application can vendor it under any name."""
    for path in (ROOT / package).rglob("*.py"):
        imported = {name.split(".")[0] for name, is_relative in list_imports(path) if not is_relative}
        assert imported & {*ALLOWED_IMPORTS, "tests", "benchmarks", "examples"} <= ALLOWED_IMPORTS[package], path
        if package == "runtime" and path.name != "torch.py":
            assert not imported & {"torch", "triton"}, path


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_has_no_import_cycles(package):
    """The modules and subpackages of each directory must form a directed acyclic graph."""
    modules = {get_module_name(path): path for path in (ROOT / package).rglob("*.py")}
    dependencies = defaultdict(set)
    for module, path in modules.items():
        for name, _ in list_imports(path):
            parent = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
            if target := next((candidate for candidate in candidates if candidate in modules), None):
                parts, target_parts = module.split("."), target.split(".")
                depth = next((index + 1 for index, part in enumerate(parts) if part != target_parts[index]), None)
                if depth:
                    dependencies[".".join(parts[:depth])].add(".".join(target_parts[:depth]))
    assert list(graphlib.TopologicalSorter(dependencies).static_order())


def test_engine_import_is_small_and_excludes_file_io():
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", IMPORT_ENGINE], cwd=ROOT))
    assert "runtime.engine" in loaded and "runtime.io" not in loaded
    assert not {"PIL", "h5py", "imagecodecs", "netpbmfile", "scipy", "tifffile", "av", "torch"} & set(loaded)
    sources = [Path(file).read_text() for name, file in loaded.items() if name.partition(".")[0] == "runtime"]
    assert sum(len(source.splitlines()) for source in sources) < MAX_ENGINE_LINE_COUNT


def test_runtime_resolves_public_names_only():
    assert all(callable(getattr(runtime, name)) for name in runtime.__all__)
    with pytest.raises(AttributeError, match="read_light_field"):
        _ = runtime.read_light_field
