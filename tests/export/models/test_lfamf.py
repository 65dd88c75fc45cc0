"""LFAMF: the reference against golden outputs, the fused network against the reference, and its engine."""

from pathlib import Path

import numpy as np
import pytest
import torch

from calibration.simulation import PrecisionSimulator
from export import parity
from export.models import find_model
from export.models.lfamf import cpu_convolutions, fused
from export.models.lfamf.random_weights import create_random_lfamf
from export.models.lfamf.reference import LFAMF, Config
from export.scenes import SceneRenderer
from export.target import DTYPES, Target
from plugins.adapter.op import run_reference
from runtime import Engine, InputError, read_lightfield
from runtime.image import convert_to_rgb_planes, extract_planes
from runtime.tiling.plan import Tiling
from tests.golden.weights import create_golden_network
from tests.support.kernels import compare_with_reference, run_guarded
from tests.support.networks import as_runner, convert_to_checkpoint, create_signature, generate_random_inputs

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "golden"
SMALL_CONFIG = Config(width=8, features=16, sae_blocks=1, attention_blocks=1)


@pytest.mark.parametrize(("name", "parameter_count"), [("lfamf_7x7", 6_270_794), ("lfamf_8x8", 6_216_905)])
def test_batched_reference_matches_golden_output(name, parameter_count):
    golden, network = np.load(GOLDEN_DIRECTORY / f"{name}.npz"), create_golden_network(find_model(name))
    assert sum(weight.numel() for weight in network.parameters()) == parameter_count
    luma, chroma = map(torch.tensor, generate_random_inputs(create_signature(network, 2, 20, 28)).values())
    luma[1] = torch.tensor(golden["input"])
    np.testing.assert_allclose(network(luma, chroma)[0][1], golden["output"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "extra_tensors", "message"),
    [
        ("lfamf_8x8", {}, "7x7 views, expected 8x8"),
        ("lfamf_7x7", {"lf_res_conv.4.weight": torch.ones(1)}, "lf_res_conv.4"),
    ],
)
def test_incompatible_checkpoint_is_rejected(tmp_path, name, extra_tensors, message):
    torch.save(convert_to_checkpoint(LFAMF(SMALL_CONFIG), "lfamf_7x7") | extra_tensors, tmp_path / "other.pth")
    with pytest.raises(InputError, match=message):
        find_model(name).load(tmp_path / "other.pth")


def measure_fused_parity(network, target, *shape):
    graph = create_signature(network, *shape)
    return parity.measure_parity(
        as_runner(fused.FusedLFAMF(network, target), graph), network, [generate_random_inputs(graph)]
    )


@pytest.mark.parametrize("views", [7, 8])
def test_fused_network_matches_reference(views):
    assert measure_fused_parity(create_random_lfamf(Config(views, 8, 32, 2, 2)), Target(), 2, 12, 8).psnr > 120


@pytest.mark.parametrize("views", [7, 8])
def test_chunked_cpu_convolutions_match_reference(views, monkeypatch):
    monkeypatch.setattr(cpu_convolutions, "MAX_CHUNK_ELEMENTS", 50_000)
    assert (
        measure_fused_parity(create_random_lfamf(Config(views, 8, 32, 2, 2)), Target(for_cpu=True), 2, 12, 8).psnr > 115
    )


@pytest.mark.parametrize(("views", "product_count"), [(1, 3), (2, 4), (5, 9), (7, 11), (8, 12)])
def test_winograd_matrices_compute_correlation(views, product_count):
    rng = np.random.default_rng(views)
    x, taps = rng.normal(size=views), rng.normal(size=3)
    input_transform, filter_transform, output_transform = cpu_convolutions.compute_winograd_matrices(views)
    assert len(input_transform) == product_count
    actual = output_transform @ ((input_transform @ x) * (filter_transform @ taps))
    np.testing.assert_allclose(actual, np.correlate(np.pad(x, 1), taps))


@pytest.mark.parametrize(
    ("views", "submodule_name", "rewrite"),
    [
        (7, "mfnet.blocks.0", lambda block: fused.FusedSAEBlock(block, Target())),
        (7, "mfnet.upsampler", lambda upsampler: fused.SparseUpsampler(upsampler, Target())),
        (8, "mfnet.upsampler", lambda upsampler: fused.ComposedUpsampler(upsampler, torch.float32)),
        (7, "afnet.blocks.0", lambda block: fused.FusedAttention(block, Target())),
    ],
)
def test_fused_submodule_matches_original(views, submodule_name, rewrite):
    original = create_random_lfamf(Config(views, 16, 16, 1, 1)).get_submodule(submodule_name)
    is_upsampler = "upsampler" in submodule_name
    x = torch.randn(2, 32 if is_upsampler else 16, 2, 2, 5, 6, generator=torch.Generator().manual_seed(0))
    expected, actual = original(x).flatten(2, 3), rewrite(original)(x.flatten(2, 3))
    actual = actual.movedim(-1, 1).unflatten(-1, (5, 6)) if is_upsampler else actual
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("precision", "features"), [("fp32", 16), ("fp16", 64)])
def test_each_kernel_matches_reference_op(precision, features):
    lower = compare_with_reference(run_guarded)
    network = create_random_lfamf(Config(7, 8, features, 1, 1))
    assert parity.is_within_tolerance(
        measure_fused_parity(network, Target(DTYPES[precision], lower), 1, 4, 8), precision
    )
    assert lower.checked == {"warp_blend", "warp_blend_by_coverage", "narrow_conv", "gate_inputs", "gated_merge"}


