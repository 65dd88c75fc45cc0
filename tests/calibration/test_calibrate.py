"""FP16 and INT8 calibration, from scenes to ONNX graphs and engines."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from calibration import calibrate as calibrate_module
from calibration import int8, search
from calibration.calibrate import calibrate_network
from calibration.options import CalibrationOptions
from calibration.record import Calibration
from calibration.simulation import PrecisionSimulator, fuse_calibrated
from export import parity
from export.builders.tensorrt import build_plan
from export.models import find_model
from export.models.l2fmamba import random_weights as l2fmamba_weights
from export.models.lfamf import random_weights as lfamf_weights
from export.models.lfamf.reference import Config
from export.onnx_graph import export_onnx
from export.scenes import SceneRenderer
from export.target import Target
from lftrt.build.config import BuildOptions
from lftrt.build.workflows import build_bundle, load_bundle_calibration, load_bundle_network, rebuild_bundle
from lftrt.evaluation.parity import find_divergence
from plugins.adapter.op import run_reference
from runtime import InputError
from runtime.errors import ParityError
from runtime.manifest import Manifest
from tests.support.faults import swap_scan_directions
from tests.support.graphs import export_with_plugins, remove_plugin_nodes
from tests.support.kernels import run_guarded
from tests.support.networks import TINY_CONFIG, as_runner, convert_to_checkpoint, create_signature

LFAMF = replace(find_model("lfamf_7x7"), calibration_patch_size=12)
INT8_OPTIONS = BuildOptions("onnxruntime", "int8", tile=(12, 12))


def render_scenes(geometry, seed=5):
    return [SceneRenderer(seed).render(geometry.views_out, 24 * geometry.scale, 24 * geometry.scale)]


def read_qdq_scales(onnx_model):
    """Return the input scale and weight scales of each convolution in `onnx_model` that has dequantized operands."""
    graph = onnx_model.graph
    producers = {node.output[0]: node for node in graph.node}
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = []
    for node in graph.node:
        operands = [producers.get(name) for name in node.input[:2]]
        if node.op_type == "Conv" and operands[1] is not None and operands[1].op_type == "DequantizeLinear":
            assert [producers[operand.input[0]].op_type for operand in operands] == ["QuantizeLinear"] * 2
            zero_points = [constants[operand.input[2]] for operand in operands]
            assert all((zero == (128 if zero.dtype == np.uint8 else 0)).all() for zero in zero_points), "not symmetric"
            input_scale, weight_scales = (constants[operand.input[1]] for operand in operands)
            assert weight_scales.shape == (len(constants[producers[operands[1].input[0]].input[0]]),)
            scales.append((input_scale.item(), *weight_scales.tolist()))
    return sorted(scales)


def build_plans(*graph_files):
    return [build_plan(graph_file, "tensorrt_rtx") for graph_file in graph_files]


@pytest.fixture(scope="module", autouse=True)
def small_patches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lftrt.build.exporter.find_model", lambda name: LFAMF if name == LFAMF.name else find_model(name))
        yield


@pytest.fixture(scope="module")
def int8_bundle(tmp_path_factory, small_patches):
    directory = tmp_path_factory.mktemp("int8")
    torch.save(
        convert_to_checkpoint(lfamf_weights.create_random_lfamf(Config(7, 8, 16, 1, 1)), "lfamf_7x7"),
        directory / "tiny.pth",
    )
    build_bundle(
        "lfamf_7x7", directory / "bundle", INT8_OPTIONS, directory / "tiny.pth", CalibrationOptions(render_scenes)
    )
    return directory / "bundle"


@pytest.fixture(scope="module")
def gpu_calibration(int8_bundle):
    """This network is too narrow for INT8 to be profitable on a GPU, so the reformat cost is divided by 16."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8, "GPU_REFORMAT_MACS", int8.GPU_REFORMAT_MACS / 16)
        _, network = load_bundle_network(int8_bundle)
        return calibrate_network(
            LFAMF, network, "", "int8", CalibrationOptions(render_scenes, range_method="mse"), None
        )


def test_graph_quantizes_exactly_the_calibrated_layers(int8_bundle):
    calibration = load_bundle_calibration(int8_bundle)
    assert calibration.int8_mac_fraction > 0.5 and calibration.score.loss <= 0.1
    assert not {"gspnet.first", "gspnet.last"} & set(calibration.layers)
    expected = sorted(layer.input_scale for layer in calibration.layers.values() if layer.int8)
    assert [scales[0] for scales in read_qdq_scales(onnx.load(int8_bundle / "model.onnx"))] == expected
    assert 40 < Manifest.read(int8_bundle).parity.psnr < 70


