"""The interface of a backend's engine builder."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from plugins.adapter.compiled_kernel import PTX_CAPABILITY
from runtime.errors import BackendError
from runtime.gpu import Gpu
from runtime.manifest import PRECISIONS, BuildConfig, EngineSignature

if TYPE_CHECKING:
    from ..target import FuseFunction

NO_PLUGINS = "none"


@dataclass(frozen=True)
class BuildStrategy:
    """A combination of `--backend` and `--plugins` that can build an engine."""

    backend: str
    plugins: str = NO_PLUGINS
    graph_file: str | None = None  # the exported ONNX graph to build from; if None, the build needs PyTorch
    has_kernels: bool = False  # whether it runs lftrt's kernels, or only standard ops

    @property
    def has_plugins(self) -> bool:
        return self.plugins != NO_PLUGINS

    def __str__(self) -> str:
        return f"{self.backend} with {self.plugins} plugins" if self.has_plugins else self.backend


@dataclass(frozen=True)
class BuildInputs:
    """The inputs of one engine build."""

    directory: Path  # contains the strategy's graph file, and receives the engine
    graph: EngineSignature  # names the engine's file
    fuse: "FuseFunction"  # creates the PyTorch network, for a strategy without a graph file
    timing_cache: Path | None = None  # a file in which the builder may cache its timings between builds
    launch_configs: Mapping[str, str] = field(default_factory=dict)  # by kernel entry point


class Builder(abc.ABC):
    engine_file: str
    strategies: tuple[BuildStrategy, ...]  # fastest first
    precisions: tuple[str, ...] = PRECISIONS
    needs_gpu = True

    def get_strategy(self, config: BuildConfig) -> BuildStrategy:
        return next(strategy for strategy in self.strategies if strategy.plugins == config.plugins)

    def get_library_name(self, strategy: BuildStrategy) -> str:
        """Return the name of the module that would build and run the engine for `strategy` on this machine."""
        return strategy.backend

    def select_gpu(self, gpu: Gpu | None) -> Gpu | None:
        """Return `gpu`, or None if the engine would run on the CPU."""
        return gpu

    def check_hardware(self, strategy: BuildStrategy, gpu: Gpu | None, precision: str | None) -> None:
        """Raise BackendError if `strategy` cannot run in `precision` on any machine with `gpu`."""
        if self.needs_gpu and gpu is None:
            raise BackendError("no NVIDIA GPU was found")
        if strategy.has_kernels and gpu and gpu.capability < PTX_CAPABILITY:
            raise BackendError(f"the kernels require sm_{PTX_CAPABILITY} or later, and the GPU is {gpu}")
        if precision and precision not in self.precisions:
            raise BackendError(f"the {strategy.backend} backend cannot run {precision.upper()}")

    @abc.abstractmethod
    def check_software(self, strategy: BuildStrategy, gpu: Gpu | None) -> None:
        """Raise BackendError, with an installation hint, if this machine lacks a dependency of `strategy`."""

    @abc.abstractmethod
    def build(self, inputs: BuildInputs, config: BuildConfig) -> None:
        """Write the engine to `inputs.directory`. This may permanently change the state of the process."""
