"""Run a built bundle on light fields. This package imports no sibling package, and imports itself only relatively."""

import importlib
import os
from typing import TYPE_CHECKING

from .engine import Engine
from .errors import BackendError, BundleError, InputError, LftrtError, StreamTimeoutError
from .validation.view_order import reorder_views

if TYPE_CHECKING:
    from .io import read_lightfield, write_lightfield
    from .rig import Rig
    from .validation.disparity import DisparityError
else:
    _LAZY_MODULES = {
        "read_lightfield": ".io",
        "write_lightfield": ".io",
        "Rig": ".rig",
        "DisparityError": ".validation.disparity",
    }

    def __getattr__(name: str) -> object:
        """Import these on first use, so that an application that only runs `Engine` never loads them."""
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_MODULES[name], __name__), name)


# ONNX Runtime reads this on import. Otherwise it uploads telemetry, from a thread that hangs a forked child's exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.6.0"
__all__ = [
    "BackendError",
    "BundleError",
    "DisparityError",
    "Engine",
    "InputError",
    "LftrtError",
    "Rig",
    "StreamTimeoutError",
    "read_lightfield",
    "reorder_views",
    "write_lightfield",
]
