"""Modules that replace `mamba_ssm`, `causal_conv1d` and the scan's CUDA extensions while a network is imported."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from .block import Mamba, causal_conv1d_fn, mamba_inner_fn
from .function import selective_scan_fn

# LFTransMamba's build of VMamba's extension. Projects also give this name to a file or a checkout of their own.
FALLBACK_MODULE = "mamba"


@contextlib.contextmanager
def substitute_mamba_imports() -> Iterator[None]:
    """Resolve imports of `mamba_ssm`'s scan and block, and of the scan's CUDA extensions, to lftrt's.

    Installed packages of the same names are hidden, and `sys.modules` is restored on exit. What was imported inside the
    context keeps working after it.
    """
    modules = _create_modules()
    finder = FallbackFinder(modules.pop(FALLBACK_MODULE))

    def pop_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in modules}

    originals = pop_modules()
    sys.modules.update(modules)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if sys.modules.get(FALLBACK_MODULE) is finder.module:
            del sys.modules[FALLBACK_MODULE]
        pop_modules()
        sys.modules.update(originals)


class FallbackFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports `module`, unless `sys.path` has a source file or a directory of its name at the time of the import."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.module.__name__:
            return None
        spec = PathFinder.find_spec(name)
        return ModuleSpec(name, self) if spec is None or isinstance(spec.loader, ExtensionFileLoader) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.module

    def exec_module(self, module: ModuleType) -> None:
        pass


def run_mamba_extension(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> list[Tensor | None]:
    """Implement `selective_scan_cuda.fwd`: return y, the chunks' states, and with `z` the gated y.

    What only the extension's backward pass reads is omitted: with `z`, the ungated y is None, and the states have one
    chunk, whose odd columns are the last state, and whose even columns are NaN.
    """
    y, last_state = selective_scan_fn(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state=True)
    states = torch.stack([torch.full_like(last_state, torch.nan), last_state], -1).flatten(-2).unsqueeze(2)
    return [y, states] if z is None else [None, states, y]


def run_vmamba_extension(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    nrows: int = 1,
    out_float: bool = False,
) -> list[Tensor | None]:
    """Implement `fwd` of VMamba's extensions. y is FP32 with `out_float`, and `nrows` only tunes their kernels."""
    return run_mamba_extension(u.float() if out_float else u, delta, A, B, C, D, None, delta_bias, delta_softplus)


def run_convolution_extension(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Implement `causal_conv1d_cuda.causal_conv1d_fwd`. Its releases differ in the optional tensors before the flag."""
    *optional_tensors, has_silu = options
    if any(tensor is not None for tensor in optional_tensors):
        raise NotImplementedError("causal_conv1d_fwd: seq_idx, initial_states and output tensors must be None")
    return causal_conv1d_fn(x, weight, bias, activation="silu" if has_silu else None)


def _create_unsupported_function(name: str) -> Callable[..., NoReturn]:
    """Return a function that raises when it is called, so that a file which only imports `name` still loads."""

    def raise_unsupported(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(
            f"lftrt's substitutes for mamba_ssm do not support {name}; call selective_scan_fn on the whole sequence"
        )

    return raise_unsupported


def _create_modules() -> dict[str, ModuleType]:
    backward = _create_unsupported_function("a CUDA extension's backward pass")
    decode = _create_unsupported_function("token-by-token decoding")
    functions = {"selective_scan_fn": selective_scan_fn, "mamba_inner_fn": mamba_inner_fn}
    references = {"selective_scan_ref": selective_scan_fn, "mamba_inner_ref": mamba_inner_fn}
    convolution = {"causal_conv1d_fn": causal_conv1d_fn, "causal_conv1d_update": decode}
    contents: dict[str, dict[str, Any]] = {
        "mamba_ssm": {"Mamba": Mamba, **functions},
        "mamba_ssm.modules": {},
        "mamba_ssm.modules.mamba_simple": {"Mamba": Mamba},
        "mamba_ssm.ops": {},
        "mamba_ssm.ops.selective_scan_interface": functions | references,
        "causal_conv1d": convolution,
        "causal_conv1d.causal_conv1d_interface": convolution,
        "causal_conv1d_cuda": {"causal_conv1d_fwd": run_convolution_extension, "causal_conv1d_bwd": backward},
        "selective_scan_cuda": {"fwd": run_mamba_extension, "bwd": backward},
    }
    for variant in ("core", "oflex", "nrow"):
        contents[f"selective_scan_cuda_{variant}"] = {"fwd": run_vmamba_extension, "bwd": backward}
    contents[FALLBACK_MODULE] = {
        "selective_scan_cuda_core_forward": run_vmamba_extension,
        "selective_scan_cuda_core_backward": backward,
    }

    modules = {}
    for name, attributes in contents.items():
        modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(modules[name]).update(attributes)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, modules[name])
    return modules
