"""Builds a validated engine from an export, falling back from the fastest build strategy until one passes.

Only a strategy without a graph file needs PyTorch.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from export.builders import BUILD_STRATEGIES, BUILDERS, autotuning
from export.builders.base import BuildStrategy
from export.graph_files import CANDIDATES_FILE
from plugins.adapter.compiled_kernel import CompiledKernel, read_compiled_kernels
from runtime.backends import get_runner_class
from runtime.errors import BackendError, InputError, LftrtError, ParityError
from runtime.gpu import Gpu, find_gpu
from runtime.manifest import EXPORT_FILE, MANIFEST_FILE, BuildConfig, FallbackRecord, Manifest, compute_sha256

from . import demo
from .bundle import StoredBundle
from .config import AUTO_BACKEND, MAIN_NETWORK, TIMING_CACHE_FILE, BuildOptions, ExportManifest, StagedExport
from .validation import EngineValidator, Int8Error, run_isolated_if_on_gpu

log = logging.getLogger("lftrt")


@dataclass(frozen=True)
class FallbackChain:
    """The build strategies to try, fastest first. They are resolved before any slow work."""

    strategies: list[BuildStrategy]  # at least one
    unavailable: dict[BuildStrategy, str]  # the unmet requirement of each other strategy
    gpu: Gpu | None  # None if the engine will run on the CPU
    has_explicit_plugin_mode: bool

    def filter_supported(self, export: ExportManifest) -> list[BuildStrategy]:
        return [strategy for strategy in self.strategies if export.supports(strategy, self.gpu)]

    def drop_plugins(self) -> "FallbackChain":
        """Return the chain for a network that has no kernels."""
        strategies = [strategy for strategy in self.strategies if not strategy.has_plugins]
        if not strategies:
            raise InputError("this network has no selective scan, so it needs no plugins; omit --plugins")
        unavailable = {strategy: reason for strategy, reason in self.unavailable.items() if not strategy.has_plugins}
        return replace(self, strategies=strategies, unavailable=unavailable)

    def list_fallbacks(self, selected: BuildStrategy, failures: dict[BuildStrategy, str]) -> list[FallbackRecord]:
        """Return a record for each strategy faster than `selected` that is unavailable or in `failures`."""
        reasons = self.unavailable | failures
        return [
            FallbackRecord(strategy.backend, strategy.plugins, reasons[strategy], was_tried=strategy in failures)
            for strategy in BUILD_STRATEGIES[: BUILD_STRATEGIES.index(selected)]
            if strategy in reasons
        ]

    def list_output_files(self) -> list[str]:
        """Return the files that a build may write, other than the export and the demo's views."""
        engine_files = (name for strategy in self.strategies for name in _list_engine_files(strategy))
        return [MANIFEST_FILE, TIMING_CACHE_FILE, demo.IMAGE_FILE, *engine_files]


def resolve_local_chain(options: BuildOptions) -> FallbackChain:
    return resolve_chain(options, find_gpu(), is_local=True)


def resolve_chain(options: BuildOptions, gpu: Gpu | None, *, is_local: bool) -> FallbackChain:
    """Return the strategies that `options` allows on `gpu`. Installed software is checked only if `is_local`."""
    available: dict[BuildStrategy, Gpu | None] = {}
    unavailable = {}
    for strategy in _list_allowed_strategies(options):
        builder = BUILDERS[strategy.backend]
        try:
            builder.check_hardware(strategy, gpu, options.precision)
            if is_local:
                builder.check_software(strategy, gpu)
        except BackendError as error:
            unavailable[strategy] = str(error)
        else:
            available[strategy] = builder.select_gpu(gpu) if is_local else gpu
    if not available:
        raise BackendError(_describe_unavailable(unavailable, options, gpu))

    fastest, engine_gpu = next(iter(available.items()))
    if options.plugins:
        return FallbackChain([fastest], unavailable, engine_gpu, has_explicit_plugin_mode=True)
    # A failure on the GPU never falls back to the CPU.
    strategies = [strategy for strategy, strategy_gpu in available.items() if strategy_gpu == engine_gpu]
    return FallbackChain(strategies, unavailable, engine_gpu, has_explicit_plugin_mode=False)


