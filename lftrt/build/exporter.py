"""The stages of a build that need PyTorch: calibration, ONNX export, and the parity check's reference outputs."""

import hashlib
import importlib.metadata
import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from calibration import record
from calibration.calibrate import calibrate_network
from calibration.options import CalibrationOptions
from calibration.record import Calibration
from calibration.simulation import PrecisionSimulator, find_convolutions, fuse_calibrated
from export import parity
from export.checkpoint import read_checkpoint
from export.graph_diagnosis import explain_export_error, verify_graph
from export.graph_files import NATIVE_GRAPH, STANDARD_GRAPH
from export.models import find_model
from export.models.captured.network import CapturedNetwork
from export.models.model import Model
from export.models.network import Network
from export.models.source import ModelSource, NetworkSource
from export.onnx_graph import check_tensorrt_ops, write_graphs
from export.parity import Batch, write_inputs, write_outputs
from export.target import FuseFunction, Target
from plugins.adapter.compiled_kernel import PTX_CAPABILITY
from runtime.errors import InputError
from runtime.gpu import Gpu
from runtime.image import RGB_TO_YCBCR, YCBCR_OFFSETS, extract_planes
from runtime.manifest import (
    NETWORK_FILE,
    PACKAGED_WEIGHTS,
    PRECISIONS,
    STARTER_WEIGHTS,
    WEIGHTS_FILE,
    EngineSignature,
    ResolvedConfig,
    compute_sha256,
    describe_weights,
)

from . import demo, tile_search
from .config import (
    FP16_BASELINE,
    INPUTS_FILE,
    MAIN_NETWORK,
    MAX_BATCH,
    NETWORK_VERSION_KEY,
    OUTPUTS_FILES,
    RAW_INPUT_FILE,
    TEST_NETWORK,
    BuildOptions,
    ExportConfig,
    ExportManifest,
    StagedExport,
    compute_source_digest,
    get_stored_source,
)
from .tile_cost import compute_saturating_batch

log = logging.getLogger("lftrt")

MIN_TILE = 4
VERSIONED_LIBRARIES = ("torch", "triton", "onnx", "onnxscript")  # their versions affect an export
TENSOR_AXES = "batch, view row, view column, [Cb and Cr,] height, width"


