"""The three workflows: export on any machine with PyTorch, rebuild on the target without it, or both in sequence.

Each replaces an existing bundle only after it has succeeded. PyTorch is imported only if an export is needed.
"""

import importlib.util
import logging
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from calibration import record
from calibration.options import CalibrationOptions
from calibration.record import Calibration
from export import gpus
from export.builders.tensorrt import STANDARD_OPS
from export.graph_files import NATIVE_GRAPH
from export.models.source import ModelSource, NetworkSource
from runtime.environment import get_install_command
from runtime.errors import BundleError, InputError
from runtime.gpu import Gpu, find_gpu
from runtime.manifest import EXPORT_FILE, MANIFEST_FILE, WEIGHTS_FILE, Manifest, ResolvedConfig

from .bundle import StoredBundle
from .config import (
    NETWORK_VERSION_KEY,
    BuildOptions,
    ExportConfig,
    ExportManifest,
    compute_source_digest,
    get_stored_source,
    list_network_files,
)
from .fallback import FallbackChain, build_engine, is_up_to_date, resolve_chain, resolve_local_chain

if TYPE_CHECKING:
    from export.models.model import Model
    from export.models.network import Network

    from .exporter import Exporter

log = logging.getLogger("lftrt")

EXPORT_DEPENDENCIES = ("torch", "triton", "onnx", "onnxscript", "safetensors")


@dataclass(frozen=True)
class OverwritePolicy:
    """Which files of a bundle directory a build may replace."""

    replace_bundle: bool = True  # a bundle with another configuration
    overwrite: bool = False  # files that lftrt did not write
    inputs: Iterable[Path] = ()  # never overwritten, like the checkpoint


def build_bundle(
    source: ModelSource,
    bundle: Path,
    options: BuildOptions,
    weights: Path | None = None,
    calibration_options: CalibrationOptions | None = None,
    policy: OverwritePolicy = OverwritePolicy(),
    *,
    demo: bool = True,
) -> Manifest:
    """Export `source` for this machine and build its engine, skipping any stage that is up to date in `bundle`."""
    chain = resolve_local_chain(options)
    stored = _open_bundle(bundle, source, weights, policy)
    stored.check_replaceable(chain.list_output_files())
    exporter, chain = _create_exporter(source, stored, options, chain, weights, calibration_options, policy)
    is_exported = _has_export(stored, exporter.config)
    if is_exported and is_up_to_date(stored, chain, demo, retry_failures=False):
        return _reuse_manifest(stored)
    if not policy.replace_bundle and (stored.manifest or not is_exported):
        _reject_existing_bundle(bundle)
    with stored.open_staging_directory() as directory:
        staged = stored.copy_export(directory) if is_exported else exporter.write(directory)
        return build_engine(staged, chain, stored, demo)


def export_bundle(
    source: ModelSource,
    bundle: Path,
    options: BuildOptions,
    gpu: Gpu | None,
    weights: Path | None = None,
    calibration_options: CalibrationOptions | None = None,
    policy: OverwritePolicy = OverwritePolicy(),
) -> ExportManifest:
    """Export `source` for a target with `gpu`, or without one. `rebuild_bundle` then builds the engine there."""
    chain = resolve_chain(options, gpu, is_local=False)
    stored = _open_bundle(bundle, source, weights, policy)
    stored.check_replaceable()
    exporter, _ = _create_exporter(
        source, stored, options, chain, weights, calibration_options, policy, is_portable=True
    )
    if stored.export and _has_export(stored, exporter.config):
        log.info("%s is up to date", bundle)
        return stored.export
    if not policy.replace_bundle:
        _reject_existing_bundle(bundle)
    with stored.open_staging_directory() as directory:
        return exporter.write(directory).export


