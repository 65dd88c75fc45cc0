"""Builds a TensorRT plan from an exported ONNX graph, with Polygraphy."""

import importlib.util
import tempfile
from pathlib import Path

from plugins.adapter import aot_plugin
from plugins.adapter.compiled_kernel import read_compiled_kernels, write_compiled_kernels
from runtime.backends.tensorrt import (
    NATIVE_PLUGINS,
    PLUGIN_LIBRARY_FILE,
    PLUGINS_FILE,
    PYTHON_PLUGINS,
    RTX,
    load_plugin_library,
)
from runtime.environment import get_install_command, import_optional
from runtime.errors import BackendError
from runtime.gpu import Gpu
from runtime.manifest import BuildConfig

from ..graph_files import CANDIDATES_FILE, LINEAR_PLUGIN_GRAPH, NATIVE_GRAPH, PLUGIN_GRAPH, STANDARD_GRAPH
from . import plugin_library
from .autotuning import select_kernels
from .base import NO_PLUGINS, Builder, BuildInputs, BuildStrategy

MIN_TENSORRT_VERSION = "10.3"  # the version in JetPack 6

AHEAD_OF_TIME = BuildStrategy("tensorrt", "aot", PLUGIN_GRAPH, has_kernels=True)
AHEAD_OF_TIME_LINEAR = BuildStrategy("tensorrt", "aot-linear", LINEAR_PLUGIN_GRAPH, has_kernels=True)
NATIVE_LIBRARY = BuildStrategy("tensorrt", NATIVE_PLUGINS, PLUGIN_GRAPH, has_kernels=True)
PLUGIN_V3 = BuildStrategy("tensorrt", PYTHON_PLUGINS, PLUGIN_GRAPH, has_kernels=True)
STANDARD_OPS = BuildStrategy("tensorrt", NO_PLUGINS, STANDARD_GRAPH)


class BackendBuilder(Builder):
    engine_file = "engine.plan"
    strategies = (AHEAD_OF_TIME, AHEAD_OF_TIME_LINEAR, NATIVE_LIBRARY, PLUGIN_V3, STANDARD_OPS)

    def get_library_name(self, strategy: BuildStrategy) -> str:
        """Return TensorRT-RTX only if TensorRT is not installed and `strategy` has no plugins, which RTX lacks."""
        has_only_rtx = importlib.util.find_spec(RTX) and not importlib.util.find_spec("tensorrt")
        return RTX if has_only_rtx and strategy == STANDARD_OPS else "tensorrt"

    def check_software(self, strategy: BuildStrategy, gpu: Gpu | None) -> None:
        from packaging.version import Version

        library = self.get_library_name(strategy)
        version = import_optional(library).__version__
        if library != RTX and Version(version) < Version(MIN_TENSORRT_VERSION):
            raise BackendError(
                f"TensorRT {version} is older than {MIN_TENSORRT_VERSION}; run {get_install_command(library)}"
            )
        if strategy in (AHEAD_OF_TIME, AHEAD_OF_TIME_LINEAR) and not aot_plugin.is_supported(version):
            min_version = aot_plugin.MIN_TENSORRT_VERSION
            raise BackendError(f"ahead-of-time plugins need TensorRT {min_version} or later, found {version}")
        if strategy == NATIVE_LIBRARY:
            plugin_library.check_headers(version)
            import_optional("onnx")
        import_optional("polygraphy")
        import_optional("cupy")

    def build(self, inputs: BuildInputs, config: BuildConfig) -> None:
        strategy = self.get_strategy(config)
        assert strategy.graph_file
        graph_file = inputs.directory / strategy.graph_file
        with tempfile.TemporaryDirectory() as temporary_directory:
            if strategy.has_plugins:
                kernels = select_kernels(
                    read_compiled_kernels(inputs.directory / CANDIDATES_FILE), inputs.launch_configs
                )
                write_compiled_kernels(kernels, inputs.directory / PLUGINS_FILE)
            if strategy == NATIVE_LIBRARY:
                from plugins.native.graph import write_native_graph  # imports onnx

                # The exported native graph has the default launch configurations; this copy has the tuned ones.
                tuned_graph_file = Path(temporary_directory, NATIVE_GRAPH)
                write_native_graph(graph_file, kernels, tuned_graph_file)
                graph_file = tuned_graph_file
                plugin_library.compile_library(inputs.directory / PLUGIN_LIBRARY_FILE)
            register_plugins(strategy, inputs.directory / PLUGINS_FILE)
            plan = build_plan(graph_file, config.library, timing_cache=inputs.timing_cache)
        (inputs.directory / inputs.graph.file).write_bytes(plan)


def register_plugins(strategy: BuildStrategy, kernels_file: Path) -> None:
    """Register the plugins of `strategy`. TensorRT registers each name once, so a process can use only one kind."""
    if strategy == NATIVE_LIBRARY:
        load_plugin_library(kernels_file.with_name(PLUGIN_LIBRARY_FILE))
    elif strategy == PLUGIN_V3:
        from runtime.backends import tensorrt_plugin

        tensorrt_plugin.register_plugin_creators(kernels_file)
    elif strategy.has_kernels:
        for kernel in read_compiled_kernels(kernels_file):
            aot_plugin.register_plugin(kernel)


def build_plan(graph_file: Path, library: str, *, timing_cache: Path | None = None) -> bytes:
    """Build a strongly typed plan from `graph_file`, without TF32. Polygraphy supports one `library` per process."""
    import polygraphy.config

    polygraphy.config.USE_TENSORRT_RTX = library == RTX  # read when the modules below are imported
    from polygraphy.backend.trt import CreateConfig, engine_bytes_from_network, network_from_onnx_bytes
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    trt = import_optional(library)
    cache_path = str(timing_cache) if timing_cache else None
    G_LOGGER.colors = False  # colors require another package
    with G_LOGGER.verbosity(G_LOGGER.WARNING):
        try:
            builder, network, parser = network_from_onnx_bytes(graph_file.read_bytes(), strongly_typed=True)
        except PolygraphyException as error:
            raise BackendError(f"TensorRT failed to parse {graph_file.name}") from error
        config = CreateConfig(
            tf32=False,  # TF32 would truncate the FP32 layers' mantissas to 10 bits
            profiling_verbosity=trt.ProfilingVerbosity.DETAILED,  # so that the inspector reports layer types
            load_timing_cache=cache_path if timing_cache and timing_cache.exists() else None,
        )(builder, network)
        if library == RTX:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # avoids allocation during CUDA graph capture
        try:
            return bytes(engine_bytes_from_network((builder, network, parser), config, save_timing_cache=cache_path))
        except PolygraphyException as error:
            raise BackendError(f"TensorRT could not build a plan from {graph_file.name}") from error
