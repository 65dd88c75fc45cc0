"""The parity check: builds an engine, runs it once, and compares the result with PyTorch's stored outputs."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from export import parity
from export.builders import BUILDERS
from export.builders.base import BuildInputs
from export.parity import Batch, read_inputs, read_outputs
from runtime.backends import open_runner
from runtime.errors import BackendError, ParityError
from runtime.manifest import BuildConfig, Manifest, Parity

from .config import (
    FP16_BASELINE,
    INPUTS_FILE,
    MAIN_NETWORK,
    OUTPUTS_FILES,
    TEST_NETWORK,
    TIMING_CACHE_FILE,
    StagedExport,
)
from .isolation import run_in_subprocess

log = logging.getLogger("lftrt")

Result = TypeVar("Result")

INT8_TOLERANCE = 3.0  # dB below the simulated PSNR; rounding errors vary between runs, but their magnitude does not


class Int8Error(ParityError):
    """An INT8 failure of a build strategy that has just passed in FP16."""


@dataclass(frozen=True)
class EngineRunResult:
    outputs: Batch
    has_requested_precision: bool
    latency_ms: float | None  # None unless the run was timed
    capture_failure: str | None


def build_and_run_engine(
    source: BuildInputs, config: BuildConfig, inputs: Batch, *, timed: bool = False
) -> EngineRunResult:
    """Build an engine from `source` with `config`, and run it on `inputs`."""
    return run_isolated_if_on_gpu(config, _build_and_run, source, config, inputs, timed)


def run_isolated_if_on_gpu(config: BuildConfig, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` with `arguments`, in a subprocess if `config` has a GPU.

    A GPU library may crash, never unregisters a plugin, and cannot recover from a kernel fault.
    """
    return run_in_subprocess(function, *arguments) if config.gpu else function(*arguments)


def _build_and_run(source: BuildInputs, config: BuildConfig, inputs: Batch, timed: bool) -> EngineRunResult:
    BUILDERS[config.backend].build(source, config)
    runner = open_runner(source.directory, config, source.graph)
    return EngineRunResult(
        outputs=runner(inputs),
        has_requested_precision=config.precision == "fp32" or runner.has_layers_in(config.precision),
        latency_ms=runner.measure_latency().median_ms if timed else None,
        capture_failure=runner.capture_failure,
    )


class EngineValidator:
    """Builds each network variant of `staged` with `config`, and keeps the main engine in `staged.directory`."""

    def __init__(self, staged: StagedExport, config: BuildConfig, launch_configs: dict[str, str]) -> None:
        self._staged = staged
        self._config = config
        self._launch_configs = launch_configs
        self._signature = staged.export.get_signature(BUILDERS[config.backend].engine_file)
        self._inputs = read_inputs(staged.directory / INPUTS_FILE)

    def build_and_validate(self) -> Manifest:
        """Return the engine's manifest, with only the export's checksums, or raise ParityError or BackendError."""
        export, precision = self._staged.export, self._config.precision
        # The test network is first: it builds fastest, and separates a faulty strategy from an INT8 failure.
        test_network_parity = self._validate_test_network() if OUTPUTS_FILES[TEST_NETWORK] in export.sha256 else None
        try:
            result, measured = self._validate_main_network()
        except (BackendError, ParityError) as error:
            if precision == "int8" and test_network_parity:
                raise Int8Error(f"{error}, in INT8 only: the same build strategy passes in FP16") from error
            raise
        fp16_latency_ms = None
        if precision == "int8" and export.has_variant(FP16_BASELINE):
            log.info("Building an FP16 engine, to measure the INT8 speedup")
            fp16_latency_ms = self._run_temporary_engine(FP16_BASELINE, timed=True).latency_ms
        assert result.latency_ms is not None
        return Manifest(
            recipe=self._config,
            graph=self._signature,
            weights_name=export.weights_name,
            overlap=export.overlap,
            margin=export.margin,
            parity=measured,
            witness_parity=test_network_parity,
            latency_ms=result.latency_ms,
            fp16_latency_ms=fp16_latency_ms,
            sha256=export.sha256,
            capture_failure=result.capture_failure,
            launch_shapes=self._launch_configs,
            parameter_count=export.parameter_count,
            flop_count=export.flop_count,
        )

    def _validate_test_network(self) -> Parity:
        """Check with random weights. Below FP32, a wrong kernel can pass if trained weights barely use its output."""
        log.info("Checking the kernels with random weights, for which every branch affects the output")
        result = self._run_temporary_engine(TEST_NETWORK)
        return self._check_parity(result, TEST_NETWORK, "fp16", "with random test weights, the engine")

    def _validate_main_network(self) -> tuple[EngineRunResult, Parity]:
        config = self._config
        log.info("Building the engine, and checking it against PyTorch FP32")
        result = build_and_run_engine(
            self._get_source(MAIN_NETWORK, self._staged.directory), config, self._inputs, timed=True
        )
        if not result.has_requested_precision:
            raise ParityError(f"{config.library} built no {config.precision} layer on this machine")
        measured = self._check_parity(result, MAIN_NETWORK, config.precision, "the engine")
        # The INT8 accuracy budget was met in simulation, so it holds only if the engine is no noisier.
        simulated_psnr = self._staged.export.simulated_int8_psnr
        if simulated_psnr is not None and measured.psnr < simulated_psnr - INT8_TOLERANCE:
            raise ParityError(
                f"the engine's PSNR against PyTorch FP32 is {measured.psnr:.1f} dB, and calibration predicts "
                f"{simulated_psnr:.1f} dB (tolerance {INT8_TOLERANCE:g} dB), so --budget may be exceeded"
            )
        return result, measured

    def _check_parity(self, result: EngineRunResult, variant: str, precision: str, subject: str) -> Parity:
        expected = read_outputs(self._staged.directory / OUTPUTS_FILES[variant])
        measured = parity.compute_parity(result.outputs, expected)
        if not parity.is_within_tolerance(measured, precision):
            raise ParityError(f"{subject} differs from PyTorch FP32: {parity.format_parity(measured, precision)}")
        return measured

    def _run_temporary_engine(self, variant: str, timed: bool = False) -> EngineRunResult:
        """Build and run `variant` in FP16, and discard its engine."""
        with tempfile.TemporaryDirectory() as directory:
            if self._staged.export.has_variant(variant):
                shutil.copytree(self._staged.directory / variant, directory, dirs_exist_ok=True)
            config = replace(self._config, precision="fp16")
            return build_and_run_engine(self._get_source(variant, Path(directory)), config, self._inputs, timed=timed)

    def _get_source(self, variant: str, directory: Path) -> BuildInputs:
        fuse = partial(_fuse_variant, self._staged, variant)
        timing_cache = self._staged.directory / TIMING_CACHE_FILE
        return BuildInputs(directory, self._signature, fuse, timing_cache, self._launch_configs)


def _fuse_variant(staged: StagedExport, variant: str, target: Any) -> Any:
    from .exporter import load_fuse_function  # imports PyTorch, which only a strategy without a graph file needs

    return load_fuse_function(staged, variant)(target)