def rebuild_bundle(
    bundle: Path, backend: str | None = None, plugins: str | None = None, *, overwrite: bool = False
) -> Manifest:
    """Build for this machine from `bundle` alone: from its export if that is compatible, or else from its weights."""
    stored = StoredBundle(bundle, overwrite)
    config = _get_stored_config(stored)
    options = _get_rebuild_options(stored, config, backend, plugins)
    chain = resolve_local_chain(options)
    if stored.export and not stored.export.has_kernels:
        chain = chain.drop_plugins()
    can_export = all(map(importlib.util.find_spec, EXPORT_DEPENDENCIES))
    reason = _find_export_incompatibility(stored, chain)
    if not reason and can_export and config.versions.get("lftrt") != compute_source_digest(config.model):
        reason = "was exported by another version of lftrt's source"
    if reason:
        required_files = list_network_files(config) + ([record.FILE_NAME] if config.calibration_sha256 else [])
        for name in required_files:
            _require_valid_checksum(stored.has_valid_checksum(name), bundle / name)
        if not can_export:
            raise BundleError(
                f"{bundle} {reason}. Export it again on a machine with PyTorch, and copy it back:\n"
                f"  {_format_export_command(bundle, config, options, chain.gpu)}\n"
                f"Or run {get_install_command('torch')} here, and rebuild again"
            )
        log.info("%s %s, so it is exported again", bundle, reason)
        calibration_options = CalibrationOptions(precomputed=stored.read_calibration())
        policy = OverwritePolicy(overwrite=overwrite)
        source = get_stored_source(bundle, config)
        return build_bundle(source, bundle, options, bundle / WEIGHTS_FILE, calibration_options, policy)

    if is_up_to_date(stored, chain, with_demo=True, retry_failures=True):
        return _reuse_manifest(stored)
    stored.check_replaceable(chain.list_output_files())
    with stored.open_staging_directory() as directory:
        return build_engine(stored.copy_export(directory), chain, stored, with_demo=True)


def load_bundle_network(bundle: Path, manifest: Manifest | None = None) -> tuple["Model", "Network"]:
    from .exporter import load_stored_network

    manifest = manifest or Manifest.read(bundle)
    for name in list_network_files(manifest.recipe):
        _require_valid_checksum(manifest.has_valid_checksum(bundle, name), bundle / name)
    return load_stored_network(bundle, manifest.recipe)


def load_bundle_calibration(bundle: Path, manifest: Manifest | None = None) -> Calibration | None:
    manifest = manifest or Manifest.read(bundle)
    if manifest.recipe.calibration_sha256 is None:
        return None
    _require_valid_checksum(manifest.has_valid_checksum(bundle, record.FILE_NAME), bundle / record.FILE_NAME)
    return Calibration.read(bundle / record.FILE_NAME)


def _open_bundle(bundle: Path, source: ModelSource, weights: Path | None, policy: OverwritePolicy) -> StoredBundle:
    inputs = list(policy.inputs)
    if isinstance(source, NetworkSource) and source.path:
        inputs.append(source.path)
    # The bundle's own weights are written back unchanged. `StoredBundle` still requires --overwrite if their
    # checksum does not match.
    if weights and weights.resolve() != (bundle / WEIGHTS_FILE).resolve():
        inputs.append(weights)
    return StoredBundle(bundle, policy.overwrite, inputs)


def _create_exporter(
    source: ModelSource,
    stored: StoredBundle,
    options: BuildOptions,
    chain: FallbackChain,
    weights: Path | None,
    calibration_options: CalibrationOptions | None,
    policy: OverwritePolicy,
    is_portable: bool = False,
) -> tuple["Exporter", FallbackChain]:
    """Return a calibrated exporter, and `chain` without the strategies that do not apply to its network.

    If `is_portable`, it also writes the graphs for other machines than that of `chain`.
    """
    from .exporter import Exporter

    exporter = Exporter(source, weights, options, chain.gpu)
    if not exporter.has_kernels:
        chain = chain.drop_plugins()
    strategies = list(chain.strategies)
    if is_portable:  # the target may have a newer GPU, which supports the strategies that `chain.gpu` does not
        strategies += [STANDARD_OPS, *(chain.unavailable if chain.gpu else ())]
    fastest = strategies[0]
    graph_files = {strategy.graph_file for strategy in strategies if strategy.graph_file}
    if any(strategy.has_plugins for strategy in strategies):
        graph_files.add(NATIVE_GRAPH)
    exporter.config = replace(exporter.config, backend=fastest.backend, graph_files=sorted(graph_files))
    previous = stored.export or stored.manifest
    if previous and exporter.weights_name == WEIGHTS_FILE and weights and stored.is_generated_file(weights):
        exporter.weights_name = previous.weights_name
    calibration_options = calibration_options or CalibrationOptions()
    previous_config = stored.export.specification if stored.export else None
    if options.frame:
        exporter.search_tile(options, calibration_options, fastest.has_kernels, previous_config)
    uncalibrated_config = previous_config and replace(previous_config, calibration_sha256=None)
    if not policy.replace_bundle and uncalibrated_config != exporter.config:
        _reject_existing_bundle(stored.directory)  # before calibration, which takes minutes
    previous_identity = previous_config and previous_config.versions.get(NETWORK_VERSION_KEY)
    is_same_network = previous_identity == exporter.config.versions.get(NETWORK_VERSION_KEY)
    exporter.calibrate(calibration_options, cached=stored.read_calibration() if is_same_network else None)
    return exporter, chain


