"""The interface of a check: a function that takes a `CheckContext`, prints Markdown, and fails by raising."""

from dataclasses import dataclass
from pathlib import Path

SKIPPED_EXIT_CODE = 77


@dataclass(frozen=True)
class CheckContext:
    directory: Path  # temporary, and shared by all checks
    is_dry_run: bool  # on the software GPU: small sizes, and no timings


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # "module.function", absolute or relative to this package; only the check's subprocess imports it
    arguments: tuple[str, ...] = ()  # passed after the context, through the command line


class CheckSkipped(Exception):
    """This machine lacks a requirement of the check."""


def require_torch_cuda(context: CheckContext) -> None:
    if context.is_dry_run:
        raise CheckSkipped("PyTorch cannot use the software GPU")
    import torch

    if not torch.cuda.is_available():
        raise CheckSkipped(f"PyTorch {torch.__version__} cannot use the GPU")
