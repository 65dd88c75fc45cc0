"""The workflows and the command-line interface. `build_engine` is imported on first use, so that `--help` is fast."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import build_engine

__all__ = ["build_engine"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .api import build_engine

    return build_engine
