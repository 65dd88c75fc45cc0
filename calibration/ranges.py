"""Estimates each convolution's INT8 ranges from activation histograms, and the bias that corrects its mean error."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.stats
import torch
from torch import Tensor
from tqdm import tqdm

from export.models.fusing import Convolution, QuantizationConfig
from export.qdq import INT8_MAX, compute_scale

from .patches import Patch, subsample_patches
from .simulation import PrecisionSimulator

log = logging.getLogger("lftrt")

BIN_COUNT = 2048
MAX_HISTOGRAM_ELEMENTS = 2**20  # a larger tensor is subsampled
SAMPLE_STRIDE = 13  # a prime, so that the sample covers every channel
SEARCH_STRIDE = 16  # bins between candidate thresholds
PERCENTILE = 99.99
ERROR_PATCH_COUNT = 2
BIAS_DIGITS = 4

Observer = Callable[[str, Convolution, tuple[Any, ...], Tensor], None]  # a forward hook, with the layer's name first


class Histogram:
    """A histogram of absolute values, whose range grows with the data."""

    def __init__(self) -> None:
        self.counts = np.zeros(BIN_COUNT)
        self.upper_bound = 0.0
        self.amax = 0.0

    def add_values(self, values: Tensor) -> None:
        magnitudes = values.detach().abs().float()
        self.amax = max(self.amax, float(magnitudes.amax()))
        self.upper_bound = self.upper_bound or self.amax
        while self.upper_bound < self.amax:  # doubling merges pairs of existing bins exactly
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), (0, BIN_COUNT // 2))
            self.upper_bound *= 2
        if magnitudes.numel() > MAX_HISTOGRAM_ELEMENTS:
            in_memory_order = magnitudes.as_strided((magnitudes.numel(),), (1,))
            magnitudes = in_memory_order[::SAMPLE_STRIDE]
        self.counts += torch.histc(magnitudes, BIN_COUNT, 0, self.upper_bound or 1).cpu().numpy()

    @property
    def upper_edges(self) -> np.ndarray:
        return np.arange(1, BIN_COUNT + 1) * self.upper_bound / BIN_COUNT


def _compute_percentile_amax(histogram: Histogram) -> float:
    cumulative = histogram.counts.cumsum()
    return float(histogram.upper_edges[np.searchsorted(cumulative, cumulative[-1] * PERCENTILE / 100)])


def _compute_mse_amax(histogram: Histogram) -> float:
    """Return the threshold that minimizes the squared error: step**2 / 12 if rounded, distance**2 if clipped."""
    magnitudes = histogram.upper_edges
    thresholds = magnitudes[SEARCH_STRIDE - 1 :: SEARCH_STRIDE, None]
    errors = np.where(magnitudes > thresholds, (magnitudes - thresholds) ** 2, (thresholds / INT8_MAX) ** 2 / 12)
    return float(thresholds[(errors @ histogram.counts).argmin(), 0])


def _compute_entropy_amax(histogram: Histogram) -> float:
    """Return the threshold that minimizes the KL divergence between `histogram` and its quantized form."""
    counts = histogram.counts.copy()
    counts[0] = counts[1]  # ReLU's zeros are exact at any scale

    def compute_divergence(bin_count: int) -> float:
        in_range = counts[:bin_count]
        levels = np.arange(bin_count) * INT8_MAX // bin_count
        clipped = np.append(in_range[:-1], counts[bin_count - 1 :].sum())
        level_means = np.bincount(levels, in_range) / np.maximum(np.bincount(levels, in_range > 0), 1)
        return float(scipy.stats.entropy(clipped + 1e-9, level_means[levels] * (in_range > 0) + 1e-9))

    bin_count = min(range(INT8_MAX + 1, BIN_COUNT + 1, SEARCH_STRIDE), key=compute_divergence)
    return min(histogram.amax, float(histogram.upper_edges[bin_count - 1]))


AMAX_METHODS: dict[str, Callable[[Histogram], float]] = {
    "minmax": lambda histogram: histogram.amax,
    "percentile": _compute_percentile_amax,
    "entropy": _compute_entropy_amax,
    "mse": _compute_mse_amax,
}


@dataclass(frozen=True)
class RangeEstimate:
    range_method: str
    config: QuantizationConfig
    bias_correction: list[float]
    error_variance: float  # after bias correction, summed over the channels


def estimate_ranges(
    simulator: PrecisionSimulator,
    patches: Sequence[Patch],
    layer_groups: Iterable[Collection[str]],
    range_method: str,
    for_cpu: bool,
) -> dict[str, RangeEstimate]:
    """Estimate the ranges of each layer in `layer_groups` on `patches`.

    The layers of a group consume the same tensor. They share one range, so that it is quantized once. If
    `range_method` is "best", that is the range with the least total error variance.
    """
    groups = list(layer_groups)
    layer_names = [name for group in groups for name in group]
    methods = list(AMAX_METHODS) if range_method == "best" else [range_method]
    configs = _compute_configs(simulator, patches, layer_names, methods, for_cpu)
    estimates = _measure_errors(simulator, subsample_patches(patches, ERROR_PATCH_COUNT), configs)

    selected: dict[str, RangeEstimate] = {}
    for group in groups:
        best = min(methods, key=lambda method: sum(estimates[name][method].error_variance for name in group))
        selected |= {name: estimates[name][best] for name in group}
    return selected


def _compute_configs(
    simulator: PrecisionSimulator, patches: Sequence[Patch], layer_names: list[str], methods: list[str], for_cpu: bool
) -> dict[str, dict[str, QuantizationConfig]]:
    """Return the scales for each of `layer_names`, by each of `methods`."""
    input_histograms = {name: Histogram() for name in layer_names}
    output_histograms = {name: Histogram() for name in layer_names}

    def update_histograms(name: str, layer: Convolution, inputs: tuple[Any, ...], output: Tensor) -> None:
        input_histograms[name].add_values(inputs[0])
        if for_cpu:
            output_histograms[name].add_values(output)

    def estimate_scale(histogram: Histogram, method: str) -> float:
        return compute_scale(torch.tensor(AMAX_METHODS[method](histogram))).item()

    _observe_layers(simulator, patches, layer_names, "ranges", update_histograms)
    return {
        name: {
            method: QuantizationConfig(
                input_scale=estimate_scale(input_histograms[name], method),
                output_scale=estimate_scale(output_histograms[name], method) if for_cpu else None,
            )
            for method in methods
        }
        for name in layer_names
    }


def _measure_errors(
    simulator: PrecisionSimulator, patches: Sequence[Patch], configs: dict[str, dict[str, QuantizationConfig]]
) -> dict[str, dict[str, RangeEstimate]]:
    """Measure the per-channel output error of each of `configs`, by layer and method, on `patches`."""
    means = defaultdict[tuple[str, str], list[Tensor]](list)
    mean_squares = defaultdict[tuple[str, str], list[Tensor]](list)

    def record_errors(name: str, layer: Convolution, inputs: tuple[Any, ...], output: Tensor) -> None:
        non_channel_axes = [0, *range(2, output.ndim)]
        for method, config in configs[name].items():
            # Calling `forward` directly bypasses hooks, so this one cannot run again.
            error = output - layer.quantize(config).forward(*inputs)
            means[name, method].append(error.mean(non_channel_axes))
            mean_squares[name, method].append(error.square_().mean(non_channel_axes))

    def summarize_errors(name: str, method: str) -> RangeEstimate:
        mean = torch.stack(means[name, method]).mean(0)
        mean_square = torch.stack(mean_squares[name, method]).mean(0)
        return RangeEstimate(
            range_method=method,
            config=configs[name][method],
            bias_correction=[float(f"{value:.{BIAS_DIGITS}g}") for value in mean.tolist()],
            error_variance=float((mean_square - mean**2).sum()),
        )

    _observe_layers(simulator, patches, configs, "quantization errors", record_errors)
    return {name: {method: summarize_errors(name, method) for method in methods} for name, methods in configs.items()}


def _observe_layers(
    simulator: PrecisionSimulator,
    patches: Sequence[Patch],
    layer_names: Collection[str],
    label: str,
    observer: Observer,
) -> None:
    log.info("Measuring the %s of %d convolutions", label, len(layer_names))
    fused = simulator.fuse_network(torch.float32)
    for name in layer_names:
        fused.get_submodule(name).register_forward_hook(partial(observer, name))
    for patch in tqdm(patches, label, leave=False, disable=None):
        simulator.predict_luma(fused, [patch])
