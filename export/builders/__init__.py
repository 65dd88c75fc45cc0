"""One builder per backend. They import without PyTorch, so a target machine can build from an export."""

import importlib

from runtime.backends import BACKENDS

from .base import Builder

BUILDERS: dict[str, Builder] = {
    name: importlib.import_module(f".{name}", __name__).BackendBuilder() for name in BACKENDS
}
BUILD_STRATEGIES = [strategy for builder in BUILDERS.values() for strategy in builder.strategies]  # fastest first
