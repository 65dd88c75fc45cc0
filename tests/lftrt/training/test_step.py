"""One training step: it never waits for the device, and non-finite gradients leave no trace."""

import copy
import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.lfamf.random_weights import create_random_lfamf
from export.models.lfamf.reference import Config
from lftrt.training.data import PatchSampler
from lftrt.training.synthetic import SyntheticSceneGenerator
from lftrt.training.trainer import PhaseOptimizer
from tests.support.networks import TINY_CONFIG

NETWORKS = {
    "l2fmamba_x2": lambda: create_random_l2fmamba(TINY_CONFIG),
    "lfamf_7x7": lambda: create_random_lfamf(Config(7, 8, 16, 1, 1)),
}
GPU_PHASES = [
    ("l2fmamba_x2", "small", 0),
    ("l2fmamba_x2", "starter", 0),
    ("l2fmamba_x2", "paper", 0),
    ("lfamf_7x7", "starter", 0),
    ("lfamf_7x7", "starter", 1),
    ("lfamf_7x7", "paper", 0),
]


class RejectReadbacks(TorchDispatchMode):
    """Fails on an op whose result or output shape the host can know only by waiting for the device."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert not {torch.Tag.data_dependent_output} & set(function.tags), function
        assert function is torch.ops.aten.index.Tensor or torch.Tag.dynamic_output_shape not in function.tags, function
        return function(*arguments, **options or {})


class RejectBlockingCopies(TorchFunctionMode):
    """Fails on a call that would be a blocking copy between the host and a GPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        names_device = "device" in options or any(
            isinstance(x, str | torch.device | torch.Tensor) for x in arguments[1:]
        )
        if (
            inspect.currentframe().f_back.f_code.co_name == "_get_total_norm"
        ):  # it moves norms to the device that they are on
            names_device = False
        assert function not in (torch.Tensor.tolist, torch.Tensor.cpu)
        assert function not in (torch.tensor, torch.Tensor.to) or not names_device or options.get("non_blocking")
        return function(*arguments, **options)


def create_step(name, preset_name, phase_index, precision, generator, device="cpu"):
    """Return the optimizer, and a function that samples a half-synthetic batch."""
    network = NETWORKS[name]()
    phase = find_model(name).training(True).presets[preset_name].phases[phase_index]
    phase = replace(phase, batch_size=4, patch_sizes=(4,))
    scene = np.random.default_rng(0).integers(0, 2**16, (*[network.geometry.views_out] * 2, 16, 16), np.uint16)
    sampler = PatchSampler(network.geometry, [scene], generator, 0.5, device)
    return PhaseOptimizer(network, phase, device, precision), lambda step: sampler.sample_batch(phase, step, (0,))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("name", "preset_name", "phase_index"), GPU_PHASES)
def test_step_has_no_synchronizing_op(generator, name, preset_name, phase_index, precision):
    optimizer, sample_batch = create_step(name, preset_name, phase_index, precision, generator)
    optimizer.step(sample_batch(0), 0.1)
    with RejectReadbacks(), RejectBlockingCopies():
        loss = optimizer.step(sample_batch(1), 0.2)
    assert loss.isfinite()


@pytest.mark.parametrize(
    "synchronize",
    [lambda x: x.sum().item(), lambda x: bool(x[0]), torch.nonzero, torch.Tensor.tolist, lambda x: x.to("cpu")],
)
def test_synchronizing_ops_are_detected(synchronize):
    with pytest.raises(AssertionError), RejectReadbacks(), RejectBlockingCopies():
        synchronize(torch.ones(2))


@pytest.mark.torch_cuda
@pytest.mark.parametrize(("name", "preset_name", "phase_index"), GPU_PHASES)
def test_step_does_not_synchronize_gpu(name, preset_name, phase_index):
    generator = SyntheticSceneGenerator(1, "cuda")
    optimizer, sample_batch = create_step(name, preset_name, phase_index, "fp16", generator, "cuda")
    optimizer.step(sample_batch(0), 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = optimizer.step(sample_batch(1), 0.2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("preset_name", ["starter", "paper"])
def test_nonfinite_step_changes_no_weight_or_moment(generator, preset_name, precision):
    optimizer, sample_batch = create_step("l2fmamba_x2", preset_name, 0, precision, generator)
    initial = copy.deepcopy(optimizer.module.state_dict())
    for step in range(8):  # the FP16 loss scale settles
        optimizer.step(sample_batch(step), 0.1)
    before = copy.deepcopy(optimizer.state_dict())
    assert not any(torch.equal(initial[key], before["learner"][key]) for key in initial if key.endswith("weight"))

    batch = sample_batch(8)
    assert optimizer.step(batch._replace(targets=batch.targets * torch.nan), 0.1).isnan()
    after = optimizer.state_dict()
    torch.testing.assert_close(after["learner"], before["learner"], rtol=0, atol=0)
    torch.testing.assert_close(after["optimiser"]["state"], before["optimiser"]["state"], rtol=0, atol=0)
