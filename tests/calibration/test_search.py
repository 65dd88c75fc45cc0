import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.patches import Patch
from calibration.search import compute_accuracy_loss, find_longest_prefix


@given(name_count=st.integers(0, 40), max_length=st.integers(0, 45))
def test_search_finds_longest_prefix(name_count, max_length):
    names = list(map(str, range(name_count)))
    assert find_longest_prefix(names, lambda prefix: len(prefix) <= max_length) == names[:max_length]


def test_accuracy_loss_reports_worst_scene():
    zero = np.zeros((1, 1, 4, 4))
    patches = [Patch(0, zero, zero), Patch(1, zero, zero), Patch(2, zero, None)]
    outputs, fp32_outputs = [zero + 0.1, zero + 0.02, zero + 0.001], [zero + 0.1, zero + 0.01, zero]
    result = compute_accuracy_loss(patches, outputs, fp32_outputs, border=1)
    assert (result.loss, result.parity) == pytest.approx((20 * np.log10(2), 60))
    assert result.is_within(6.1) and not result.is_within(6)
    assert not compute_accuracy_loss(patches[:1], [zero + np.nan], [zero + 0.1], border=0).is_within(1)