def _list_allowed_strategies(options: BuildOptions) -> list[BuildStrategy]:
    strategies = [strategy for strategy in BUILD_STRATEGIES if options.backend in (AUTO_BACKEND, strategy.backend)]
    if not strategies:
        raise InputError(f"unknown --backend '{options.backend}'; choose one of {', '.join(BUILDERS)}")
    strategies = [strategy for strategy in strategies if options.plugins in (None, strategy.plugins)]
    if not strategies:
        raise InputError(f"--backend {options.backend} does not support --plugins {options.plugins}; omit --plugins")
    return strategies


def _describe_unavailable(unavailable: dict[BuildStrategy, str], options: BuildOptions, gpu: Gpu | None) -> str:
    reasons = "; ".join(dict.fromkeys(unavailable.values()))
    if gpu is None:
        backends = [name for name, builder in BUILDERS.items() if not builder.needs_gpu]
        return f"{reasons}; on the CPU, use --backend {' or '.join(backends)}, and no --plugins"
    if options.plugins:
        return f"{reasons}. Without --plugins, the build uses the fastest strategy that is available"
    return reasons if options.backend == AUTO_BACKEND else f"{reasons}. Or choose another --backend"


def is_up_to_date(stored: StoredBundle, chain: FallbackChain, with_demo: bool, *, retry_failures: bool) -> bool:
    """Return whether building the export of `stored` with `chain` would reproduce its engine."""
    manifest, export = stored.manifest, stored.export
    if not (manifest and export) or manifest.plugins_were_named != chain.has_explicit_plugin_mode:
        return False
    failed = [] if retry_failures else [(item.backend, item.plugins) for item in manifest.steps_down if item.was_tried]
    strategies = [item for item in chain.filter_supported(export) if (item.backend, item.plugins) not in failed]
    if not strategies or manifest.recipe != export.specification.to_build_config(strategies[0], chain.gpu):
        return False
    required_files = [EXPORT_FILE, demo.IMAGE_FILE] if with_demo else [EXPORT_FILE]
    return all(map(stored.has_valid_checksum, {*required_files, *manifest.sha256}))


def build_engine(staged: StagedExport, chain: FallbackChain, previous: StoredBundle, with_demo: bool) -> Manifest:
    """Add the engine, its manifest and its demo to `staged.directory`, reusing the timings of `previous`."""
    directory, export = staged.directory, staged.export
    failures: dict[BuildStrategy, LftrtError] = {}
    tuned_configs = None
    for strategy in chain.filter_supported(export):
        config = export.specification.to_build_config(strategy, chain.gpu)
        if strategy.has_kernels and export.has_kernels and tuned_configs is None:
            tuned_configs = select_launch_configs(staged, strategy, config, previous.manifest)
        launch_configs = tuned_configs if tuned_configs and strategy.has_kernels else {}
        log.info("Building on %s, in %s", strategy, config.precision)
        _restore_timing_cache(previous, config, directory)
        try:
            manifest = EngineValidator(staged, config, launch_configs).build_and_validate()
            break
        except (BackendError, ParityError) as error:
            log.warning("The build failed: %s", error)
            failures[strategy] = error
    else:
        raise _combine_failures(failures, chain, export.specification.precision)

    candidates = (EXPORT_FILE, *_list_engine_files(strategy), TIMING_CACHE_FILE)
    built_files = [name for name in candidates if (directory / name).exists()]
    for path in list(directory.iterdir()):  # remove the engines that failed, and the builders' lock files
        if path.is_file() and path.name not in (*built_files, *export.sha256):
            path.unlink()
    manifest = replace(
        manifest,
        steps_down=chain.list_fallbacks(strategy, {failed: str(error) for failed, error in failures.items()}),
        plugins_were_named=chain.has_explicit_plugin_mode,
    )
    manifest = _write_manifest(manifest, directory, built_files)
    if not with_demo:
        return manifest
    log.info("Running the demo scene")
    run_isolated_if_on_gpu(config, demo.run_demo, directory)
    return _write_manifest(manifest, directory, demo.list_output_files(manifest.graph.geometry))


def format_reasons(reasons: Iterable[tuple[BuildStrategy, str]]) -> list[str]:
    """Return one line for each distinct reason in `reasons`, with the strategies that it applies to."""
    strategies_by_reason: dict[str, list[str]] = {}
    for strategy, reason in reasons:
        strategies_by_reason.setdefault(reason, []).append(str(strategy))
    return [f"{', '.join(strategies)}: {reason}" for reason, strategies in strategies_by_reason.items()]


