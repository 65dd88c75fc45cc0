"""Checks the gradients of a selective scan implementation."""

import copy

import torch

from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.l2fmamba.reference import ORDERS, Config, scan_sequentially
from tests.support.kernels import compute_relative_error


def compute_max_gradient_error(scan, order, shape, states=3, device="cpu"):
    """Return the largest relative error of `scan`'s output and gradients, against the reference loop in float64."""
    network = create_random_l2fmamba(Config(blocks=1, channels=shape[-1], states=states))
    mixer = network.layers[ORDERS.index(order)].mixer.requires_grad_()
    z, dy = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))

    def run_forward_backward(function, mixer, z):
        y = function(mixer, z.requires_grad_())
        weights = [mixer.scan_proj, mixer.dt_weight, mixer.dt_bias, mixer.log_rates, mixer.scan_skip]
        return [tensor.cpu() for tensor in (y, *torch.autograd.grad(y, [z, *weights], dy.to(y)))]

    expected = run_forward_backward(scan_sequentially, copy.deepcopy(mixer).double(), z.double())
    errors = map(compute_relative_error, run_forward_backward(scan, mixer.to(device), z.to(device)), expected)
    return torch.tensor(list(errors)).max().item()
