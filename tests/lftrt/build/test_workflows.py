"""Building and rebuilding on this machine: caching, the parity check, and the protection of user files."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch

from calibration.options import CalibrationOptions
from calibration.record import Calibration
from export import parity
from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.target import DTYPES, Target
from lftrt.build import config, exporter, fallback
from lftrt.build.config import BuildOptions
from lftrt.build.workflows import OverwritePolicy, build_bundle, rebuild_bundle
from lftrt.profiling.profiler import profile_bundle
from plugins.adapter.op import run_reference
from runtime import BundleError, Engine, InputError
from runtime.errors import ParityError
from runtime.manifest import Manifest
from tests.support.faults import SCAN_FAULTS, swap_scan_directions
from tests.support.networks import (
    TINY_CONFIG,
    TINY_OPTIONS,
    as_runner,
    convert_to_checkpoint,
    create_signature,
    save_tiny_checkpoint,
)


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def inject_fault(fault, monkeypatch):
    monkeypatch.setattr(Target, "from_platform", lambda config: Target(DTYPES[config.precision], fault(run_reference)))


class BuildStarted(Exception):
    pass


@pytest.fixture
def block_builds(monkeypatch):
    """Raise BuildStarted instead of exporting or building an engine."""

    def raise_build_started(*arguments, **options):
        raise BuildStarted

    monkeypatch.setattr(exporter.Exporter, "write", raise_build_started)
    monkeypatch.setattr(fallback, "EngineValidator", raise_build_started)


def test_bundle_files_and_manifest(tiny_bundle):
    assert {path.name for path in tiny_bundle.iterdir()} == {
        *("manifest.json", "model.onnx", "weights.safetensors", "demo", "demo.png", "export.json", "gate")
    }
    manifest = Manifest.read(tiny_bundle)
    assert manifest.graph.inputs == {"luma": [2, 5, 5, 8, 8]}
    assert manifest.graph.outputs == {"luma_out": [2, 5, 5, 16, 16]}
    assert manifest.parity.psnr > 100 and manifest.weights_description == "tiny.safetensors"


def test_unchanged_bundle_is_not_rebuilt(bundle, tmp_path, block_builds):
    renamed = save_tiny_checkpoint(tmp_path / "renamed.safetensors")
    assert build_bundle("l2fmamba_x2", bundle, TINY_OPTIONS, renamed) == rebuild_bundle(bundle) == Manifest.read(bundle)


def test_no_replace_reuses_or_rejects_bundle(bundle, tmp_path, block_builds):
    weights, before = save_tiny_checkpoint(tmp_path / "weights.safetensors"), read_tree(bundle)
    build = partial(build_bundle, "l2fmamba_x2", bundle, weights=weights, policy=OverwritePolicy(replace_bundle=False))
    assert build(TINY_OPTIONS) == Manifest.read(bundle)
    with pytest.raises(InputError, match="choose another directory"):
        build(replace(TINY_OPTIONS, batch=1))
    assert read_tree(bundle) == before


def test_no_replace_rejects_before_calibration(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "calibrate_network", lambda *arguments, **options: pytest.fail("calibration ran"))
    weights = save_tiny_checkpoint(tmp_path / "weights.safetensors")
    options, policy = replace(TINY_OPTIONS, precision="fp16"), OverwritePolicy(replace_bundle=False)
    with pytest.raises(InputError, match="choose another directory"):
        build_bundle("l2fmamba_x2", bundle, options, weights, policy=policy)


@pytest.mark.parametrize("changed", ["weights", "tile", "batch", "precision", "library", "engine file", "code"])
def test_any_change_triggers_rebuild(bundle, tmp_path, monkeypatch, block_builds, changed):
    options = {"tile": {"tile": (8, 12)}, "batch": {"batch": 1}, "precision": {"precision": "fp16"}}.get(changed, {})
    weights = save_tiny_checkpoint(tmp_path / "weights.safetensors", seed=changed == "weights")
    if changed == "library":
        fields = json.loads((bundle / "manifest.json").read_text())
        fields["recipe"]["versions"]["onnxruntime"] = "1.0.0"
        (bundle / "manifest.json").write_text(json.dumps(fields))
    if changed == "engine file":
        (bundle / "model.onnx").write_bytes(b"")
    if changed == "code":
        monkeypatch.setattr(config, "EXCLUDED_PREFIXES", ("export/qdq.py",))
    with pytest.raises(BuildStarted):
        build_bundle("l2fmamba_x2", bundle, replace(TINY_OPTIONS, **options), weights)


def test_source_digest_excludes_unrelated_files():
    files = config.list_hashed_sources("lfamf_7x7")
    assert {"export/models/lfamf/fused.py", "export/builders/tensorrt.py", "plugins/warp/kernels.py"} < set(files)
    assert not [name for name in files if re.search("l2fmamba|training|backward|^lftrt/", name)]
    assert all(list(config.SOURCE_ROOT.glob(f"{prefix.rstrip('/')}*")) for prefix in config.HASHED_PREFIXES)


def test_rebuild_restores_engine_and_keeps_user_files(bundle, tiny_bundle):
    (bundle / "model.onnx").unlink()
    user_files = ["notes.txt", "demo/notes.txt", "demo/view_09_09.png", "gate/notes.json"]
    for name in user_files:
        (bundle / name).write_text("user data")
    assert rebuild_bundle(bundle).weights_name == "tiny.safetensors"
    frame = np.random.default_rng(0).random((5, 5, 9, 11), np.float32)
    np.testing.assert_allclose(Engine(bundle)(frame), Engine(tiny_bundle)(frame), atol=1e-6)
    assert {(bundle / name).read_text() for name in user_files} == {"user data"}


@pytest.mark.parametrize("fault", SCAN_FAULTS)
def test_parity_failure_keeps_previous_bundle(bundle, monkeypatch, fault):
    inject_fault(fault, monkeypatch)
    before = read_tree(bundle.parent)
    with pytest.raises(ParityError, match="differs from PyTorch FP32"):
        build_bundle("l2fmamba_x2", bundle, replace(TINY_OPTIONS, batch=1), bundle / "weights.safetensors")
    assert read_tree(bundle.parent) == before


def test_random_weights_expose_fault_in_inactive_branch(tmp_path, tmp_path_factory, monkeypatch):
    network, weights = create_random_l2fmamba(TINY_CONFIG), tmp_path_factory.mktemp("weights") / "inactive.safetensors"
    network.layers[1].mixer.out_proj.weight.zero_()  # disables its only inter-view scan
    safetensors.torch.save_file(convert_to_checkpoint(network), weights)
    inject_fault(swap_scan_directions, monkeypatch)
    with pytest.raises(ParityError, match="with random test weights"):
        build_bundle("l2fmamba_x2", tmp_path / "bundle", BuildOptions("onnxruntime", "fp16", tile=(8, 8)), weights)
    assert not any(tmp_path.iterdir())


def test_fp16_passes_parity_check(tmp_path):
    options = replace(TINY_OPTIONS, precision="fp16", tile=(6, 9))
    manifest = build_bundle("l2fmamba_x2", tmp_path / "bundle", options, save_tiny_checkpoint(tmp_path / "weights"))
    assert 66 < manifest.parity.psnr < 110 and 66 < manifest.witness_parity.psnr < 110


@pytest.mark.parametrize("error", [np.nan, np.inf, 5 / 255])
def test_single_pixel_error_fails_parity(tiny_bundle, error):
    model = find_model("l2fmamba_x2")
    network = model.load(tiny_bundle / "weights.safetensors")[0]
    signature = create_signature(network, 2, 8, 8)

    def run(inputs):
        outputs = as_runner(model.fuse(network, Target()), signature)(inputs)
        outputs["luma_out"][0, 1, 2, 3, 4] += error
        return outputs

    assert not parity.is_within_tolerance(
        parity.measure_parity(run, network, [parity.render_synthetic_batch(signature)]), "fp16"
    )


@pytest.mark.parametrize("manifest", [None, '{"name": "my app"}', '{"format": 1}'])
def test_build_rejects_non_bundle_directory(tmp_path, block_builds, manifest):
    (tmp_path / "weights.safetensors").write_text("user data")
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match=r"not a bundle.*--overwrite"):
        build_bundle("l2fmamba_x2", tmp_path, TINY_OPTIONS)
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("name", ["weights.safetensors", "demo/view_01_01.png"])
def test_edited_bundle_file_requires_overwrite(bundle, tmp_path, block_builds, name):
    (bundle / name).write_text("user data")
    build = partial(build_bundle, "l2fmamba_x2", bundle, TINY_OPTIONS, save_tiny_checkpoint(tmp_path / "weights"))
    with pytest.raises(InputError, match=f"{name} exists.*--overwrite"):
        build()
    with pytest.raises(BuildStarted):
        build(policy=OverwritePolicy(overwrite=True))


def test_build_never_overwrites_input_checkpoint(bundle, tmp_path, block_builds):
    (tmp_path / "link.safetensors").hardlink_to(bundle / "weights.safetensors")
    with pytest.raises(InputError, match="would overwrite an input"):
        build_bundle(
            "l2fmamba_x2", bundle, TINY_OPTIONS, tmp_path / "link.safetensors", policy=OverwritePolicy(overwrite=True)
        )


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("overlap", "2", "overlap"),
        ("overlap", 8, "`overlap` is 8"),
        ("margin", -1, "`margin` is -1"),
        ("recipe.batch", 2.5, "recipe.batch"),
        ("recipe.batch", 3, "`batch` is 3, expected 2"),
        ("recipe.tile", [8], r"`tile` is \[8\], expected \[8, 8\]"),
        ("recipe.precision", "fp8", "`precision` is 'fp8'"),
        ("recipe.backend", "openvino", "`recipe.backend` 'openvino'"),
        ("recipe.library", "trt", "`recipe.library`"),
        ("recipe.gpu", {"name": "L4"}, "capability"),
        ("graph.inputs", {}, "`luma`"),
        ("graph.file", "../model.onnx", "outside the bundle"),
        ("parity", None, "parity"),
        ("format", "2", "format"),
    ],
)
def test_invalid_manifest_error_names_field(bundle, path, value, message):
    fields = node = json.loads((bundle / "manifest.json").read_text())
    *parents, name = path.split(".")
    for parent in parents:
        node = node[parent]
    node[name] = value
    (bundle / "manifest.json").write_text(json.dumps(fields))
    with pytest.raises(BundleError, match=f"{message}.*lftrt rebuild"):
        Engine(bundle)


def test_rebuild_repairs_corrupt_manifest(bundle, tiny_bundle):
    (bundle / "manifest.json").write_text("{")
    assert rebuild_bundle(bundle).recipe == Manifest.read(tiny_bundle).recipe == Engine(bundle).manifest.recipe


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields["source"].pop("budget"), "budget"),
        (lambda fields: fields.update(fp32_stages="stem"), "fp32_stages"),
        (lambda fields: fields.update(fp32_stages=["stern"]), "`fp32_stages` has 'stern'"),
        (lambda fields: fields["layers"].update(unknown=find_int8_layer(fields)), "`layers` has 'unknown'"),
        (lambda fields: find_int8_layer(fields).update(input_scale=0), "`input_scale` is 0"),
        (lambda fields: find_int8_layer(fields).update(bias_correction=[0, 1]), "`bias_correction` of"),
    ],
)
def test_invalid_calibration_error_names_field(pytestconfig, tmp_path, block_builds, edit, message):
    released = pytestconfig.rootpath / "tests/released/format_1"
    fields = json.loads((released / "calibration.json").read_text())
    edit(fields)
    (tmp_path / "calibration.json").write_text(json.dumps(fields))
    options, weights = replace(TINY_OPTIONS, precision="int8"), released / "weights.safetensors"
    with pytest.raises(InputError, match=f"{message}.*calibrate again"):
        calibration_options = CalibrationOptions(precomputed=Calibration.read(tmp_path / "calibration.json"))
        build_bundle("l2fmamba_x2", tmp_path / "bundle", options, weights, calibration_options)


def find_int8_layer(fields):
    return next(layer for layer in fields["layers"].values() if layer["int8"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (BuildOptions(tile=(2, 32)), "--tile must be at least 4, got 2x32"),
        (BuildOptions(batch=0), "--batch must be from 1 to 256, got 0"),
        (BuildOptions(tile=(9000, 9000)), "at most 65536 .* got 81000000"),
    ],
)
def test_invalid_size_fails_before_build(tmp_path, block_builds, options, message):
    with pytest.raises(InputError, match=message):
        build_bundle("l2fmamba_x4", tmp_path / "bundle", options)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("backend", "plugins"),
    [
        pytest.param("torch", None, marks=pytest.mark.torch_cuda),
        pytest.param("tensorrt", "aot", marks=pytest.mark.tensorrt),
        pytest.param("tensorrt", "aot-linear", marks=pytest.mark.tensorrt),
        pytest.param("tensorrt", "python", marks=pytest.mark.tensorrt),
        pytest.param("tensorrt", "none", marks=pytest.mark.tensorrt),
    ],
)
@pytest.mark.parametrize("model_name", ["l2fmamba_x4", "lfamf_7x7"])
def test_gpu_backend_matches_pytorch(tmp_path, model_name, backend, plugins, precision):
    manifest = build_bundle(model_name, tmp_path, BuildOptions(backend, precision, plugins))
    batch = parity.render_synthetic_batch(manifest.graph)
    expected = find_model(model_name).load()[0].run(batch)["luma_out"][0].clip(0, 1)
    with Engine(tmp_path) as engine:
        np.testing.assert_allclose(engine(batch["luma"][0])[1:-1], expected[1:-1], atol=4 / 255)
    stages = profile_bundle(tmp_path, tmp_path, None, 0.1).stages_ms
    assert {"scan" if model_name == "l2fmamba_x4" else "warp", "convolutions"} < set(stages)