def _list_engine_files(strategy: BuildStrategy) -> list[str]:
    auxiliary_files = get_runner_class(strategy.backend).get_auxiliary_files(strategy.plugins)
    return [BUILDERS[strategy.backend].engine_file, *auxiliary_files]


def _write_manifest(manifest: Manifest, directory: Path, new_files: list[str]) -> Manifest:
    """Add the checksums of `new_files` to `manifest`, write it to `directory`, and return it."""
    manifest = replace(
        manifest, sha256=manifest.sha256 | {name: compute_sha256(directory / name) for name in new_files}
    )
    manifest.write(directory)
    return manifest


def _restore_timing_cache(previous: StoredBundle, config: BuildConfig, directory: Path) -> None:
    """Copy the timing cache of `previous` to `directory`, if it was measured with the GPU and library of `config`."""
    cached = previous.manifest.recipe if previous.manifest else None
    # A Jetson keeps its name in every power mode, but not its SM count.
    is_same_platform = cached and (cached.platform, cached.gpu) == (config.platform, config.gpu)
    name = TIMING_CACHE_FILE
    if is_same_platform and previous.has_valid_checksum(name) and not (directory / name).exists():
        previous.copy_files([name], directory)


def _combine_failures(failures: dict[BuildStrategy, LftrtError], chain: FallbackChain, precision: str) -> LftrtError:
    last_strategy, last_error = list(failures.items())[-1]
    if any(isinstance(error, Int8Error) for error in failures.values()):
        alternatives = ["--precision fp16"]
    else:
        alternatives = []
        if chain.has_explicit_plugin_mode and last_strategy != BUILDERS[last_strategy.backend].strategies[-1]:
            alternatives.append("omitting --plugins, so that the build can fall back")
        if precision != "fp32":
            alternatives.append("--precision fp32")
        alternatives.append("another --backend")
    hint = f"Try {' or '.join(alternatives)}"
    if len(failures) == 1:
        return type(last_error)(f"{last_error}. {hint}")
    reasons = format_reasons((strategy, str(error)) for strategy, error in failures.items())
    return BackendError("\n  ".join(["every build strategy failed:", *reasons]) + f"\n{hint}")


def select_launch_configs(
    staged: StagedExport, strategy: BuildStrategy, config: BuildConfig, previous: Manifest | None
) -> dict[str, str]:
    """Return the launch configuration of each kernel entry, from `previous` on the same GPU, or else by autotuning.

    An entry name identifies an op and the shapes of its tensors.
    """
    if strategy.has_plugins:
        candidates = read_compiled_kernels(staged.directory / CANDIDATES_FILE)
    else:
        candidates = _compile_kernels(staged, config)
    kernels = autotuning.group_by_entry(candidates)
    has_same_key = previous and _get_autotuning_key(previous.recipe) == _get_autotuning_key(config)
    if previous and has_same_key and kernels.keys() <= previous.launch_shapes.keys():
        return previous.launch_shapes
    log.info("Autotuning the launch configurations of %d kernels on this GPU", len(kernels))
    try:
        return run_isolated_if_on_gpu(config, autotuning.tune_launch_configs, list(kernels.values()))
    except BackendError as error:
        log.warning("Autotuning failed, so the kernels keep their default launch configurations: %s", error)
        return {}


def _compile_kernels(staged: StagedExport, config: BuildConfig) -> list[CompiledKernel]:
    """Compile the autotuning candidates for a strategy that builds from PyTorch, for which `staged` has no PTX."""
    from export.target import Target, trace_kernel_launches
    from plugins.adapter.op import allocate_outputs
    from plugins.adapter.ptx import compile_candidates

    from .exporter import load_fuse_function

    fuse = load_fuse_function(staged, MAIN_NETWORK)
    plugins = trace_kernel_launches(fuse, Target.from_platform(config, allocate_outputs), staged.export.inputs)
    distinct_plugins = {plugin.name: plugin for plugin in plugins}.values()
    return [candidate for plugin in distinct_plugins for candidate in compile_candidates(plugin)]


def _get_autotuning_key(config: BuildConfig) -> object:
    return config.gpu, config.versions.get("triton"), config.versions.get("lftrt")