class Exporter:
    """Resolves `options` to `config`, which is fast. `search_tile` and `calibrate` complete it, and `write` exports."""

    def __init__(self, source: ModelSource, weights: Path | None, options: BuildOptions, gpu: Gpu | None) -> None:
        _validate_options(options)
        model, network, tensors = _load_network(source, weights, options)
        self._model, self._network = model, network
        self._captured = network if isinstance(network, CapturedNetwork) else None
        self.has_kernels = network.has_kernels
        min_batch, *default_tile = self._captured.size if self._captured else (1, model.tile, model.tile)
        tile = list(options.tile or default_tile)
        _validate_size(model, tile, options.batch or 1)
        pixels_per_tile = self._network.geometry.views_out**2 * tile[0] * tile[1]
        self._weights = _serialize_weights(tensors)
        self._calibration: Calibration | None = None
        self.weights_name = _get_weights_name(source, model, weights, self._weights)
        versions = {name: importlib.metadata.version(name) for name in VERSIONED_LIBRARIES}
        if self._captured:
            versions[NETWORK_VERSION_KEY] = self._captured.identity
        self.config = ExportConfig(
            model=model.name,
            weights_sha256=hashlib.sha256(self._weights).hexdigest(),
            tile=tile,
            batch=options.batch or min(max(compute_saturating_batch(pixels_per_tile, gpu), min_batch), MAX_BATCH),
            precision=options.precision or ("fp16" if gpu else "fp32"),  # a CPU is slower in FP16
            backend=options.backend,
            plugins=options.plugins,
            gpu=gpu,
            graph_files=[],
            versions=versions | {"lftrt": compute_source_digest(model.name)},
        )

    def search_tile(
        self,
        options: BuildOptions,
        calibration_options: CalibrationOptions,
        uses_kernels: bool,
        previous: ExportConfig | None,
    ) -> None:
        """Choose the tile and the batch for `options.frame`, or reuse those of `previous` if its search was equal."""
        self.config = tile_search.fit_config_to_frame(
            self.config, self._model, self._network, options, calibration_options, uses_kernels, previous
        )

    def calibrate(self, options: CalibrationOptions, cached: Calibration | None) -> None:
        model, network, config = self._model, self._network, self.config
        if self._captured:
            self._captured.select_size((config.batch, config.tile[0], config.tile[1]))
        if config.frame and config.precision == "fp32":
            options = replace(options, load_scenes=None)  # they were only for the tile search
        self._calibration = calibrate_network(
            model, network, config.weights_sha256, config.precision, options, cached, on_cpu=not config.gpu
        )
        if self._calibration:
            _validate_calibration(self._calibration, model.fuse(network, Target()))
            digest = hashlib.sha256(self._calibration.serialize()).hexdigest()
            self.config = replace(config, calibration_sha256=digest)

    def write(self, directory: Path) -> StagedExport:
        model, config = self._model, self.config
        (directory / WEIGHTS_FILE).write_bytes(self._weights)
        if self._calibration:
            (directory / record.FILE_NAME).write_bytes(self._calibration.serialize())
        inputs, outputs = self._network.get_graph_shapes(config.batch, *config.tile)
        signature = EngineSignature("", inputs, outputs)
        quarter_tile = min(config.tile) // 4
        overlap = min(model.overlap, quarter_tile)
        margin = min(model.margin, quarter_tile)

        log.info("Running PyTorch FP32, for the parity check")
        simulated_int8_psnr = self._write_reference_data(directory, parity.render_synthetic_batch(signature))
        demo.write_scene(directory, signature.geometry, _compute_demo_size(config, overlap, margin))
        metadata = _create_onnx_metadata(config, signature, self.weights_name, overlap, margin)
        try:
            self._write_graphs(directory, signature, metadata)
        except torch.onnx.OnnxExporterError as error:
            if self._captured and (explanation := explain_export_error(self._captured.graph, error)):
                raise explanation from error
            raise
        if self._captured:
            (directory / NETWORK_FILE).write_bytes(self._captured.serialize())

        files = sorted(path for path in directory.rglob("*") if path.is_file())
        export = ExportManifest(
            specification=config,
            inputs=inputs,
            outputs=outputs,
            weights_name=self.weights_name,
            overlap=overlap,
            margin=margin,
            simulated_int8_psnr=simulated_int8_psnr,
            sha256={path.relative_to(directory).as_posix(): compute_sha256(path) for path in files},
            ptx_capability=PTX_CAPABILITY,
            has_kernels=self.has_kernels,
            **(asdict(self._captured.complexity) if self._captured else {}),
        )
        export.write(directory)
        return StagedExport(directory, export, self._calibration)

    def _write_reference_data(self, directory: Path, inputs: Batch) -> float | None:
        """Write `inputs` and PyTorch's outputs to `directory`. For INT8, return the PSNR of simulated quantization."""
        model, network, calibration = self._model, self._network, self._calibration
        (directory / INPUTS_FILE).parent.mkdir()
        write_inputs(inputs, directory / INPUTS_FILE)
        for name, values in inputs.items():
            (directory / RAW_INPUT_FILE.format(name=name)).write_bytes(values.tobytes())
        expected = network.run(inputs)
        write_outputs(expected, directory / OUTPUTS_FILES[MAIN_NETWORK])
        if self._captured:
            _check_captured_network(self._captured, inputs, expected)
        if self.config.precision != "fp32" and model.create_test_network:
            write_outputs(model.create_test_network(network).run(inputs), directory / OUTPUTS_FILES[TEST_NETWORK])
        if self.config.precision != "int8":
            return None
        assert calibration
        simulator = PrecisionSimulator(model, network)
        run_simulated = simulator.create_runner(simulator.fuse_with_calibration(calibration))
        return parity.compute_parity(run_simulated(inputs), expected).psnr

    def _write_graphs(self, directory: Path, signature: EngineSignature, metadata: dict[str, str]) -> None:
        config = self.config
        if not config.graph_files:
            return
        log.info("Exporting the network to ONNX")
        get_fuse = partial(_get_fuse_function, self._model, self._network, self._calibration)
        files = config.graph_files
        write_graphs(get_fuse(MAIN_NETWORK), config, signature, directory, files, metadata, skip_duplicates=True)
        if self._captured and config.backend == "tensorrt" and STANDARD_GRAPH in files:
            check_tensorrt_ops(directory / STANDARD_GRAPH)
        # No strategy builds from the native graph, which is for other tools.
        files = [file for file in files if file != NATIVE_GRAPH and (directory / file).exists()]
        fp16_variants = []
        if config.precision != "fp32" and self._model.create_test_network:
            fp16_variants.append(TEST_NETWORK)
        if config.precision == "int8" and config.gpu:
            fp16_variants.append(FP16_BASELINE)
        for variant in fp16_variants:
            log.info("Exporting %s", variant)
            (directory / variant).mkdir()
            write_graphs(get_fuse(variant), replace(config, precision="fp16"), signature, directory / variant, files)