def test_cpu_int8_uses_integer_kernels_and_matches_simulation(int8_bundle, tmp_path):
    """The session has ONNX Runtime's default optimizations, as in any application that loads the graph."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session = onnxruntime.InferenceSession(int8_bundle / "model.onnx", options)
    op_types = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    calibration = load_bundle_calibration(int8_bundle)
    assert op_types.count("QLinearConv") == len(calibration.int8_layer_names)

    model, network = load_bundle_network(int8_bundle)
    simulator = PrecisionSimulator(model, network)
    batch = parity.render_synthetic_batch(create_signature(network, 1, 12, 12))
    expected = network.run(batch)["luma_out"]
    simulated = simulator.create_runner(simulator.fuse_with_calibration(calibration))(batch)["luma_out"]
    (actual,) = session.run(["luma_out"], batch)
    assert np.std(actual - expected) == pytest.approx(np.std(simulated - expected), rel=0.15)


@pytest.mark.rtx
def test_gpu_int8_graphs_share_scales_and_build(int8_bundle, gpu_calibration, run_in_fresh_process, tmp_path):
    model, network = load_bundle_network(int8_bundle)
    graph = create_signature(network, 1, 12, 12)
    standard_file, plugin_file = tmp_path / "model.onnx", tmp_path / "plugins.onnx"
    int8_model = replace(model, fuse=lambda network, target: fuse_calibrated(model, network, gpu_calibration, target))
    export_onnx(int8_model.fuse(network, Target(torch.float16)), graph, standard_file)
    plugin_model, _ = export_with_plugins(int8_model, network, torch.float16, graph, plugin_file)
    assert read_qdq_scales(plugin_model) == read_qdq_scales(onnx.load(standard_file)) != []

    # A skip connection shares one Q/DQ pair with the convolution that it branches from.
    weights = {weight.name for weight in plugin_model.graph.initializer}
    quantized = [node.input[0] for node in plugin_model.graph.node if node.op_type == "QuantizeLinear"]
    activations = [name for name in quantized if name not in weights]
    assert any(layer.shares_input for layer in gpu_calibration.layers.values())
    assert len(set(activations)) == len(activations) <= len(gpu_calibration.int8_layer_names)

    onnx.save(remove_plugin_nodes(plugin_model), plugin_file)
    assert [plan[1:4] for plan in run_in_fresh_process(build_plans, plugin_file, standard_file)] == [b"trt"] * 2


def test_cpu_accepts_gpu_calibration_file(int8_bundle, gpu_calibration, tmp_path):
    model, network = load_bundle_network(int8_bundle)
    (tmp_path / "calibration.json").write_bytes(gpu_calibration.serialize())
    options = CalibrationOptions(precomputed=Calibration.read(tmp_path / "calibration.json"))
    assert calibrate_network(model, network, "", "int8", options, None, on_cpu=True) == gpu_calibration


def test_gpu_rejects_cpu_calibration_file(int8_bundle):
    model, network = load_bundle_network(int8_bundle)
    calibration = load_bundle_calibration(int8_bundle)
    with pytest.raises(InputError, match="for INT8 on a CPU"):
        calibrate_network(
            model, network, calibration.source.weights_sha256, "int8", CalibrationOptions(precomputed=calibration), None
        )


def test_tighter_budget_drops_sensitive_layers_then_fails(int8_bundle, monkeypatch):
    _, network = load_bundle_network(int8_bundle)
    loose = load_bundle_calibration(int8_bundle)
    corners_only = CalibrationOptions(
        lambda geometry: [views[::6, ::6] for views in render_scenes(geometry)], range_method="mse"
    )
    monkeypatch.setattr(search, "MIN_PARITY_DB", 62)
    monkeypatch.setattr(int8, "CPU_REFORMAT_MACS", 0)
    tight = calibrate_network(LFAMF, network, "", "int8", corners_only, None, on_cpu=True)
    assert (
        0 < tight.int8_mac_fraction < loose.int8_mac_fraction and tight.score.loss is None and tight.score.parity >= 62
    )
    noise_per_mac = {True: [], False: []}
    for layer in tight.layers.values():
        noise_per_mac[layer.int8].append(10 ** (-layer.parity / 10) / layer.share)
    assert max(noise_per_mac[True]) <= min(noise_per_mac[False])

    # Ranges and sensitivities do not depend on the budget, so the second calibration reuses them.
    monkeypatch.setattr(int8, "_calibrate_layers", lambda *_: tight.layers)
    monkeypatch.setattr(int8, "_rank_by_sensitivity", lambda *_: tight.layers)
    monkeypatch.setattr(search, "MIN_PARITY_DB", 150)
    with pytest.raises(ParityError, match=r"least sensitive layer alone gives \d+\.\d dB against FP32"):
        calibrate_network(LFAMF, network, "", "int8", corners_only, None, on_cpu=True)


class CacheMissError(Exception):
    pass


def test_cached_calibration_requires_same_weights_data_and_options(int8_bundle, tmp_path, monkeypatch):
    def raise_cache_miss(*arguments):
        raise CacheMissError

    monkeypatch.setattr(calibrate_module, PrecisionSimulator.__name__, raise_cache_miss)
    bundle, manifest = shutil.copytree(int8_bundle, tmp_path / "bundle"), Manifest.read(int8_bundle)
    build = partial(build_bundle, "lfamf_7x7", bundle, INT8_OPTIONS)
    weights_file = bundle / "weights.safetensors"
    assert build(weights_file, CalibrationOptions(render_scenes)) == rebuild_bundle(bundle) == manifest
    for weights, options in (
        (weights_file, CalibrationOptions(partial(render_scenes, seed=6))),
        (weights_file, CalibrationOptions(render_scenes, budget=0.2)),
        (weights_file, CalibrationOptions(render_scenes, range_method="mse")),
        (None, CalibrationOptions(render_scenes)),
    ):
        with pytest.raises(CacheMissError):
            build(weights, options)
    with pytest.raises(InputError, match=f"is for weights {manifest.recipe.weights_sha256[:12]} in int8, expected"):
        build(None, CalibrationOptions(precomputed=load_bundle_calibration(bundle)))


def test_int8_without_scenes_is_rejected(tmp_path):
    with pytest.raises(InputError, match="--calib"):
        build_bundle("lfamf_7x7", tmp_path, INT8_OPTIONS)


def create_overflowing_l2fmamba():
    network = l2fmamba_weights.create_random_l2fmamba(replace(TINY_CONFIG, views=2))
    layer = network.layers[1]
    for weight in (layer.mlp_expand.weight, layer.mlp_expand.bias, layer.mlp_depthwise.bias):
        weight *= 1e5
    layer.mlp_contract.weight /= 1e5
    return replace(find_model("l2fmamba_x2"), calibration_patch_size=4), network


def create_overflowing_lfamf():
    network = lfamf_weights.create_random_lfamf(Config(7, 8, 16, 1, 2))
    network.afnet.blocks[0].angular_1.weight *= 1e5
    network.afnet.blocks[0].angular_2.weight /= 1e5
    return LFAMF, network


def create_cancelling_lfamf():
    """Return a network that does not overflow, but whose head's bias causes catastrophic cancellation in FP16."""
    network = lfamf_weights.create_random_lfamf(Config(7, 8, 16, 1, 1))
    network.afnet.head_hidden.bias[:2] = 300
    network.afnet.head_out.weight[:, 1] = -network.afnet.head_out.weight[:, 0]
    return LFAMF, network


