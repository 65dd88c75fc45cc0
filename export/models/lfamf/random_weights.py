"""Random weights with which a fault in any branch changes the output. Trained ones can mask a faulty attention gate."""

from dataclasses import replace

import torch
from torch import nn

from .reference import LFAMF, Config


def create_test_network(network: LFAMF) -> LFAMF:
    """Return a random-weight `network` with one block of each type, which already launch every distinct kernel."""
    return create_random_lfamf(replace(network.config, sae_blocks=1, attention_blocks=1))


def create_random_lfamf(config: Config, seed: int = 0) -> LFAMF:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = LFAMF(config).eval().requires_grad_(False)
        for name, weight in network.named_parameters():
            if name.endswith("bias"):
                weight.normal_(0, 0.1)
            else:
                gain = 2.5 if any(gate in name for gate in ("channel_", "spatial_")) else 1
                weight.normal_(0, gain * weight[0].numel() ** -0.5)
        layer: nn.Module
        for layer, scale in ((network.gspnet.last, 0.5), (network.mfnet.last, 0.5), (network.afnet.head_out, 0.2)):
            for weight in layer.parameters():
                weight.mul_(scale)
    return network