def load_stored_network(bundle: Path, config: ResolvedConfig) -> tuple[Model, Network]:
    """Load the network of `bundle`, which has `config`. A user's code is not needed."""
    return _load_network(get_stored_source(bundle, config), bundle / WEIGHTS_FILE, BuildOptions())[:2]


def _load_network(
    source: ModelSource, weights: Path | None, options: BuildOptions
) -> tuple[Model, Network, dict[str, Tensor]]:
    if isinstance(source, str):
        model = find_model(source)
        return model, *model.load(weights, options.weights_key)
    from export.imported import import_network  # imports einops, which lftrt's own models do not need

    return import_network(source, weights, options.weights_key, options.tile, options.batch)


def load_fuse_function(staged: StagedExport, variant: str) -> FuseFunction:
    """Load the weights of `staged`, and return the function that fuses the network `variant`."""
    model, network = load_stored_network(staged.directory, staged.export.specification)
    return _get_fuse_function(model, network, staged.calibration, variant)


def _get_fuse_function(model: Model, network: Network, calibration: Calibration | None, variant: str) -> FuseFunction:
    if variant == TEST_NETWORK:
        assert model.create_test_network
        return partial(model.fuse, model.create_test_network(network))
    if variant == FP16_BASELINE and calibration:
        calibration = replace(calibration, layers={})
    return partial(fuse_calibrated, model, network, calibration)


def _check_captured_network(network: CapturedNetwork, inputs: Batch, expected: Batch) -> None:
    """Check the graph of `network`, and its calling convention, on the parity check's `inputs` and `expected`."""
    from export.imported.adapter import ModuleAdapter

    if network.reference is not None:
        verify_graph(network, inputs, expected)
    if isinstance(network.reference, ModuleAdapter):
        ground_truth = next(parity.iterate_synthetic_scenes(network.geometry, network.size[1:]))
        network.reference.check_quality(inputs, expected["luma_out"], extract_planes(ground_truth)["luma"])


def _validate_options(options: BuildOptions) -> None:
    if options.precision not in (None, *PRECISIONS):
        raise InputError(f"--precision must be one of {', '.join(PRECISIONS)}, got '{options.precision}'")
    if options.tile and min(options.tile) < MIN_TILE:
        raise InputError(f"--tile must be at least {MIN_TILE}, got {options.tile[0]}x{options.tile[1]}")
    if options.batch is not None and not 1 <= options.batch <= MAX_BATCH:
        raise InputError(f"--batch must be from 1 to {MAX_BATCH}, got {options.batch}")
    tile_search.validate_options(options)


