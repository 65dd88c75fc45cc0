"""Reformat counts, against counts derived from each network's topology."""

import pytest
import torch

from calibration.dataflow import trace_dataflow
from calibration.int8 import GPU_REFORMAT_MACS
from export.models.lfamf.fused import FusedAttention, FusedResidual
from export.models.lfamf.reference import AttentionBlock
from export.target import Target

CROSS = ["cross_1", "cross_2"]
ANGULAR = ["angular.convolutions.0", "angular.convolutions.1"]


def trace_network(network, channels):
    return trace_dataflow(network, lambda: network(torch.rand(1, channels, 4, 2, 2)))


def trace_two_attention_blocks(channels):
    block = AttentionBlock(channels).requires_grad_(False)
    return trace_network(torch.nn.Sequential(*(FusedAttention(block, Target()) for _ in range(2))), channels)


def list_layer_names(*blocks):
    return [f"{index}.{layer}" for index, layers in enumerate(blocks) for layer in layers]


@pytest.mark.parametrize(
    ("int8_layers", "unshared_count", "shared_count"),
    [
        (list_layer_names(["cross_1"]), 2, 2),
        (list_layer_names(CROSS), 2, 2),  # before and after the pair, and none within it
        (list_layer_names(ANGULAR, CROSS), 4, 3),  # the plugin's skip input is reformatted, but not back to INT8
        (list_layer_names(CROSS + ANGULAR, CROSS + ANGULAR), 8, 7),
    ],
)
def test_reformat_count_in_attention_blocks(int8_layers, unshared_count, shared_count):
    dataflow = trace_two_attention_blocks(16)
    assert dataflow.list_reformats(int8_layers, shared_qdq_layers=()) == [16 * 4 * 2 * 2] * unshared_count
    assert len(dataflow.list_reformats(int8_layers, dataflow.find_shared_qdq_layers(int8_layers))) == shared_count


def test_shared_qdq_keeps_residual_blocks_in_int8():
    def create_convolution():
        return FusedAttention(AttentionBlock(16).requires_grad_(False), Target()).cross_1

    blocks = (FusedResidual(create_convolution(), create_convolution()) for _ in range(3))
    dataflow = trace_network(torch.nn.Sequential(*blocks), 16)
    int8_layers = list_layer_names(*[["inner", "outer"]] * 3)
    assert len(dataflow.list_reformats(int8_layers, shared_qdq_layers=())) == 6
    assert len(dataflow.list_reformats(int8_layers, dataflow.find_shared_qdq_layers(int8_layers))) == 2
    assert dataflow.mac_counts["0.inner"] == (4 * 2 * 2) * 16 * 16 * 9


@pytest.mark.parametrize(
    ("channels", "layer_names", "expected"),
    [(64, list_layer_names(CROSS, ["cross_2"]), list_layer_names(CROSS)), (16, list_layer_names(CROSS + ANGULAR), [])],
)
def test_only_profitable_layers_are_selected(channels, layer_names, expected):
    assert trace_two_attention_blocks(channels).select_profitable_layers(layer_names, GPU_REFORMAT_MACS) == expected
