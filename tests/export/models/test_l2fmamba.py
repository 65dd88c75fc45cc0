"""L2FMamba: the reference against golden outputs, and the fused network against the reference."""

from pathlib import Path

import numpy as np
import pytest
import torch

from export import parity
from export.models import find_model
from export.models.l2fmamba.fused import FusedL2FMamba
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.l2fmamba.reference import Config, L2FMamba
from export.target import DTYPES, Target
from plugins.adapter.op import run_reference
from plugins.adapter.torch_op import run_kernel
from runtime import InputError, read_lightfield
from runtime.backends.torch import use_inference_settings
from runtime.image import extract_planes
from tests.golden.weights import create_golden_network
from tests.support.faults import SCAN_FAULTS
from tests.support.kernels import DEVICE, compare_with_reference, run_guarded
from tests.support.networks import as_runner, create_signature, generate_random_inputs

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "golden"
ALL_OPS = {"scan_summaries", "scan_carry", "scan_outputs", "gate_expand", "contract_project", "conv_project"}
ALL_OPS |= {"pixel_patches", "overlap_add"}


@pytest.mark.parametrize("name", ["l2fmamba_x2", "l2fmamba_x4"])
def test_reference_matches_golden_output(name):
    golden = np.load(GOLDEN_DIRECTORY / f"{name}.npz")
    output = create_golden_network(find_model(name)).run({"luma": golden["input"][None]})["luma_out"][0]
    np.testing.assert_allclose(output, golden["output"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "parameter_count"),
    [
        (Config(), 1_088_448),
        (Config(scale=2), 1_039_296),
        (Config(blocks=2), 633_664),
        (Config(blocks=6), 1_543_232),
        (Config(blocks=8), 1_998_016),
        (Config(states=8), 1_014_720),
        (Config(states=8, ratio=2), 1_270_720),
        (Config(ratio=2), 1_418_176),
        (Config(blocks=6, channels=32), 460_320),
    ],
)
def test_parameter_count_matches_expected(config, parameter_count):
    assert sum(weight.numel() for weight in L2FMamba(config).parameters()) == parameter_count


def measure_fused_parity(network, target, batch, height, width, device="cpu"):
    graph = create_signature(network, batch, height, width)
    with use_inference_settings():
        return parity.measure_parity(
            as_runner(FusedL2FMamba(network, target), graph, device), network, [generate_random_inputs(graph)]
        )


@pytest.mark.parametrize(
    "config",
    [Config(), Config(scale=2, states=8, ratio=2), Config(blocks=6, channels=32), Config(2, 1, 21, 5, 2, views=3)],
)
def test_fused_network_matches_reference(config):
    assert measure_fused_parity(create_random_l2fmamba(config), Target(), 2, 5, 7).psnr > 125


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (Config(blocks=1, views=2), (1, 3, 5)),
        (Config(scale=2, blocks=2, channels=24, states=3, ratio=2, views=2), (2, 4, 3)),
        (Config(blocks=1, channels=128, states=2, ratio=2, views=1), (1, 7, 7)),
    ],
)
def test_each_kernel_matches_reference_op(config, shape, precision):
    lower = compare_with_reference(run_guarded)
    assert parity.is_within_tolerance(
        measure_fused_parity(create_random_l2fmamba(config), Target(DTYPES[precision], lower, 132), *shape), precision
    )
    assert lower.checked == ALL_OPS


@pytest.mark.parametrize("precision", DTYPES)
def test_torch_custom_ops_meet_tolerance(precision):
    network = create_random_l2fmamba(Config(scale=2, blocks=2, channels=32, states=4, views=3))
    target = Target(DTYPES[precision], run_kernel, 8)
    assert parity.is_within_tolerance(measure_fused_parity(network, target, 1, 2, 3, DEVICE), precision)


@pytest.mark.parametrize("fault", SCAN_FAULTS)
def test_random_weights_expose_injected_fault(fault):
    assert (
        measure_fused_parity(create_random_l2fmamba(Config(blocks=2)), Target(lower=fault(run_reference)), 1, 8, 8).psnr
        < 50
    )


@pytest.mark.scenes
@pytest.mark.torch_cuda
def test_kernels_meet_tolerance_on_real_scene(scenes):
    """Without a GPU, test_whole_graph.py runs the same kernels' PTX on this scene."""
    network, size = find_model("l2fmamba_x4").load()[0], 32
    crop = read_lightfield(scenes / "bedroom_lowres")[:, :, 84 : 84 + size, 30 : 30 + size]
    fused = FusedL2FMamba(network, Target(torch.float16, run_kernel, 132))
    run = as_runner(fused, create_signature(network, 1, size, size), DEVICE)
    assert parity.is_within_tolerance(
        parity.measure_parity(run, network, [{"luma": extract_planes(crop)["luma"][None]}]), "fp16"
    )


def test_too_many_channels_are_rejected():
    with pytest.raises(InputError, match="up to 128 channels and 32 states, got 130 channels"):
        FusedL2FMamba(L2FMamba(Config(blocks=1, channels=130)), Target())
