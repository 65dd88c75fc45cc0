"""Creates LFAMF's initial networks, and widens a narrow one to the paper's size."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...network import Network
from ...training_module import OUTPUT_GAIN, repeat_output_channels, split_input_channels
from ..reference import LFAMF, Config
from .afnet_initialization import initialize_afnet

NARROW_CONFIG = Config(width=16, attention_blocks=2, disparity_width=Config.width)
SHUFFLE_GROUP_SIZE = 64  # outputs per channel in the 8x8 upsampler


def create_network(view_count: int, pretrained: Network | None) -> Network:
    return pretrained or _create_untrained_network(Config(view_count))


@torch.no_grad()
def create_starter_network(config: Config, pretrained: Network | None) -> Network:
    """Return `pretrained` if it has the views of `config`, or else a network of `config` that blends the corners.

    A `pretrained` network for another view count supplies its disparity network.
    """
    view_count = config.views
    if pretrained and pretrained.geometry.views_out == view_count:
        return pretrained
    network = _create_untrained_network(config)
    initialize_afnet(network.afnet, view_count)
    if pretrained:
        assert isinstance(pretrained, LFAMF)
        network.gspnet = pretrained.gspnet
        network.config = replace(network.config, disparity_width=pretrained.gspnet.first.out_channels)
        # The same shift between the corners is spread over another number of views.
        for weight in network.gspnet.last.parameters():
            weight[0] *= (pretrained.config.views - 1) / (view_count - 1)
    return network


@torch.no_grad()
def widen_network(network: Network) -> Network:
    """Widen `network` to the paper's size, preserving its function: repeat channels, and add identity blocks."""
    assert isinstance(network, LFAMF)
    config, paper_config = network.config, Config()
    if paper_config.width % config.width or paper_config.features % config.features:
        return network
    widened = LFAMF(
        replace(
            config,
            width=paper_config.width,
            features=paper_config.features,
            attention_blocks=max(config.attention_blocks, paper_config.attention_blocks),
            disparity_width=network.gspnet.first.out_channels,
        )
    )
    for block in widened.afnet.attention_blocks:
        block.merge.weight.zero_()
        block.angular_2.weight.zero_()
    for name, layer in network.named_modules():
        if isinstance(layer, nn.modules.conv._ConvNd):
            is_shuffled = name == "mfnet.upsampler.spread" and not layer.transposed
            _widen_convolution(layer, widened.get_submodule(name), SHUFFLE_GROUP_SIZE if is_shuffled else 1)
    return widened


def _widen_convolution(layer: nn.modules.conv._ConvNd, widened: Any, group_size: int) -> None:
    output_axis, input_axis = (1, 0) if layer.transposed else (0, 1)
    weight = repeat_output_channels(layer.weight.cpu(), output_axis, widened.weight.shape[output_axis], group_size)
    widened.weight.copy_(split_input_channels(weight, input_axis, widened.weight.shape[input_axis]))
    if layer.bias is not None:
        widened.bias.copy_(repeat_output_channels(layer.bias.cpu(), 0, len(widened.bias), group_size))


def _create_untrained_network(config: Config) -> LFAMF:
    network = LFAMF(config)
    for layer in (network.mfnet.last, network.gspnet.last, network.afnet.head_out):
        for weight in layer.parameters():
            weight.data *= OUTPUT_GAIN
    return network