def _has_export(stored: StoredBundle, config: ExportConfig) -> bool:
    return stored.export is not None and stored.export.specification == config and stored.has_complete_export()


def _reuse_manifest(stored: StoredBundle) -> Manifest:
    assert stored.manifest
    log.info("%s is up to date", stored.directory)
    return stored.manifest


def _require_valid_checksum(is_valid: bool, file: Path) -> None:
    if not is_valid:
        raise BundleError(f"{file} is missing or corrupt; build the bundle again with `lftrt engine`")


def _reject_existing_bundle(bundle: Path) -> None:
    if (bundle / MANIFEST_FILE).exists() or (bundle / EXPORT_FILE).exists():
        raise InputError(
            f"{bundle} does not match these weights and options; choose another directory for this engine, "
            "or replace that bundle with `make engine`"
        )


def _get_stored_config(stored: StoredBundle) -> ResolvedConfig:
    """Return the configuration of `stored`. If neither manifest is readable, raise the error from reading one."""
    if stored.export:
        return stored.export.specification
    if stored.manifest is None and (stored.directory / EXPORT_FILE).exists():
        return ExportManifest.read(stored.directory).specification
    return (stored.manifest or Manifest.read(stored.directory)).recipe


def _get_rebuild_options(
    stored: StoredBundle, config: ResolvedConfig, backend: str | None, plugins: str | None
) -> BuildOptions:
    """Return the options that reproduce `config`, with `backend` and `plugins` as overrides."""
    previous_backend, previous_plugins = config.backend, config.plugins
    manifest = stored.manifest
    # A CPU engine that was built to test a GPU export does not determine the backend on that GPU.
    if manifest and not (config.gpu and manifest.recipe.gpu is None and find_gpu()):
        previous_backend = manifest.recipe.backend
        previous_plugins = manifest.recipe.plugins if manifest.plugins_were_named else None
    if plugins is None and backend in (None, previous_backend):
        plugins = previous_plugins
    height, width = config.tile
    return BuildOptions(backend or previous_backend, config.precision, plugins, (height, width), config.batch)


def _find_export_incompatibility(stored: StoredBundle, chain: FallbackChain) -> str | None:
    """Return why `stored` needs a new export, or None. The fastest strategy of `chain` is never skipped to avoid it."""
    export = stored.export
    if export is None:
        return f"has no readable {EXPORT_FILE} (bundles of format 1 have none)"
    if corrupt_files := [name for name in export.sha256 if not stored.has_valid_checksum(name)]:
        return f"has a missing or corrupt {corrupt_files[0]}"
    fastest = chain.strategies[0]
    if export.supports(fastest, chain.gpu):
        return None
    export_gpu = export.specification.gpu
    if fastest.has_kernels and (export_gpu is None or fastest.graph_file in export.sha256):
        return f"was exported for {export_gpu or 'no GPU'}, and this machine has {chain.gpu}"
    return f"has no graph for {fastest}"


def _format_export_command(bundle: Path, config: ResolvedConfig, options: BuildOptions, gpu: Gpu | None) -> str:
    """Return the command that exports `bundle` again in place, for `gpu`."""
    source = get_stored_source(bundle, config)
    model = source if isinstance(source, str) else str(source.path)
    command = ["lftrt", "export", model, "-o", str(bundle), "--weights", str(bundle / WEIGHTS_FILE)]
    if gpu:
        command += ["--gpu", gpus.format_gpu_option(gpu)]
    command += ["--backend", options.backend, "--precision", config.precision]
    command += ["--tile", "x".join(map(str, config.tile)), "--batch", str(config.batch)]
    if options.plugins:
        command += ["--plugins", options.plugins]
    if config.calibration_sha256:
        command += ["--calib", str(bundle / record.FILE_NAME)]
    return shlex.join(command)
