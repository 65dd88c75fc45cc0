"""Tests each model's training presets, objectives, initialization and widening."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from export.models import MODELS, find_model
from export.models.l2fmamba import reference as l2fmamba
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.l2fmamba.training import initialization as l2fmamba_initialization
from export.models.l2fmamba.training.objectives import L2FMambaObjective, LogRmseObjective, upsample_by_taps
from export.models.l2fmamba.training.scan import run_differentiable_scan
from export.models.lfamf import reference as lfamf
from export.models.lfamf.random_weights import create_random_lfamf
from export.models.lfamf.training import initialization as lfamf_initialization
from export.models.lfamf.training.afnet_initialization import GEOMETRIC_LOGIT_BIAS
from export.models.lfamf.training.objectives import DisparityObjective, PaperObjective, compute_smoothness_loss
from export.models.training import PRESETS
from export.models.training_module import TrainingBatch
from export.parity import compute_psnr
from tests.support.kernels import DEVICE
from tests.support.networks import TINY_CONFIG
from tests.support.scan_gradients import compute_max_gradient_error

TINY_LFAMF = lfamf.Config(7, 8, 16, 1, 1)


def create_narrow_lfamf(views, pretrained):
    config = replace(lfamf_initialization.NARROW_CONFIG, views=views)
    return lfamf_initialization.create_starter_network(config, pretrained)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@settings(max_examples=10)
@given(
    order=st.sampled_from(l2fmamba.ORDERS),
    views=st.integers(1, 3),
    size=st.tuples(st.integers(2, 5), st.integers(1, 6)),
    channels=st.sampled_from([21, 32, 64]),
    states=st.sampled_from([1, 5, 16]),
)
def test_scan_output_and_gradients_match_autograd(order, views, size, channels, states):
    assert (
        compute_max_gradient_error(run_differentiable_scan, order, (2, views, views, *size, channels), states, DEVICE)
        < 1e-4
    )


def test_cpu_scan_preserves_torch_thread_count():
    """Numba changes the count only when it starts its threads, so this needs a new process."""
    program = (
        "import torch; torch.set_num_threads(1);"
        "from export.models.l2fmamba.training.cpu_scan import _use_torch_thread_count;"
        "_use_torch_thread_count(); print(torch.get_num_threads())"
    )
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == "1"


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_presets_respect_model_limits(name, on_gpu):
    model = find_model(name)
    presets = model.training(on_gpu).presets
    assert {"finetune", "paper", "starter"} <= set(presets) <= set(PRESETS)
    for phase in (phase for preset in presets.values() for phase in preset.phases):
        assert phase.batch_size * max(phase.patch_sizes) ** 2 <= model.max_pixels
        assert not any(size % model.tile_multiple for size in phase.patch_sizes)


@pytest.mark.parametrize(
    ("name", "learning_rate", "epochs", "decay_interval"),
    [("l2fmamba_x4", 2.5e-4, 180, 30), ("lfamf_7x7", 2e-4, 70, 15)],
)
def test_paper_preset_halves_learning_rate_on_schedule(name, learning_rate, epochs, decay_interval):
    (phase,) = find_model(name).training(True).presets["paper"].phases
    for epoch in range(epochs):
        assert phase.get_learning_rate((epoch + 0.5) / epochs) == learning_rate / 2 ** (epoch // decay_interval)


def test_lfamf_paper_loss_matches_formula():
    network, targets = create_random_lfamf(TINY_LFAMF), torch.rand(1, 7, 7, 8, 8)
    estimates = network.compute_estimates(inputs := targets[:, ::6, ::6])
    expected = sum((views - targets).abs().mean() for views in estimates[:3]) + 0.001 * compute_smoothness_loss(
        estimates.disparity
    )
    torch.testing.assert_close(
        PaperObjective().create_module(network).compute_loss(TrainingBatch(inputs, targets, targets), 0), expected
    )
    y, x = torch.arange(6.0)[:, None], torch.arange(5.0)
    assert (
        compute_smoothness_loss(2 * y - 3 * x),
        compute_smoothness_loss(y * y + 0 * x),
        compute_smoothness_loss(y * x),
    ) == (0, 2, 2)


@pytest.mark.parametrize("scale", [2, 4])
def test_tap_upsampler_matches_reference_with_gradients(scale):
    network = create_random_l2fmamba(replace(TINY_CONFIG, scale=scale)).requires_grad_()
    luma, features = torch.rand(2, 5, 5, 3, 4), torch.randn(2, 5, 5, 3, 4, TINY_CONFIG.channels, requires_grad=True)
    results = upsample_by_taps(network, luma, features), network.upsample_features(luma, features)
    inputs, output_gradient = (features, network.expand.weight, network.last.weight), torch.randn_like(results[0])
    actual, expected = ((result, *torch.autograd.grad(result, inputs, output_gradient)) for result in results)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_log_rmse_loss_follows_mean_psnr():
    errors = torch.randn(3, 5, 5, 8, 8) * torch.tensor([0.1, 0.3, 1])[:, None, None, None, None]
    mean_psnr = sum(compute_psnr(patch.numpy(), 0 * patch.numpy()) for patch in errors) / 3
    loss = LogRmseObjective().compute_image_loss(errors, 4).item()
    assert -20 * loss / math.log(10) == pytest.approx(mean_psnr, abs=0.01)


@pytest.mark.parametrize(("name", "minutes"), [("l2fmamba_x4", 10), ("lfamf_7x7", 5)])
def test_gpu_starter_preset_trains_paper_size_throughout(name, minutes):
    model = find_model(name)
    preset = model.training(True).presets["starter"]
    actual, expected = (
        {key: weight.shape for key, weight in network.state_dict().items()}
        for network in (preset.create_network(None), model.load()[0])
    )
    assert actual == expected and sum(phase.minutes for phase in preset.phases) == minutes
    rescaled = preset.rescale_schedule(None, 2 * minutes), preset.rescale_schedule(100 * minutes, None)
    for phase, timed, counted in zip(preset.phases, *(schedule.phases for schedule in rescaled), strict=True):
        assert (timed.minutes, counted.steps) == pytest.approx((2 * phase.minutes, 100 * phase.minutes))


def test_drop_path_rises_with_depth_and_preserves_mean():
    gains = torch.stack(
        L2FMambaObjective(drop_path_rate=0.4)
        .create_module(create_random_l2fmamba(TINY_CONFIG))
        .sample_drop_path_gains(torch.ones(2000))
    ).flatten(1)
    assert (gains == 0).float().mean(1).tolist() == pytest.approx([0, 0.2, 0.4], abs=0.04)
    assert gains.mean(1).tolist() == pytest.approx([1, 1, 1], abs=0.06)


@pytest.mark.parametrize("is_lfamf", [False, True])
def test_loss_masks_patches_without_true_disparity(is_lfamf):
    if is_lfamf:
        module, shapes = (
            DisparityObjective().create_module(create_random_lfamf(TINY_LFAMF)),
            [(2, 2, 8, 8), (3, 3, 8, 8)],
        )
    else:
        module, shapes = (
            L2FMambaObjective(disparity_weight=1).create_module(create_random_l2fmamba(TINY_CONFIG)),
            [(5, 5, 4, 4), (5, 5, 8, 8)],
        )
    inputs, targets = (torch.rand(2, *shape) for shape in shapes)
    disparities = torch.full_like(targets, torch.nan)
    unlabeled_loss = module.compute_loss(TrainingBatch(inputs, targets, disparities.clone()), 0)
    disparities[0] = 3
    half_labeled_loss = module.compute_loss(TrainingBatch(inputs, targets, disparities), 0)
    (unlabeled_loss + half_labeled_loss).backward()
    assert half_labeled_loss > unlabeled_loss + 1
    assert all(weight.grad.isfinite().all() for weight in module.parameters() if weight.requires_grad)


@pytest.mark.parametrize(
    ("name", "create_network", "shape"),
    [
        ("l2fmamba_x4", lambda: create_random_l2fmamba(l2fmamba_initialization.SMALL_CONFIG), (5, 5, 3, 4)),
        (
            "l2fmamba_x2",
            lambda: create_random_l2fmamba(l2fmamba.Config(2, blocks=1, channels=16, states=3)),
            (5, 5, 3, 4),
        ),
        ("lfamf_7x7", lambda: create_random_lfamf(lfamf_initialization.NARROW_CONFIG), (2, 2, 8, 4)),
        ("lfamf_8x8", lambda: create_random_lfamf(replace(lfamf_initialization.NARROW_CONFIG, views=8)), (2, 2, 8, 4)),
    ],
)
def test_widening_preserves_function_at_paper_shapes(name, create_network, shape):
    model, small = find_model(name), create_network()
    widened = model.training(False).widen_network(small)
    shapes = [
        {key: x.shape for key, x in tensors.items()}
        for tensors in (model.get_checkpoint_tensors(widened), model.load()[1])
    ]
    assert shapes[0] == shapes[1]
    inputs = {key: torch.rand(size).numpy() for key, size in small.get_graph_shapes(1, *shape[2:])[0].items()}
    assert compute_psnr(widened.run(inputs)["luma_out"], small.run(inputs)["luma_out"]) > 105


def test_small_network_initially_compares_views():
    """Where all views agree, a macpi scan's state cancels its skip term; where they differ, it does not."""
    layer = l2fmamba_initialization.create_starter_network(l2fmamba.Config(), None).layers[2]
    mixer = layer.mixer

    def compute_response(x):
        z = torch.nn.functional.silu(mixer.in_proj(layer.mixer_norm(x)).chunk(2, -1)[0])
        return l2fmamba.scan_sequentially(mixer, z)[0, 2, 2, 1, 1, 1:].abs().mean()

    tokens = torch.randn(1, 5, 5, 3, 3, 64)
    assert compute_response(tokens) > 5 * compute_response(tokens[:, :1, :1, :1, :1].expand_as(tokens))


@pytest.mark.parametrize("views", [7, 8])
def test_narrow_network_initially_blends_corners_bilinearly(views):
    network, corners = create_narrow_lfamf(views, None), torch.rand(1, 2, 2, 8, 8) / 4
    warped = torch.rand(1, 4, views, views, 8, 8) / 4
    ramp = torch.linspace(1, 0, views)[:, None, None]
    top, bottom = (torch.lerp(warped[:, left + 1], warped[:, left], ramp) for left in (0, 2))
    bilinear = torch.lerp(bottom, top, ramp[..., None])
    learned = network.mfnet(corners)
    expected = bilinear.lerp(learned, 1 / (1 + math.exp(GEOMETRIC_LOGIT_BIAS)))
    assert (network.fuse_views(warped.mean(1), warped, learned) - expected)[:, 1:-1].abs().max() < 0.006


def test_8x8_network_rescales_pretrained_7x7_disparity():
    pretrained, corners = create_random_lfamf(TINY_LFAMF), torch.rand(1, 2, 2, 8, 8)
    corner_disparity = 6 * pretrained.gspnet(corners)[0]
    torch.testing.assert_close(7 * create_narrow_lfamf(8, pretrained).gspnet(corners)[0], corner_disparity)