@pytest.mark.parametrize(
    ("precision", "features", "size"), [("fp32", 128, (19, 17)), ("fp16", 32, (19, 17)), ("fp16", 16, (32, 16))]
)
def test_attention_kernels_match_reference_across_pixel_blocks(precision, features, size):
    block, dtype = create_random_lfamf(Config(7, 8, features, 1, 1)).afnet.blocks[0], DTYPES[precision]
    x = torch.randn(2, features, 1, *size, generator=torch.Generator().manual_seed(0)).to(dtype)
    lower = compare_with_reference(run_guarded)
    fused.FusedAttention(block, Target(dtype, lower))(x)
    assert len(lower.checked) == 3


@pytest.mark.parametrize(("op_name", "output_index"), [("gate_inputs", 0), ("gate_inputs", 1), ("warp_blend", 1)])
def test_random_weights_expose_zeroed_branch(op_name, output_index):
    def run_with_zeroed_output(op, *tensors, **options):
        outputs = enumerate(run_reference(op, *tensors, **options))
        return tuple(tensor * ((op.name, index) != (op_name, output_index)) for index, tensor in outputs)

    network = find_model("lfamf_7x7").create_test_network(LFAMF(Config()))
    assert not parity.is_within_tolerance(
        measure_fused_parity(network, Target(lower=run_with_zeroed_output), 1, 8, 8), "fp16"
    )


def test_warped_chroma_is_more_accurate_than_baseline():
    network = find_model("lfamf_7x7").load()[0]
    ground_truth = SceneRenderer(3).render(7, 32, 32, max_disparity=1.5)
    frame = network.geometry.make_network_input(ground_truth)
    actual = network.run({name: plane[None] for name, plane in extract_planes(frame).items()})["chroma_out"][0]
    expected, baseline = (
        extract_planes(views)["chroma"] for views in (ground_truth, network.geometry.interpolate_baseline(frame))
    )
    assert np.abs(actual - expected).mean() < 0.7 * np.abs(baseline - expected).mean()


@pytest.mark.parametrize("shape", [(5, 7), (21, 30, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_engine_returns_unchanged_corners_and_disparity(tiny_lfamf_bundle, shape, dtype):
    frame = (np.random.default_rng(0).random((2, 2, *shape)) * (255 if dtype == np.uint8 else 1)).astype(dtype)
    with Engine(tiny_lfamf_bundle) as engine:
        views, disparity = engine.with_disparity(frame)
        assert np.array_equal(views, engine(frame))
    assert views.shape == (7, 7, *shape) and np.array_equal(views[::6, ::6], frame)
    assert (disparity.shape, disparity.dtype) == (shape[:2], np.float32)


def test_single_tile_frame_matches_network_output(tiny_lfamf_bundle):
    network = find_model("lfamf_7x7").load(tiny_lfamf_bundle / "weights.safetensors")[0]
    frame = np.random.default_rng(0).random((2, 2, 8, 8, 3), np.float32)
    tile = np.pad(frame, [(0, 0), (0, 0), (4, 4), (4, 4), (0, 0)], "symmetric")
    outputs = network.run({name: plane[None] for name, plane in extract_planes(tile).items()})
    luma, chroma, disparity = (output[0, ..., 4:-4, 4:-4] for output in outputs.values())
    expected = np.stack(list(convert_to_rgb_planes(luma, chroma)), -1).clip(0, 1)
    views, actual_disparity = Engine(tiny_lfamf_bundle).with_disparity(frame)
    np.testing.assert_allclose(views[1:-1], expected[1:-1], atol=1e-4)
    np.testing.assert_allclose(actual_disparity, disparity, atol=1e-5)


@pytest.mark.scenes
@pytest.mark.parametrize("name", ["lfamf_7x7", "lfamf_8x8"])
def test_fp16_meets_tolerance_on_real_scene(scenes, name):
    network = find_model(name).load()[0]
    crop = network.geometry.select_input_views(read_lightfield(scenes / "stanford_knights"))[:, :, 100:124, 100:124]
    graph = create_signature(network, 1, 24, 24)
    simulator = PrecisionSimulator(find_model(name), network)
    run = simulator.create_runner(simulator.fuse_network(torch.float16))
    assert parity.is_within_tolerance(
        parity.measure_parity(run, network, parity.iterate_tile_batches([crop], graph, Tiling((24, 24), 1, 0))), "fp16"
    )
