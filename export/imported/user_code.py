"""Runs a user's code on the CPU, without CUDA extensions, and with errors that name a line."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plugins.mamba import substitute_mamba_imports
from runtime.environment import format_pip_command
from runtime.errors import InputError, LftrtError

from ..models.captured.recorder import is_library_frame

# The members of `torch.cuda` that need a GPU, and that a torch function mode cannot intercept.
CUDA_REPLACEMENTS = {
    **{
        f"{name}Tensor": getattr(torch, f"{name}Tensor")
        for name in ("Float", "Double", "Half", "Long", "Int", "Byte", "Bool")
    },
    **dict.fromkeys(("synchronize", "set_device"), lambda *args, **kwargs: None),
}
# Scripted code runs eagerly: the recorder cannot follow TorchScript, and recent PyTorch releases lack it.
JIT_REPLACEMENTS = {"script": lambda function, *args, **kwargs: function}


@contextlib.contextmanager
def run_user_code(action: str) -> Iterator[None]:
    """Run the user's code. Its exception becomes an InputError that starts with `action` and names the line."""
    try:
        with (
            substitute_mamba_imports(),
            _replace_attributes(torch.cuda, CUDA_REPLACEMENTS),
            _replace_attributes(torch.jit, JIT_REPLACEMENTS),
            _CpuOnlyMode(),
        ):
            yield
    except (LftrtError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [
            (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not is_library_frame(frame)
        ]
        files = [
            f"{frame.f_code.co_filename}:{line}" for frame, line in frames if Path(frame.f_code.co_filename).is_file()
        ]
        message = f"{action} failed{f' at {files[-1]}' if files else ''}: {type(error).__name__}: {str(error).strip()}"
        if isinstance(error, ModuleNotFoundError):
            command = format_pip_command("PACKAGE")  # a module's name need not be that of its package
            message += f". If it is a library, run {command}; if it is your code, add its directory to PYTHONPATH"
        raise InputError(message) from error


class _CpuOnlyMode(TorchFunctionMode):
    """Keeps tensors on the CPU, whatever device a call asks for."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in (Tensor.cuda, Tensor.pin_memory):
            return args[0]
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            kwargs["device"] = "cpu"
        if function is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = args[0], "cpu", *args[2:]
        if function is Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = args[0], args[1].replace(".cuda", ""), *args[2:]
        return function(*args, **kwargs)


@contextlib.contextmanager
def _replace_attributes(module: ModuleType, replacements: Mapping[str, Any]) -> Iterator[None]:
    attributes = vars(module)
    originals = {name: attributes[name] for name in replacements if name in attributes}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            del attributes[name]
        attributes.update(originals)
