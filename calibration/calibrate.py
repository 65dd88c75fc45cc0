"""Selects which submodules of a network run in FP32, FP16 and INT8."""

import logging

import numpy as np

from export.models.model import Model
from export.models.network import Network
from export.scenes import SceneRenderer
from runtime.errors import InputError
from runtime.geometry import Geometry

from . import fp16, int8
from .options import CalibrationOptions
from .patches import sample_patches
from .record import Calibration, CalibrationKey
from .simulation import PrecisionSimulator

log = logging.getLogger("lftrt")

PATCH_COUNTS = {"fp16": fp16.PATCH_COUNT, "int8": 6}  # in each of the calibration and validation sets
SCENE_SEED = 2


def calibrate_network(
    model: Model,
    network: Network,
    weights_sha256: str,
    precision: str,
    options: CalibrationOptions,
    cached: Calibration | None,
    *,
    on_cpu: bool = False,
) -> Calibration | None:
    """Calibrate `network` for `precision`, or return None for FP32.

    Return `cached` instead if it has the same weights, data and `options`.
    """
    if precision == "fp32":
        if options.load_scenes or options.precomputed:
            raise InputError("--calib requires --precision fp16 or int8, got fp32; set the precision")
        return None
    for_cpu = on_cpu and precision == "int8"
    if options.precomputed:
        _check_compatibility(options.precomputed.source, weights_sha256, precision, for_cpu)
        return options.precomputed
    if options.load_scenes is None and precision == "int8":
        raise InputError(
            "INT8 calibration requires representative light fields; pass --calib SCENE... (CALIB= in make)"
        )
    if not options.budget >= 0:
        raise InputError(f"--budget must be a PSNR loss of 0 dB or more, got {options.budget:g}")

    geometry = network.geometry
    patch_size = model.calibration_patch_size
    scenes = options.load_scenes(geometry) if options.load_scenes else [_render_scene(geometry, patch_size)]
    patches = sample_patches(scenes, geometry, patch_size, PATCH_COUNTS[precision])
    key = CalibrationKey(
        weights_sha256=weights_sha256,
        data_sha256=patches.sha256,
        precision=precision,
        budget=options.budget,
        ranges=options.range_method,
        for_cpu=for_cpu,
    )
    if cached and cached.source == key:
        return cached

    simulator = PrecisionSimulator(model, network)
    fp32_submodules = [] if for_cpu else fp16.select_fp32_submodules(simulator, patches)
    calibration = Calibration(key, fp32_submodules)
    return int8.select_int8_layers(simulator, patches, calibration) if precision == "int8" else calibration


def _check_compatibility(key: CalibrationKey, weights_sha256: str, precision: str, for_cpu: bool) -> None:
    """Raise InputError unless the calibration file with `key` applies to this build."""
    if (key.weights_sha256, key.precision) != (weights_sha256, precision):
        raise InputError(
            f"the calibration file is for weights {key.weights_sha256[:12]} in {key.precision}, "
            f"expected weights {weights_sha256[:12]} in {precision}; pass --calib SCENE..."
        )
    if key.for_cpu and not for_cpu:
        raise InputError("the calibration file is for INT8 on a CPU, which a GPU cannot run; pass --calib SCENE...")
    if for_cpu and not key.for_cpu:
        log.warning(
            "This calibration is for a GPU: a CPU reproduces its accuracy, but needs --calib SCENE... for speed"
        )


def _render_scene(geometry: Geometry, patch_size: int) -> np.ndarray:
    """Render a synthetic scene that holds 2x2 patches of `patch_size`."""
    size = 2 * patch_size * geometry.scale
    return SceneRenderer(SCENE_SEED).render(geometry.views_out, size, size)
