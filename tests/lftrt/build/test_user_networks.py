"""Bundles from a user's Python file, ONNX file or module, through the command line and `build_engine`."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from einops import rearrange
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional as F

from calibration.record import Calibration
from export.builders.tensorrt import build_plan
from export.imported import import_network
from export.imported.user_code import run_user_code
from export.models.source import CallingConvention, NetworkSource, parse_model_source
from export.onnx_graph import export_onnx
from export.scenes import SceneRenderer
from export.target import Target, trace_kernel_launches
from lftrt import build_engine
from lftrt.build import workflows
from lftrt.build.config import ExportManifest
from lftrt.build.isolation import run_in_subprocess
from lftrt.cli.main import main
from runtime import Engine
from runtime.errors import InputError
from runtime.manifest import Manifest
from tests.support.graphs import export_with_plugins, run_node_by_node
from tests.support.networks import create_signature
from tests.support.session_artifacts import build_once

REPOSITORY = Path(__file__).parents[2] / "support/user_repository"
QUIRKY, OTHERS = "model/SR/Quirky.py", "model/SR/others.py"


def run_lftrt(*arguments):
    return main(list(map(str, arguments)))


def import_file(path, weights="factory", **convention):
    return import_network(parse_model_source(str(path), CallingConvention(**convention)), Path(weights))


def create_frame(view_count, length):
    return SceneRenderer(0).render(view_count, length, length)[..., 1].clip(0.2, 0.8)


class ResidualNet(nn.Module):
    """2x on a macro-pixel mosaic of 3x3 views, at any tile."""

    def __init__(self, activation=F.gelu):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Conv2d(*channels, 3, padding=1) for channels in ((1, 16), (16, 16), (16, 4)))
        self.activation = activation

    def forward(self, mosaic):
        views = rearrange(mosaic, "b c (h u) (w v) -> (b u v) c h w", u=3, v=3)
        residual = self.layers[2](self.activation(self.layers[1](self.layers[0](views).relu())))
        views = F.interpolate(views, scale_factor=2.0, mode="bicubic") + 0.05 * F.pixel_shuffle(residual, 2)
        return rearrange(views, "(b u v) c h w -> b c (h u) (w v)", u=3, v=3)


build_residual_net = partial(build_engine, input_views=3, layout="macropixel", backend="onnxruntime")


def assert_engine_matches_residual_net(bundle, atol):
    with Engine(bundle, check_view_order=False) as engine, torch.no_grad():
        frame = create_frame(3, engine.manifest.recipe.tile[0])
        expected = ResidualNet()(rearrange(torch.tensor(frame), "u v h w -> 1 1 (h u) (w v)"))
        expected = rearrange(expected, "1 1 (h u) (w v) -> u v h w", u=3, v=3)
        np.testing.assert_allclose(engine(frame), expected, atol=atol)


@pytest.fixture(scope="session")
def quirky_build(tmp_path_factory):
    """Build Quirky.py from a BasicLFSR checkpoint, then delete its repository. Tests must not modify the result."""

    def build(directory):
        repository = shutil.copytree(REPOSITORY, directory / "repository")
        _, network, tensors = import_file(repository / QUIRKY, scale=2)
        tensors = {key: 1.1 * x if x.is_floating_point() else x for key, x in tensors.items()}
        torch.save({"epoch": 3, "state_dict": {f"module.{key}": x for key, x in tensors.items()}}, directory / "a.pth")
        network.reference.module.load_state_dict(tensors)
        mosaic = rearrange(torch.tensor(create_frame(5, 16)), "u v h w -> 1 1 (u h) (v w)")
        with run_user_code("running"):
            np.save(directory / "expected.npy", network.reference.module(mosaic, [5, 5])["SR"])
        options = "--weights", directory / "a.pth", "--scale", 2, "--backend", "onnxruntime"
        assert run_lftrt("engine", repository / QUIRKY, *options, "-o", directory / "bundle") == 0
        shutil.rmtree(repository)

    return build_once(tmp_path_factory, "quirky", build)


def test_engine_matches_research_code(quirky_build):
    with Engine(quirky_build / "bundle", check_view_order=False) as engine:
        actual, manifest = engine(create_frame(5, 16)), engine.manifest
    expected = rearrange(np.load(quirky_build / "expected.npy"), "1 1 (u h) (v w) -> u v h w", u=5, v=5)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (manifest.recipe.model, manifest.recipe.tile, manifest.weights_name) == ("Quirky", [16, 16], "a.pth")
    assert manifest.parameter_count == 80 + 288 + 584 + 16 + 292
    assert not {"utils", "utils.masks", "resampling"} & sys.modules.keys()


@pytest.mark.rtx
def test_tensorrt_builds_the_rewritten_graph_in_fp16(quirky_build, tmp_path):
    model, network = workflows.load_bundle_network(quirky_build / "bundle")
    graph_file = tmp_path / "model.onnx"
    export_onnx(model.fuse(network, Target(torch.float16)), create_signature(network, 1, 16, 16), graph_file)
    assert "Col2Im" not in {node.op_type for node in onnx.load(graph_file).graph.node}
    assert run_in_subprocess(partial(build_plan, library="tensorrt_rtx"), graph_file)[1:4] == b"trt"


def test_commands_need_no_user_code(quirky_build, tmp_path, capsys, monkeypatch):
    bundle = shutil.copytree(quirky_build / "bundle", tmp_path / "bundle")
    np.save(scene := tmp_path / "scene.npy", create_frame(5, 32))
    assert run_lftrt("run", bundle, bundle / "demo", "-o", tmp_path / "result.npy") == 0
    assert run_lftrt("evaluate", bundle, scene, "--min-psnr", 30) == 0
    assert run_lftrt("profile", bundle, "--seconds", 0) == 0
    assert "Quirky.py:" in (bundle / "profile/profile.json").read_text()
    capsys.readouterr()
    assert run_lftrt("parity", bundle, "--layers", "--json") == 0
    results = json.loads(capsys.readouterr().out)
    assert results["psnr"] > 120 and results["layers"]["first"] is None

    before = Manifest.read(bundle)
    monkeypatch.setattr(workflows, "compute_source_digest", lambda name: "another version")
    (bundle / "model.onnx").unlink()
    assert run_lftrt("rebuild", bundle) == 0
    after = Manifest.read(bundle)
    assert (after.recipe, after.weights_name, after.flop_count) == (before.recipe, "a.pth", before.flop_count)


def test_identity_follows_every_imported_file(tmp_path):
    repository = shutil.copytree(REPOSITORY, tmp_path / "repository", ignore=shutil.ignore_patterns("__pycache__"))
    identities = []
    for name in (None, None, QUIRKY, "utils/masks.py", "model/SR/resampling.py"):
        if name:
            (repository / name).write_text((repository / name).read_text() + "# edited\n")
        identities.append(import_file(repository / QUIRKY, scale=2)[1].identity)
    assert identities[0] == identities[1] and len(set(identities)) == 4
    assert not list(repository.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (QUIRKY, "--weights factory", "pass the --scale of Quirky"),
        (QUIRKY, "--scale 2", "pass the checkpoint of Quirky with --weights"),
        (QUIRKY, "--scale 4 --weights {checkpoint}", "'last.weight' has shape [4, 8, 3, 3], expected [16, 8, 3, 3]"),
        (QUIRKY, "--scale 2 --weights factory --tile 8", "Quirky.py:27: EinopsError"),
        (QUIRKY, "--scale 2 --weights factory --tile 8", "The network runs with --tile 16x16"),
        (QUIRKY, "--scale 2 --weights factory --argument chanels=8", "does not read --argument chanels"),
        (QUIRKY, "--scale 2 --weights factory --output-layout stack", "returns SR: [1, 1, 160, 160]; expected"),
        (QUIRKY, "--scale 2 --layout buv", "a layout must be one of mosaic"),
        (OTHERS, "--scale 2", "Its modules are: MambaNet, AngularNet"),
        (f"{OTHERS}:MambaNet", "--scale 2", "add --argument channels=VALUE"),
        (f"{OTHERS}:AngularNet", "--input-views 2 --output-views 5 --layout stack --weights factory", "--output-key"),
        ("model/SR/absent.py", "--scale 2", "is not a file"),
    ],
)
def test_bad_options_name_cause_and_fix(quirky_build, tmp_path, capsys, model, options, message):
    options = [option.format(checkpoint=quirky_build / "a.pth") for option in options.split()]
    assert run_lftrt("engine", REPOSITORY / model, *options, "-o", tmp_path / "bundle") == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_missing_import_is_named_with_its_line(tmp_path):
    (tmp_path / "net.py").write_text("import torch\nimport absent_library.layers\n")
    with pytest.raises(InputError, match=r"net.py:2: ModuleNotFoundError.*absent_library.*pip install"):
        import_file(tmp_path / "net.py", scale=2)


@pytest.mark.parametrize(("views", "options"), [((3, 5), []), ((2, 5), ["--disparity-key", 0])])
def test_angular_network(tmp_path, views, options):
    options = [*options, "--input-views", views[0], "--output-views", views[1], "--layout", "stack", "--tile", 24]
    options += ["--output-key", 2, "--weights", "factory", "--backend", "onnxruntime"]
    assert run_lftrt("engine", REPOSITORY / f"{OTHERS}:AngularNet", *options, "-o", tmp_path) == 0
    ground_truth = SceneRenderer(0).render(5, 40, 40, max_disparity=0)
    with Engine(tmp_path, check_view_order=False) as engine:
        geometry = engine.manifest.graph.geometry
        assert ("disparity" in engine.manifest.graph.outputs) == ("--disparity-key" in options)
        np.testing.assert_allclose(engine(geometry.make_network_input(ground_truth)), ground_truth, atol=0.05)


def test_module_in_int8_within_budget(tmp_path):
    np.save(scene := tmp_path / "scene.npy", create_frame(3, 64))
    module = ResidualNet()
    bundle = build_residual_net(module, tmp_path / "bundle", precision="int8", tile=16, calibration_scenes=scene)
    calibration = Calibration.read(bundle / "calibration.json")
    assert calibration.int8_layer_names and calibration.score.loss <= 0.1
    assert module.training and all(parameter.requires_grad for parameter in module.parameters())
    assert_engine_matches_residual_net(bundle, atol=2e-3)


def test_frame_search_then_no_rebuild(tmp_path):
    bundle = build_residual_net(ResidualNet(), tmp_path, frame=40)
    assert Manifest.read(bundle).recipe.tile == [40, 40]
    assert_engine_matches_residual_net(bundle, atol=1e-5)
    modified = (bundle / "manifest.json").stat().st_mtime_ns
    build_residual_net(ResidualNet(), tmp_path, frame=40)
    assert (bundle / "manifest.json").stat().st_mtime_ns == modified


def test_wrong_mosaic_layout_is_rejected(tmp_path):
    with pytest.raises(InputError, match="add --layout macropixel --output-layout macropixel"):
        build_residual_net(ResidualNet(), tmp_path / "bundle", layout=None)


def test_op_without_onnx_form_is_named_with_its_line(tmp_path):
    def apply_activation(x):
        return torch.special.bessel_j0(x)

    line = apply_activation.__code__.co_firstlineno + 1
    with pytest.raises(InputError, match=f"`special_bessel_j0` at test_user_networks.py:{line} to ONNX"):
        build_residual_net(ResidualNet(apply_activation), tmp_path / "bundle", tile=8)


def test_onnx_file_in_fp16(tmp_path):
    example = (torch.zeros(1, 1, 36, 36),)
    torch.onnx.export(ResidualNet().eval(), example, tmp_path / "net.onnx", opset_version=20, verbose=False)
    options = "--input-views", 3, "--layout", "macropixel", "--precision", "fp16", "--backend", "onnxruntime"
    assert run_lftrt("engine", tmp_path / "net.onnx", *options, "--batch", 2, "-o", tmp_path / "bundle") == 0
    (tmp_path / "net.onnx").unlink()
    assert Manifest.read(tmp_path / "bundle").recipe.tile == [12, 12]
    assert_engine_matches_residual_net(tmp_path / "bundle", atol=5e-4)
    assert run_lftrt("parity", tmp_path / "bundle") == 0


def test_onnx_file_with_dynamic_shapes_and_subgraph(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 15]>
    graph (float[b, 1, h, w] x) => (float[b, 1, h, w] y) {
        shape = Shape(x)
        flat = Flatten(x)
        total = ReduceMax<keepdims = 0>(x)
        zero = Constant<value = float {0}>()
        positive = Greater(total, zero)
        gained = If(positive) <then_branch = a () => (float[b, n] p) { p = Mul(flat, gain) },
                               else_branch = b () => (float[b, n] q) { q = Identity(flat) }>
        y = Reshape(gained, shape)
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(np.float32([0.99]), "gain"))
    onnx.save(model, tmp_path / "net.onnx")
    assert (
        run_lftrt("engine", tmp_path / "net.onnx", "--tile", "8x12", "--backend", "onnxruntime", "-o", tmp_path / "b")
        == 0
    )
    with Engine(tmp_path / "b", check_view_order=False) as engine:
        np.testing.assert_allclose(engine(frame := create_frame(5, 20)), 0.99 * frame, atol=1e-6)

    model.graph.node.append(helper.make_node("Deform", ["y"], ["z"], "deform_1", domain="mmcv"))
    model.opset_import.append(helper.make_opsetid("mmcv", 1))
    onnx.save(model, tmp_path / "net.onnx")
    with pytest.raises(InputError, match="`Deform` at node deform_1"):
        import_network(NetworkSource(tmp_path / "net.onnx", "net"))


def test_mamba_plugins_match_pytorch_in_fp16(tmp_path):
    convention = CallingConvention(scale=2, input_views=2, arguments={"channels": 8})
    source = parse_model_source(str(REPOSITORY / f"{OTHERS}:MambaNet"), convention)
    model, network, _ = import_network(source, Path("factory"), tile=(4, 4))
    signature, inputs = create_signature(network, 1, 4, 4), {"luma": create_frame(2, 4)[None]}
    graph, plugins = export_with_plugins(model, network, torch.float16, signature, tmp_path / "plugins.onnx")
    actual = run_node_by_node(graph, plugins, inputs)["luma_out"]
    np.testing.assert_allclose(actual, network.run(inputs)["luma_out"], atol=2e-5)
    launches = trace_kernel_launches(
        partial(model.fuse, network), Target(torch.float16, sm_count=132), signature.inputs
    )
    assert {launch.name for launch in launches} == plugins.keys() != set()


def export_for_gpu(bundle):
    options = "--scale", 2, "--input-views", 2, "--tile", 8, "--weights", "factory", "--argument", "channels=8"
    return run_lftrt(
        "export", REPOSITORY / f"{OTHERS}:MambaNet", *options, "--precision", "fp32", "--gpu", "sm_87", "-o", bundle
    )


def test_mamba_network_gets_plugins(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert run_in_subprocess(export_for_gpu, tmp_path) == 0
    assert any(node.op_type.startswith("mamba_") for node in onnx.load(tmp_path / "plugins.onnx").graph.node)
    assert run_lftrt("rebuild", tmp_path, "--backend", "onnxruntime") == 0
    assert Manifest.read(tmp_path).parity.psnr > 120


def test_network_without_scan_gets_no_plugins(tmp_path):
    export = ExportManifest.read(
        build_residual_net(ResidualNet(), tmp_path, backend="auto", tile=8, export_for_gpu="sm_87")
    )
    assert export.specification.graph_files == ["model.onnx"] and export.specification.backend == "tensorrt"
    with pytest.raises(InputError, match="needs no plugins"):
        build_residual_net(ResidualNet(), tmp_path, backend="auto", plugins="aot", tile=8, export_for_gpu="sm_87")
