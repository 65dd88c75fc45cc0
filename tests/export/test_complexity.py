"""Parameter and FLOP counts, against closed forms."""

import pytest
import torch
from torch import nn

from export.complexity import Complexity, count_complexity
from plugins.mamba import selective_scan_fn


class Scan(nn.Module):
    def forward(self, u, a, b, skip):
        return selective_scan_fn(u, u, a, b, b, skip)


def test_layer_counts_match_closed_form():
    network = nn.Sequential(
        nn.Conv2d(4, 6, 3, padding=1, groups=2, bias=False),
        nn.ReLU(),
        nn.ConvTranspose2d(6, 3, 2, stride=2, bias=False),
        nn.Linear(20, 7, bias=False),
        nn.Flatten(),
        nn.Linear(420, 5, bias=False),
    )
    expected = Complexity(108 + 72 + 140 + 2100, 2 * (100 * 108 + 100 * 72 + 60 * 140 + 2100))
    assert count_complexity(network, torch.ones(2, 4, 10, 10)) == expected


def test_fused_attention_is_counted():
    token_count, width, hidden = 12, 16, 32
    layer = nn.TransformerEncoderLayer(width, 2, hidden, batch_first=True).eval()
    expected = token_count * (4 * width**2 + 2 * token_count * width + 2 * width * hidden)
    assert count_complexity(layer, torch.ones(1, token_count, width)).flop_count == expected
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("length", [5, 4096])  # one pass, and chunks
def test_scan_count_is_independent_of_chunking(length):
    inputs = torch.ones(2, 6, length), -torch.ones(6, 4), torch.ones(2, 3, 4, length), torch.ones(6)
    assert count_complexity(Scan(), *inputs).flop_count == 2 * 6 * length * (9 * 4 + 1)
