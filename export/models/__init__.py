"""The model registry. Each family is a package whose `create_model(name, **options)` returns one of its models.

Listing the names does not import PyTorch, so the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING

from runtime.errors import InputError

if TYPE_CHECKING:
    from .model import Model

MODELS = {
    "l2fmamba_x2": ("l2fmamba", {"scale": 2}),
    "l2fmamba_x4": ("l2fmamba", {"scale": 4}),
    "lfamf_7x7": ("lfamf", {"views": 7}),
    "lfamf_8x8": ("lfamf", {"views": 8}),
}


def find_model(name: str) -> "Model":
    if name not in MODELS:
        raise InputError(f"unknown model '{name}'; choose one of {', '.join(MODELS)}")
    family, options = MODELS[name]
    return importlib.import_module(f".{family}", __name__).create_model(name, **options)
