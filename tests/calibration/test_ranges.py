import numpy as np
import pytest
import torch

from calibration.options import RANGE_METHODS
from calibration.ranges import AMAX_METHODS, Histogram
from export import qdq


def test_amax_methods_match_numpy_and_brute_force():
    values = torch.tensor(np.random.default_rng(0).laplace(size=200_000), dtype=torch.float32)
    histogram = Histogram()
    for chunk in values[values.abs().argsort()].chunk(7):  # each chunk exceeds the previous maximum
        histogram.add_values(chunk)
    amax = {name: method(histogram) for name, method in AMAX_METHODS.items()}

    def compute_mse(threshold):
        return (qdq.FakeQuantize(qdq.compute_scale(torch.tensor(threshold)))(values) - values).square().mean()

    assert histogram.counts.sum() == len(values) and amax["minmax"] == values.abs().max()
    assert amax["percentile"] == pytest.approx(np.percentile(values.abs(), 99.99), rel=0.01)
    assert compute_mse(amax["mse"]) < 1.02 * min(map(compute_mse, np.linspace(1, 15, 57)))
    assert np.percentile(values.abs(), 99) < amax["entropy"] <= 1.01 * amax["minmax"]


def test_subsampling_covers_all_channels_and_keeps_amax():
    values = torch.arange(1.0, 65).reshape(1, 64, 1, 1, 1).repeat(1, 1, 7, 49, 64)
    values[0, 1, 0, 0, 0] = 80
    histogram = Histogram()
    histogram.add_values(values.contiguous(memory_format=torch.channels_last_3d))
    assert histogram.amax == 80 and np.count_nonzero(histogram.counts) == 64


def test_cli_choices_list_every_method():
    assert ("best", *AMAX_METHODS) == RANGE_METHODS


@pytest.mark.parametrize("method", AMAX_METHODS)
def test_all_zero_activation_gets_minimum_scale(method):
    histogram = Histogram()
    histogram.add_values(torch.zeros(9))
    assert qdq.compute_scale(torch.tensor(AMAX_METHODS[method](histogram))) == qdq.MIN_SCALE