@pytest.mark.parametrize(
    ("create_case", "lowering", "expected"),
    [
        (create_overflowing_l2fmamba, run_guarded, ["layers.1"]),
        (create_overflowing_lfamf, run_reference, ["blocks.0"]),
        (create_cancelling_lfamf, run_reference, ["head_hidden", "head_out"]),
    ],
)
def test_fp16_keeps_unstable_submodules_in_fp32(create_case, lowering, expected):
    model, network = create_case()
    calibration = calibrate_network(model, network, "", "fp16", CalibrationOptions(), None)
    graph = create_signature(network, 1, 4, 4)
    batch = parity.render_synthetic_batch(graph)

    def is_accurate(calibration, lowering):
        run = as_runner(fuse_calibrated(model, network, calibration, Target(torch.float16, lowering)), graph)
        return parity.is_within_tolerance(parity.measure_parity(run, network, [batch]), "fp16")

    assert calibration.fp32_stages == expected
    assert is_accurate(calibration, lowering) and not is_accurate(None, run_reference)


def test_divergence_reports_first_faulty_layer(tiny_bundle, monkeypatch):
    manifest, (model, network) = Manifest.read(tiny_bundle), load_bundle_network(tiny_bundle)
    monkeypatch.setattr(
        Target, Target.from_platform.__name__, lambda config: Target(lower=swap_scan_directions(run_reference))
    )
    divergence = find_divergence(model, network, None, manifest.recipe, parity.render_synthetic_batch(manifest.graph))
    assert divergence.first == "layers.1" and np.min([*divergence.signal_to_error.values()][:2]) > 100
