"""Random weights with which a fault in any branch changes the output. Trained weights can mask an incorrect scan."""

import math
from dataclasses import replace

import torch

from .reference import Config, L2FMamba


def create_test_network(network: L2FMamba) -> L2FMamba:
    """Return a random-weight `network` with at most two blocks, which already launch every distinct kernel."""
    return create_random_l2fmamba(replace(network.config, blocks=min(network.config.blocks, 2)))


def create_random_l2fmamba(config: Config, seed: int = 0) -> L2FMamba:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = L2FMamba(config).eval().requires_grad_(False)
        for name, weight in network.named_parameters():
            if name.endswith("dt_bias"):
                weight.uniform_(math.log(0.01), math.log(0.3))
            elif name.endswith("log_rates"):
                weight.uniform_(-2.5, 1.5)  # time constants from 1 to over 1000 tokens
            elif name.endswith(("scan_skip", "bias", "view_embedding")):
                weight.normal_(0, 0.3)
            elif weight.ndim == 1:
                weight.uniform_(0.6, 1.2)
            else:
                fan_in = weight.shape[-1] if weight.ndim == 3 else weight[0].numel()
                weight.normal_(0, fan_in**-0.5)
        network.last.weight.mul_(0.05)  # a residual of about 0.1 of full scale
    return network
