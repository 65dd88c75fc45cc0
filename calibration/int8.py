"""Quantizes as many multiply-accumulates (MACs) to INT8 as the accuracy budget and the reformat cost allow."""

import functools
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from export.evaluation_protocol import get_protocol
from export.models.fusing import round_up
from export.parity import compute_psnr
from runtime.errors import ParityError

from .dataflow import Dataflow, trace_dataflow
from .patches import Patch, PatchSplit
from .ranges import estimate_ranges
from .record import Calibration, LayerQuantization
from .search import AccuracyLoss, compute_accuracy_loss, find_longest_prefix
from .simulation import PrecisionSimulator, find_convolutions, quantize_layer

log = logging.getLogger("lftrt")

MIN_MAC_FRACTION = 0.001  # a smaller layer is not worth measuring
BUDGET_FRACTION = 0.7  # the rest is a margin for scenes outside the calibration data
# The MACs that take as long as reformatting one element. A reformat moves 3 bytes per element, and both an H100 and
# an Orin execute about 64 FP16 MACs per byte of memory traffic.
GPU_REFORMAT_MACS = 3 * 64
CPU_REFORMAT_MACS = 16
PROBE_SIZE_DIVISOR = 3  # of the patch size; sensitivity analysis runs the network once per layer, so probes are small
BORDER_DIVISOR = 5  # of the patch size; it caps the border, so that most of a patch is scored