def _validate_size(model: Model, tile: list[int], batch: int) -> None:
    height, width = tile
    if any(size % model.tile_multiple for size in tile):
        raise InputError(
            f"--tile must be a multiple of {model.tile_multiple} for {model.name}, got {height}x{width}; "
            "frames can have any size"
        )
    if (pixel_count := batch * height * width) > model.max_pixels:
        raise InputError(
            f"--batch times the area of --tile must be at most {model.max_pixels} for {model.name}, got {pixel_count}"
        )


def _validate_calibration(calibration: Calibration, fused: torch.nn.Module) -> None:
    """Raise InputError unless `calibration`, which a user may have edited, matches the layers of `fused`."""
    errors = [f"`fp32_stages` has '{stage}'" for stage in calibration.fp32_stages if stage not in fused.parts]  # type: ignore[operator]
    layers = find_convolutions(fused)
    for name, layer in calibration.layers.items():
        if name not in layers:
            errors.append(f"`layers` has '{name}'")
        elif layer.int8 and (actual := len(layer.bias_correction)) != (expected := len(layers[name].weight)):
            errors.append(f"the `bias_correction` of '{name}' has {actual} values, expected {expected}")
    if errors:
        raise InputError(
            f"the calibration does not match this network: {errors[0]}; calibrate again with --calib SCENE..."
        )


def _compute_demo_size(config: ExportConfig, overlap: int, margin: int) -> list[int]:
    """Return a view size of 2x2 tiles, so that the demo shows any seams, or of one large tile with `config.frame`."""
    padding = 4 * margin  # the mirrored margins, and as much again for LFAMF's shift of its corner views
    if config.frame:
        return [min(size - padding, length) for size, length in zip(config.tile, config.frame.size, strict=True)]
    return [2 * size - overlap - padding for size in config.tile]


def _get_weights_name(source: ModelSource, model: Model, path: Path | None, content: bytes) -> str:
    """Return the file name of `path`, or the name of the packaged weights that equal `content`."""
    if isinstance(source, NetworkSource):
        name = (path or source.path or Path("nn.Module")).name
        return f"./{name}" if name in PACKAGED_WEIGHTS else name
    if path is None:
        return STARTER_WEIGHTS
    for name, packaged_file in model.shipped_weights.items():
        if packaged_file.is_file() and content == _serialize_weights(read_checkpoint(packaged_file)):
            return name
    return path.name


def _serialize_weights(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(dict(sorted(tensors.items())))


def _create_onnx_metadata(
    config: ExportConfig, signature: EngineSignature, weights_name: str, overlap: int, margin: int
) -> dict[str, str]:
    """Return the properties that make an ONNX file usable without the rest of its bundle."""
    geometry = signature.geometry
    views_in, views_out = geometry.views_in, geometry.views_out
    height, width = config.tile
    formulas = [
        f"{name} = {offset:.6f} {red:+.6f} R {green:+.6f} G {blue:+.6f} B"
        for name, offset, (red, green, blue) in zip(("luma", "Cb", "Cr"), YCBCR_OFFSETS, RGB_TO_YCBCR, strict=True)
    ]
    return {
        "model": f"{config.model}: {views_in}x{views_in} views to {views_out}x{views_out}, at {geometry.scale}x",
        "exported by": f"lftrt {config.versions['lftrt']}",
        "weights": f"{describe_weights(weights_name)} (SHA-256 {config.weights_sha256})",
        "precision": config.precision,
        "tensors": f"FP32, with the axes ({TENSOR_AXES}). Images are in [0, 1], and outputs are not clipped",
        "colour": f"MATLAB's rgb2ycbcr, for R, G and B in [0, 1]: {'; '.join(formulas)}",
        "tiling": (
            f"Mirror {margin} input pixels around a frame, and cover it with {height}x{width} tiles that overlap by "
            f"{overlap} or more. Blend them, weighting a pixel along each axis by the square of its distance from its "
            "tile's edge"
        ),
    }
