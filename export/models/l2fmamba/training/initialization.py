"""Creates L2FMamba's initial networks, and widens a small one to the paper's size."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ...network import Network
from ...training_module import OUTPUT_GAIN, repeat_output_channels, split_input_channels
from ..reference import Config, L2FMamba, Layer, Mixer

SMALL_CONFIG = Config(blocks=3, channels=32, states=8)
DETAIL_GAIN, BRIGHTNESS_GAIN = 6, 0.3  # of the first convolution: brightness would dominate every LayerNorm
BRANCH_GAIN = 0.3
CONSTANT_CHANNEL = 0  # the channel of a macpi mixer that is held constant


def create_network(scale: int, pretrained: Network | None) -> Network:
    return pretrained or _create_untrained_network(Config(scale=scale))


@torch.no_grad()
def create_starter_network(config: Config, pretrained: Network | None) -> Network:
    """Return `pretrained` at the scale of `config`, or else a network of `config`, initialized to compare views."""
    if pretrained:
        assert isinstance(pretrained, L2FMamba)
        return pretrained if pretrained.config.scale == config.scale else _halve_scale(pretrained)
    network = _create_untrained_network(config)
    first = network.first.weight
    brightness = first.mean((3, 4), keepdim=True)
    first.copy_((first - brightness) * DETAIL_GAIN + brightness * BRIGHTNESS_GAIN)
    for layer in network.layers:
        layer.mixer.out_proj.weight *= BRANCH_GAIN
        layer.mlp_contract.weight *= BRANCH_GAIN
        layer.mlp_contract.bias.zero_()
        if layer.mixer.order == "macpi":
            _initialize_view_differences(layer)
    return network


def _initialize_view_differences(layer: Layer) -> None:
    """Initialize the macpi scan of `layer` to compute differences between adjacent views.

    In macpi order, each direction's previous token is the same pixel in an adjacent view. Each channel is active in
    one direction, with a fast decay and a skip weight that cancels its mean.
    """
    mixer = layer.mixer
    channels = len(layer.mixer_skip)
    # A constant channel, whose z is silu(2.2), about 2, makes the first state's B and C both 1.
    layer.mixer_norm.weight[CONSTANT_CHANNEL], layer.mixer_norm.bias[CONSTANT_CHANNEL] = 0, 2
    mixer.in_proj.weight.normal_(0, channels**-0.5)
    mixer.in_proj.weight[:, CONSTANT_CHANNEL] = 0.4
    mixer.in_proj.weight[CONSTANT_CHANNEL] = 0
    mixer.in_proj.weight[CONSTANT_CHANNEL, CONSTANT_CHANNEL] = 1.1
    mixer.scan_proj.mul_(0.1)
    for row in (mixer.rank, mixer.rank + mixer.states):
        mixer.scan_proj[:, row] = 0
        mixer.scan_proj[:, row, CONSTANT_CHANNEL] = 0.5

    a_log = mixer.log_rates.view(4, channels, -1)[..., 0]
    skips = mixer.scan_skip.view(4, channels)
    inactive_bias, inactive_a_log = -5.0, 4.0
    inactive_dt = math.log1p(math.exp(inactive_bias))
    inactive_gain = inactive_dt / (1 - math.exp(-inactive_dt * math.exp(inactive_a_log)))
    mixer.dt_bias.fill_(inactive_bias)
    a_log.fill_(inactive_a_log)
    skips[:, CONSTANT_CHANNEL] = 0.05
    for channel in range(CONSTANT_CHANNEL + 1, channels):
        direction, decay = channel % 4, float(torch.empty(()).uniform_(0.3, 0.7))
        mixer.dt_bias[direction, channel] = math.log(math.e - 1)  # a dt of 1
        a_log[direction, channel] = math.log(-math.log(decay))
        skips[:, channel] = -(1 / (1 - decay) + 3 * inactive_gain) / 4


def _halve_scale(network: L2FMamba) -> L2FMamba:
    """Halve the scale of `network`: average 2x2 subpixels, and blend the last kernel with the sum of its taps."""
    config = network.config
    halved = L2FMamba(replace(config, scale=config.scale // 2))
    weights = network.state_dict()
    by_sub_pixel = weights["expand.weight"].reshape(config.channels, config.scale, config.scale, -1).movedim(-1, 1)
    weights["expand.weight"] = F.avg_pool2d(by_sub_pixel, 2).movedim(1, -1).reshape(halved.expand.weight.shape)
    weights["last.weight"] = weights["last.weight"].lerp(F.pad(weights["last.weight"].sum((2, 3), True), [1] * 4), 0.5)
    halved.load_state_dict(weights)
    return halved


@torch.no_grad()
def widen_network(network: Network) -> Network:
    """Widen `network` to the paper's size, preserving its function.

    Channels are repeated, and new states and blocks get zero output weights.
    """
    assert isinstance(network, L2FMamba)
    config, paper_config = network.config, Config()
    if paper_config.channels % config.channels:
        return network
    blocks, states = max(config.blocks, paper_config.blocks), max(config.states, paper_config.states)
    widened = L2FMamba(replace(config, channels=paper_config.channels, blocks=blocks, states=states))
    for layer in widened.layers:
        layer.mixer.out_proj.weight.zero_()
        layer.mlp_contract.weight.zero_()
        layer.mlp_contract.bias.zero_()

    for name, weight in network.cpu().named_parameters():
        target = widened.get_parameter(name)
        if name == "view_embedding":
            target.copy_(repeat_output_channels(weight, 1, paper_config.channels))
        elif name == "aggregate.weight":
            trained_count = config.blocks * paper_config.channels
            target.zero_()[:, :trained_count] = _widen_weight(weight, paper_config.channels, trained_count)
        elif name == "expand.weight":
            target.copy_(_widen_weight(weight, len(target), paper_config.channels, group_size=config.scale**2))
        elif weight.ndim == 1:
            target.copy_(repeat_output_channels(weight, 0, len(target)))
        elif name.endswith("weight") and not name.endswith("dt_weight"):
            target.copy_(_widen_weight(weight, *target.shape[:2]))
    for layer, widened_layer in zip(network.layers, widened.layers, strict=False):
        _widen_scan(layer.mixer, widened_layer.mixer)
    return widened


def _widen_weight(weight: Tensor, output_count: int, input_count: int, group_size: int = 1) -> Tensor:
    return split_input_channels(repeat_output_channels(weight, 0, output_count, group_size), 1, input_count)


def _widen_scan(mixer: Mixer, widened: Mixer) -> None:
    inner_channels = widened.dt_bias.shape[1]
    widened.dt_bias.copy_(repeat_output_channels(mixer.dt_bias, 1, inner_channels))
    widened.dt_weight.zero_()[..., : mixer.rank] = repeat_output_channels(mixer.dt_weight, 1, inner_channels)
    widened.log_rates[:, : mixer.states] = repeat_output_channels(mixer.log_rates, 0, 4 * inner_channels)
    trained_proj = split_input_channels(mixer.scan_proj, 2, inner_channels).split(
        [mixer.rank, mixer.states, mixer.states], 1
    )
    r, b, c = widened.scan_proj.split([widened.rank, widened.states, widened.states], 1)
    b *= 0.1
    c.zero_()
    for rows, trained_rows in zip((r, b, c), trained_proj, strict=True):
        rows[:, : trained_rows.shape[1]] = trained_rows


def _create_untrained_network(config: Config) -> L2FMamba:
    network = L2FMamba(config)
    network.last.weight.data *= OUTPUT_GAIN
    return network
