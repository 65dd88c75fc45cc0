"""Executes a user's Python file, calls its factory, and loads a checkpoint into the module that it returns."""

import argparse
import contextlib
import hashlib
import importlib.util
import inspect
import logging
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from runtime.errors import InputError
from runtime.geometry import Geometry

from .user_code import run_user_code

log = logging.getLogger("lftrt")

ROOT_PACKAGE = "_lftrt_user"  # the parent of the user's directories, for relative imports
OWN_PACKAGES = {"lftrt", "calibration", "export", "plugins", "runtime"}
MAX_PARENT_COUNT = 3
# The names under which light-field repositories pass each field of `Geometry` to a constructor.
GEOMETRY_ALIASES = {
    "views_in": ("angRes_in", "angRes", "angres", "ang_res", "angular_in", "angin", "an"),
    "views_out": ("angRes_out", "angular_out", "angout"),
    "scale": ("scale_factor", "scale", "upscale_factor", "upscale", "factor"),
}
NAMESPACE_PARAMETERS = ("args", "opt", "opts", "options", "cfg", "config", "params")


class PythonFile:
    """A file, and the modules that it imports from its repository. Only `activate` puts them in `sys.modules`."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._directories = _list_import_directories(self._path)
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make the repository importable, and hide lftrt's command line from any argument parser in it."""
        saved_state = sys.path, sys.argv, sys.dont_write_bytecode
        previous_names = set(sys.modules)
        own_directory, *parents = map(str, self._directories)
        sys.path, sys.argv, sys.dont_write_bytecode = [own_directory, *sys.path, *parents], [str(self._path)], True
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            new_names = [name for name in set(sys.modules) - previous_names if self._is_in_repository(name)]
            self._modules = {name: sys.modules.pop(name) for name in new_names}
            sys.path, sys.argv, sys.dont_write_bytecode = saved_state

    def create_module(self, factory_name: str, geometry: Geometry, arguments: Mapping[str, Any]) -> nn.Module:
        importlib.invalidate_caches()
        with self.activate(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that a random tensor outside the checkpoint is the same in every build
            with run_user_code(f"importing {self._path.name}"):
                factory = self._find_factory(self._execute(), factory_name)
            with run_user_code(f"calling {factory_name}"):
                module = factory if isinstance(factory, nn.Module) else _call_factory(factory, geometry, arguments)
        if not isinstance(module, nn.Module):
            raise InputError(f"{factory_name} returned {type(module).__name__}, expected a torch.nn.Module")
        return module

    def compute_sha256(self) -> str:
        """Hash the file, and all that it has imported from its repository."""
        files = sorted(filter(None, (vars(module).get("__file__") for module in self._modules.values())))
        return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()

    def _execute(self) -> ModuleType:
        """Import the file as a member of its directories' packages, whose `__init__.py` may import other networks."""
        name = ROOT_PACKAGE
        for directory, child in zip(self._directories[::-1], [*self._directories[-2::-1], self._path], strict=True):
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(directory)]
            name += "." + child.name.removesuffix(self._path.suffix).replace(".", "_")
        spec = importlib.util.spec_from_file_location(name, self._path)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(compile(self._path.read_bytes(), self._path, "exec", dont_inherit=True), vars(module))
        return module

    def _find_factory(self, module: ModuleType, name: str) -> Any:
        factory: Any = module
        for part in name.split("."):
            factory = getattr(factory, part, None)
        if not callable(factory):
            classes = [item for item in vars(module).values() if inspect.isclass(item) and issubclass(item, nn.Module)]
            names = ", ".join(item.__name__ for item in classes if item.__module__ == module.__name__) or "none"
            raise InputError(
                f"{self._path.name} defines no `{name}`; name the network's class or factory, as in "
                f"{self._path.name}:NAME. Its modules are: {names}"
            )
        return factory

    def _is_in_repository(self, name: str) -> bool:
        package = name.partition(".")[0]
        attributes = getattr(sys.modules.get(package), "__dict__", {})
        locations = attributes.get("__path__") or filter(None, [attributes.get("__file__")])
        is_local = any(Path(location).parent in self._directories for location in locations)
        return package == ROOT_PACKAGE or (is_local and package not in OWN_PACKAGES)


def load_checkpoint(module: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Load `tensors`, which were read from `path`, into `module`. No key may be missing or unexpected."""
    expected = module.state_dict()
    problems = [f"'{key}' is missing" for key in expected if key not in tensors and not key.endswith("batches_tracked")]
    for key, tensor in tensors.items():
        if key not in expected:
            problems.append(f"'{key}' is not in the network")
        elif tensor.shape != expected[key].shape:
            problems.append(f"'{key}' has shape {list(tensor.shape)}, expected {list(expected[key].shape)}")
        elif tensor.is_floating_point() != expected[key].is_floating_point():
            problems.append(f"'{key}' is {tensor.dtype}, expected {expected[key].dtype}")
    if problems:
        raise InputError(
            f"{path} does not match the network in {len(problems)} of its keys: {problems[0]}; check --scale, the "
            "view counts and --argument"
        )
    with run_user_code("loading the weights"):
        module.load_state_dict(tensors, strict=False)


class _Arguments(argparse.Namespace):
    """A factory's `args`, by attribute or by key. It remembers which were read, so that a misspelled one is noticed."""

    __slots__ = ("read_names",)

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "read_names").add(name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`{name}` has no value; add --argument {name}=VALUE")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def _call_factory(factory: Callable[..., Any], geometry: Geometry, arguments: Mapping[str, Any]) -> Any:
    """Call `factory` with each parameter that it names, from `arguments` and `geometry`, or with all as a namespace."""
    values = {name: getattr(geometry, field) for field, names in GEOMETRY_ALIASES.items() for name in names}
    values |= {"device": "cpu", **arguments}
    namespace = _Arguments.__new__(_Arguments)
    namespace.read_names = set()
    vars(namespace).update(values)
    namespace.read_names.clear()
    keywords: dict[str, Any] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords.update(arguments)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif name in values:
            keywords[name] = values[name]
        elif name in NAMESPACE_PARAMETERS:
            keywords[name] = namespace
        elif parameter.default is parameter.empty:
            raise InputError(f"the factory's parameter `{name}` has no value; add --argument {name}=VALUE")
    module = factory(**keywords)
    if "__dict__" not in namespace.read_names and (unused := arguments.keys() - keywords.keys() - namespace.read_names):
        raise InputError(f"the factory does not read --argument {min(unused)}; check its spelling, or omit it")
    return module


def _list_import_directories(path: Path) -> list[Path]:
    """Return the directory of `path` and its parents, up to the repository's root, but no shared one such as /tmp."""
    directories = [path.parent]
    for parent in path.parents[1 : 1 + MAX_PARENT_COUNT]:
        if (directories[-1] / ".git").exists() or parent.stat().st_mode & stat.S_ISVTX or parent == parent.parent:
            break
        directories.append(parent)
    return directories
