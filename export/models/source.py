"""Where a user's network comes from, and how it is called. This module does not import PyTorch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtime.errors import InputError
from runtime.manifest import NETWORK_FILE

from . import MODELS

DEFAULT_FACTORY = "get_model"
FACTORY_WEIGHTS = "factory"  # the value of --weights that keeps the weights with which the factory returns
MAX_SCALE, MAX_VIEWS = 16, 17
# einops patterns over the batch, the view row and column, and the pixel row and column.
LAYOUTS = {
    "mosaic": "b 1 (u h) (v w)",
    "macropixel": "b 1 (h u) (w v)",
    "stack": "b (u v) h w",
    "grid": "b 1 u v h w",
}


@dataclass(frozen=True)
class CallingConvention:
    """The geometry and tensor layouts of a user's network. The defaults are BasicLFSR's."""

    scale: int | None = None  # by default 1 for an angular network, and otherwise that of the output
    input_views: int = 5
    output_views: int | None = None  # by default `input_views`
    layout: str | None = None  # a key of LAYOUTS, or a pattern like its values
    output_layout: str | None = None  # by default `layout`
    output_key: str | None = None  # which of several outputs is the light field
    disparity_key: str | None = None  # which is the disparity
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for a Python file's factory

    def __post_init__(self) -> None:
        limits = ("scale", MAX_SCALE), ("input_views", MAX_VIEWS), ("output_views", MAX_VIEWS)
        for name, limit in limits:
            if (value := getattr(self, name)) is not None and not 1 <= value <= limit:
                raise InputError(f"--{name.replace('_', '-')} must be from 1 to {limit}, got {value}")
        for layout in filter(None, (self.layout, self.output_layout)):
            parse_layout(layout)


@dataclass(frozen=True)
class NetworkSource:
    """A user's network: a Python file, an ONNX file, a bundle's NETWORK_FILE, or an `nn.Module`."""

    origin: Any  # a `Path`, or the module
    name: str
    convention: CallingConvention = CallingConvention()
    factory: str = DEFAULT_FACTORY

    @property
    def path(self) -> Path | None:
        return self.origin if isinstance(self.origin, Path) else None


ModelSource = str | NetworkSource  # a string is a key of MODELS


def parse_model_source(text: str, convention: CallingConvention) -> ModelSource:
    """Parse the MODEL argument: a key of MODELS, `FILE.py`, `FILE.py:FACTORY`, `FILE.onnx`, or a NETWORK_FILE."""
    match = re.fullmatch(r"(.+\.py):([\w.]+)", text, re.DOTALL)
    path, factory = (Path(match[1]), match[2]) if match else (Path(text), DEFAULT_FACTORY)
    is_fixed = text in MODELS or path.name == NETWORK_FILE
    if is_fixed and convention != CallingConvention():
        raise InputError(f"{text} has a fixed geometry; omit --scale and the other options for your own network")
    if text in MODELS:
        return text
    if not is_fixed and path.suffix.lower() not in (".py", ".onnx"):
        raise InputError(
            f"unknown model '{text}'; choose one of {', '.join(MODELS)}, or pass your own network as FILE.py, "
            "FILE.py:FACTORY or FILE.onnx. A checkpoint goes in --weights"
        )
    if not path.is_file():
        raise InputError(f"{path} is not a file; pass the path of the network's definition")
    return NetworkSource(path, path.stem, convention, factory)


def parse_layout(layout: str) -> str:
    """Return the einops pattern of `layout`, in which a channel axis `c` has one element."""
    pattern = re.sub(r"\bc\b", "1", LAYOUTS.get(layout, layout))
    has_valid_groups = re.fullmatch(r"([\w ]|\([\w ]+\))+", pattern)
    if not has_valid_groups or sorted(name for name in re.findall(r"\w+", pattern) if name != "1") != sorted("buvhw"):
        raise InputError(
            f"a layout must be one of {', '.join(LAYOUTS)}, or a pattern with each of b, u, v, h and w once, such as "
            f"'{LAYOUTS['mosaic']}'; got '{layout}'"
        )
    return pattern