def select_int8_layers(simulator: PrecisionSimulator, patches: PatchSplit, calibration: Calibration) -> Calibration:
    """Return `calibration` with each eligible layer's quantization, and the accuracy loss on `patches.validation`."""
    key = calibration.source
    model = simulator.model
    probe_size = round_up(model.calibration_patch_size // PROBE_SIZE_DIVISOR, model.tile_multiple)
    probes = _crop_probes(patches.calibration, probe_size)
    dataflow, mac_fractions = _analyze_network(simulator, probes[0])
    eligible = _find_eligible_layers(simulator, mac_fractions, calibration.fp32_stages)
    reformat_macs = CPU_REFORMAT_MACS if key.for_cpu else GPU_REFORMAT_MACS
    candidates = _calibrate_layers(simulator, patches, calibration, dataflow, eligible, mac_fractions)
    candidates = _rank_by_sensitivity(simulator, probes, candidates)

    def enable_int8(allowed: Sequence[str]) -> Calibration:
        # If no layer is profitable, INT8 was still requested. A GPU build then reports that it gave no speedup.
        int8_layers = dataflow.select_profitable_layers(allowed, reformat_macs) or allowed
        # CPU kernels do not fuse skip connections, so quantizing one would only add noise.
        shared_qdq_layers = set() if key.for_cpu else dataflow.find_shared_qdq_layers(int8_layers)
        layers = {
            name: replace(layer, int8=name in int8_layers, shares_input=name in shared_qdq_layers)
            for name, layer in candidates.items()
        }
        return replace(calibration, layers=layers)

    expected = simulator.predict_luma(simulator.fuse_network(torch.float32), patches.validation)
    border = min(get_protocol(simulator.network.geometry).border, model.calibration_patch_size // BORDER_DIVISOR)

    @functools.cache
    def measure_loss(int8_layers: tuple[str, ...]) -> AccuracyLoss:
        trial = enable_int8(int8_layers)
        actual = simulator.predict_luma(simulator.fuse_with_calibration(trial), patches.validation)
        loss = compute_accuracy_loss(patches.validation, actual, expected, border)
        log.info("  %.0f%% of the multiply-adds in INT8: %s", 100 * trial.int8_mac_fraction, loss)
        return loss

    def is_within_budget(allowed: Sequence[str]) -> bool:
        return measure_loss(enable_int8(allowed).int8_layer_names).is_within(BUDGET_FRACTION * key.budget)

    log.info("Searching under a budget of %g dB", key.budget)
    ranked = list(candidates)
    if not (allowed := find_longest_prefix(ranked, is_within_budget)):
        raise ParityError(
            f"INT8 cannot meet --budget {key.budget:g} dB with a safety margin: the least sensitive layer alone gives "
            f"{measure_loss((ranked[0],))}; raise --budget, or use --precision fp16"
        )
    selected = enable_int8(allowed)
    shared_qdq_layers = [name for name, layer in selected.layers.items() if layer.shares_input]
    log.info(
        "%d convolutions in INT8, with %d reformats to and from floating point",
        len(selected.int8_layer_names),
        len(dataflow.list_reformats(selected.int8_layer_names, shared_qdq_layers)),
    )
    return replace(selected, score=measure_loss(selected.int8_layer_names))


def _crop_probes(patches: Sequence[Patch], size: int) -> list[Patch]:
    """Crop the least and the most textured of `patches` to `size` pixels square."""
    by_texture = sorted(patches, key=lambda patch: patch.statistics.texture)
    return [replace(patch, frame=patch.frame[..., :size, :size]) for patch in (by_texture[0], by_texture[-1])]


def _analyze_network(simulator: PrecisionSimulator, patch: Patch) -> tuple[Dataflow, dict[str, float]]:
    """Trace the network on `patch`. Return its dataflow, and each convolution's fraction of its MACs."""
    fused = simulator.fuse_network(torch.float32)
    with FlopCounterMode(display=False) as counter:
        simulator.predict_luma(fused, [patch])
    total_macs = counter.get_total_flops() / 2
    dataflow = trace_dataflow(fused, lambda: simulator.predict_luma(fused, [patch]))
    return dataflow, {name: count / total_macs for name, count in dataflow.mac_counts.items()}


def _find_eligible_layers(
    simulator: PrecisionSimulator, mac_fractions: dict[str, float], fp32_submodules: Collection[str]
) -> list[str]:
    """Return the convolutions that can be INT8. Those that an FP16 engine keeps in FP32 are too sensitive."""
    names = [
        name
        for name, layer in find_convolutions(simulator.fuse_network(torch.float16, fp32_submodules)).items()
        if mac_fractions[name] >= MIN_MAC_FRACTION and layer.weight.dtype == torch.float16 and not layer.transposed
    ]
    if not names:
        raise ParityError("with these weights, every convolution must stay in FP32; use --precision fp16")
    return names


def _calibrate_layers(
    simulator: PrecisionSimulator,
    patches: PatchSplit,
    calibration: Calibration,
    dataflow: Dataflow,
    layer_names: list[str],
    mac_fractions: dict[str, float],
) -> dict[str, LayerQuantization]:
    key = calibration.source
    groups = [sorted(consumers) for edge in dataflow.edges if (consumers := edge.consumers.intersection(layer_names))]
    estimates = estimate_ranges(simulator, patches.calibration, groups, range_method=key.ranges, for_cpu=key.for_cpu)
    return {
        name: LayerQuantization(
            int8=True,
            input_scale=estimate.config.input_scale,
            range_method=estimate.range_method,
            bias_correction=estimate.bias_correction,
            share=mac_fractions[name],
            parity=0,
            output_scale=estimate.config.output_scale,
        )
        for name, estimate in estimates.items()
    }


def _rank_by_sensitivity(
    simulator: PrecisionSimulator, probes: list[Patch], candidates: dict[str, LayerQuantization]
) -> dict[str, LayerQuantization]:
    """Set the `parity` of each of `candidates`, quantized alone, on `probes`. Sort them by ascending noise per MAC."""
    fused = simulator.fuse_network(torch.float32)
    expected = np.array(simulator.predict_luma(fused, probes))
    measured = {}
    for name, candidate in tqdm(candidates.items(), "sensitivity", leave=False, disable=None):
        fp32_layer = fused.get_submodule(name)
        fused.set_submodule(name, quantize_layer(fp32_layer, candidate))
        measured[name] = replace(
            candidate, parity=compute_psnr(np.array(simulator.predict_luma(fused, probes)), expected)
        )
        fused.set_submodule(name, fp32_layer)

    def compute_noise_per_mac(name: str) -> float:
        return float(10 ** (-measured[name].parity / 10) / measured[name].share)

    return {name: measured[name] for name in sorted(measured, key=compute_noise_per_mac)}
