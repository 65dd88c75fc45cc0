"""Exports, and their builds on two targets: one without extras, and the CUDA emulator with a fake TensorRT."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch

from calibration.options import CalibrationOptions
from export import parity
from export.builders import BUILDERS, autotuning
from export.builders.tensorrt import build_plan
from export.gpus import parse_gpu
from export.models.lfamf.random_weights import create_random_lfamf
from export.models.lfamf.reference import Config
from export.parity import read_inputs
from lftrt.build import demo, exporter, fallback, workflows
from lftrt.build.config import BuildOptions, ExportManifest, StagedExport
from lftrt.build.isolation import run_in_subprocess
from lftrt.build.workflows import export_bundle, rebuild_bundle
from lftrt.cli.main import main
from plugins.adapter.compiled_kernel import read_compiled_kernels
from runtime import BackendError, BundleError, Engine, InputError
from runtime.errors import ParityError
from runtime.gpu import Gpu
from runtime.manifest import Manifest
from tests.support.networks import convert_to_checkpoint
from tests.support.session_artifacts import build_once, install_without_extras

NETWORK_CONFIG = Config(7, 8, 16, 1, 1)
TENSORRT_PLUGIN_MODES = {"aot", "aot-linear", "native", "python", "none"}


class ExportResult(NamedTuple):
    directory: Path
    summary: str


def run_command(*command, directory=None, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == status and "Traceback" not in process.stderr, process.stdout + process.stderr
    return process.stdout + process.stderr


def list_supported_modes(export, gpu_name):
    gpu = parse_gpu(gpu_name)
    return {strategy.plugins for strategy in BUILDERS["tensorrt"].strategies if export.supports(strategy, gpu)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A narrow LFAMF in FP16, exported for a GPU with a T4's capability and an Orin's SM count.

    That GPU cannot run the kernels, so each build on the emulator, an Orin, also checks that a newer GPU can.
    """

    def write_export(directory):
        safetensors.torch.save_file(
            convert_to_checkpoint(create_random_lfamf(NETWORK_CONFIG, seed=1), "lfamf_7x7"), directory / "tiny"
        )
        options = ["--gpu", "sm_75:16", "--tile", "8", "--weights", directory / "tiny", "-o", directory / "my export"]
        (directory / "summary").write_text(run_command(sys.executable, "-m", "lftrt", "export", "lfamf_7x7", *options))

    directory = build_once(tmp_path_factory, "lfamf_export", write_export)
    return ExportResult(directory / "my export", (directory / "summary").read_text())


@pytest.fixture
def export(exported, tmp_path):
    return shutil.copytree(exported.directory, tmp_path / "bundle")


@pytest.fixture
def stubs(monkeypatch):
    """A dictionary from a function that `fallback` runs in a subprocess to the stub that runs instead."""
    stubs, run_isolated = {}, fallback.run_isolated_if_on_gpu

    def run_or_stub(config, function, *arguments):
        return stubs[function](*arguments) if function in stubs else run_isolated(config, function, *arguments)

    monkeypatch.setattr(fallback, "run_isolated_if_on_gpu", run_or_stub)
    return stubs


def write_empty_demo(directory):
    (directory / demo.VIEWS_DIRECTORY).mkdir()
    for name in demo.list_output_files(Manifest.read(directory).graph.geometry):
        (directory / name).touch()


def test_graphs_are_valid_and_have_metadata(exported):
    domains = {"model.onnx": set(), "plugins.onnx": {"lftrt"}, "plugins_linear.onnx": {"lftrt"}}
    for name, expected_domains in (domains | {"plugins_native.onnx": {"trt.plugins"}}).items():
        onnx.checker.check_model(exported.directory / name, full_check=True)
        model = onnx.load(exported.directory / name)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        assert metadata["model"].startswith("lfamf_7x7: 2x2 views to 7x7") and "8x8 tiles" in metadata["tiling"]
        assert "luma = 0.062745 +0.256788 R +0.504129 G +0.097906 B" in metadata["colour"]
        assert {node.domain for node in model.graph.node} - {""} == expected_domains
        assert ("TensorRT" in metadata["ops"]) == bool(expected_domains)


def test_native_graph_embeds_default_kernels(exported):
    kernels = {kernel.entry: kernel for kernel in reversed(read_compiled_kernels(exported.directory / "plugins.json"))}
    plugin_graph, native_graph = (
        onnx.load(exported.directory / f"plugins{suffix}.onnx").graph for suffix in ("", "_native")
    )
    assert native_graph.initializer == plugin_graph.initializer
    for node, native_node in zip(plugin_graph.node, native_graph.node, strict=True):
        assert (native_node.name, native_node.input, native_node.output) == (node.name, node.input, node.output)
        if node.domain:
            attributes = {item.name: onnx.helper.get_attribute_value(item) for item in native_node.attribute}
            kernel = kernels[node.op_type]
            assert attributes["ptx"].decode() == kernel.ptx and ".target sm_80\n" in kernel.ptx
            assert attributes["launch"] == [*kernel.grid, kernel.threads, kernel.shared_bytes]
    command = re.search(r"^trtexec +(.*)", exported.summary, re.MULTILINE)[1]
    assert "lftrt plugin-library -o trtexec/liblftrt_plugins.so && trtexec --onnx=plugins_native.onnx" in command
    assert "--staticPlugins=trtexec/liblftrt_plugins.so --stronglyTyped --noTF32" in command


def test_standard_graph_runs_in_onnxruntime(exported):
    inputs = read_inputs(exported.directory / "gate/inputs.json")
    expected = create_random_lfamf(NETWORK_CONFIG, seed=1).run(inputs)
    results = onnxruntime.InferenceSession(exported.directory / "model.onnx").run(list(expected), inputs)
    assert parity.is_within_tolerance(
        parity.compute_parity(dict(zip(expected, results, strict=True)), expected), "fp16"
    )
    assert np.array_equal(np.fromfile(exported.directory / "gate/chroma.bin", np.float32), inputs["chroma"].ravel())


def test_engine_rejects_unbuilt_export(exported):
    with pytest.raises(BundleError, match=r"no engine yet; rebuild it here with `lftrt rebuild '.*my export'`"):
        Engine(exported.directory)


def test_export_builds_without_extras(exported, export, tmp_path, tmp_path_factory):
    bin_directory = install_without_extras(tmp_path_factory)
    run_on_target = partial(run_command, directory=tmp_path, PYTHONPATH="", CUDA_VISIBLE_DEVICES="")
    assert "No module named torch" in run_on_target(bin_directory / "python", "-m", "torch", status=1)
    assert "--backend onnxruntime" in run_on_target(bin_directory / "lftrt", "rebuild", "bundle", status=1)
    run_on_target(bin_directory / "lftrt", "rebuild", "bundle", "--backend", "onnxruntime")
    manifest = Manifest.read(export)
    assert manifest.parity.psnr > 66 and manifest.witness_parity.psnr > 66 and (export / "demo.png").exists()
    assert Engine(export)(np.full((2, 2, 9, 10), 0.5)).shape == (7, 7, 9, 10)

    # Run the Polygraphy command that the export printed. It must fail on other outputs.
    check = shlex.split(re.search(r"^check +\(cd .* && \S+ (.*)\)$", exported.summary, re.MULTILINE)[1])
    polygraphy = bin_directory / "python", "-c", "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"
    assert "Pass Rate: 100.00%" in run_on_target(*polygraphy, *check, directory=export)
    shutil.copy(export / "gate/witness_outputs.json", export / "gate/outputs.json")
    assert "FAILED" in run_on_target(*polygraphy, *check, directory=export, status=1)
    message = run_on_target(bin_directory / "lftrt", "rebuild", "bundle", status=1)
    assert "corrupt gate/outputs.json" in message and "lftrt export lfamf_7x7" in message


@pytest.fixture
def released_export(pytestconfig, tmp_path):
    """Release 0.4.0's export of a small L2FMamba for an Orin. Its PTX runs only on sm_87."""
    with tarfile.open(pytestconfig.rootpath / "tests/released/export_1_orin.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


@pytest.mark.parametrize("name", ["t4", "a100", "orin-nano", "h100", "rtx5090", "sm_130:200"])
def test_export_supports_plugins_on_ampere_and_later(exported, name):
    expected = {"none"} if name == "t4" else TENSORRT_PLUGIN_MODES
    assert list_supported_modes(ExportManifest.read(exported.directory), name) == expected


def test_export_for_orin_requests_every_graph(exported, tmp_path, monkeypatch):
    def write_empty_graphs(self, directory, *arguments):
        for name in self.config.graph_files:
            (directory / name).touch()

    monkeypatch.setattr(exporter.Exporter, "_write_graphs", write_empty_graphs)
    weights = exported.directory / "weights.safetensors"
    export = export_bundle("lfamf_7x7", tmp_path / "bundle", BuildOptions(tile=(8, 8)), parse_gpu("orin"), weights)
    assert list_supported_modes(export, "l4") == TENSORRT_PLUGIN_MODES and "plugins_native.onnx" in export.sha256


def test_released_export_builds_without_pytorch(released_export, builder_faults, stubs, monkeypatch):
    monkeypatch.setattr(workflows, "EXPORT_DEPENDENCIES", ["not_installed"])
    stubs[autotuning.tune_launch_configs] = lambda kernels: {}
    files = ExportManifest.read(released_export).sha256
    manifest = rebuild_bundle(released_export)
    assert manifest.recipe.plugins == "aot" and manifest.parity.psnr > 66 and files.items() <= manifest.sha256.items()


def test_incompatible_gpu_error_has_export_command(released_export, builder_faults, monkeypatch):
    monkeypatch.setattr(fallback, "find_gpu", lambda: Gpu("NVIDIA L4", 89, 58))
    monkeypatch.setattr(workflows, "EXPORT_DEPENDENCIES", ["not_installed"])
    with pytest.raises(BundleError, match=r"exported for orin \(sm_87.*has NVIDIA L4") as error:
        rebuild_bundle(released_export)

    call = {}
    monkeypatch.setattr("lftrt.cli.export.export_bundle", lambda *args, **kwargs: call.update(kwargs, args=args))
    monkeypatch.setattr("lftrt.cli.export.print_export_summary", lambda *arguments: None)
    assert main(shlex.split(str(error.value).splitlines()[1])[1:]) == 0
    assert call["args"] == ("l2fmamba_x2", released_export, BuildOptions("tensorrt", "fp16", None, (6, 6), 1))
    assert call["gpu"] == Gpu("sm_89", 89, 58) and call["calibration_options"].precomputed


def test_rebuild_selects_fastest_strategy_and_reuses_timings(export, builder_faults, stubs, capsys):
    stubs[demo.run_demo] = write_empty_demo
    rebuild_bundle(export, "onnxruntime")  # a CPU build must not determine the backend of the next one
    stubs.clear()
    assert main(["rebuild", str(export)]) == 0
    manifest, summary = Manifest.read(export), capsys.readouterr().out
    assert (manifest.recipe.plugins, manifest.steps_down, manifest.capture_failure) == ("aot", [], None)
    assert "--loadInputs=luma:gate/luma.bin,chroma:gate/chroma.bin" in summary and "engine.plan" in summary
    assert rebuild_bundle(export) == manifest
    assert (export / "timing.cache").read_text() == "a build\n" * 2  # the test network and the main network

    assert manifest.launch_shapes and "tuning" in summary

    stubs.update(
        {
            autotuning.tune_launch_configs: lambda kernels: pytest.fail("autotuning ran again"),
            demo.run_demo: write_empty_demo,
        }
    )
    linear = rebuild_bundle(export, plugins="aot-linear")
    assert (linear.recipe.plugins, linear.launch_shapes) == ("aot-linear", manifest.launch_shapes)
    assert (export / "timing.cache").read_text() == "a build\n" * 4
    assert rebuild_bundle(export).recipe.plugins == "aot-linear"


def test_rebuild_in_another_power_mode(export, builder_faults, stubs, capsys, monkeypatch):
    """The export and the previous build are for 8 SMs, and the GPU now has 16."""
    stubs.update({autotuning.tune_launch_configs: lambda kernels: {}, demo.run_demo: write_empty_demo})
    monkeypatch.setattr(workflows, "EXPORT_DEPENDENCIES", ["not_installed"])
    original = ExportManifest.read(export)
    replace(original, specification=replace(original.specification, gpu=parse_gpu("orin-nx"))).write(export)
    manifest = rebuild_bundle(export, plugins="none")  # the fastest to emulate
    low_power_gpu = replace(manifest.recipe.gpu, multiprocessors=8)
    replace(manifest, recipe=replace(manifest.recipe, gpu=low_power_gpu), plugins_were_named=False).write(export)

    assert main(["rebuild", str(export)]) == 0
    config = Manifest.read(export).recipe
    assert config.plugins == "aot" and config.gpu.multiprocessors == 16
    assert (export / "timing.cache").read_text() == "a build\n" * 2  # the other mode's timings are discarded
    assert re.search(r"exported for +orin-nx .*has 16, which may be slower.*--gpu sm_87:16", capsys.readouterr().out)


@pytest.mark.usefixtures("gpu_plugin_library")
def test_native_strategy_uses_tuned_kernels_and_stores_library(export, builder_faults, stubs, capsys):
    last_candidates = {kernel.entry: kernel for kernel in read_compiled_kernels(export / "plugins.json")}
    launch_configs = {entry: kernel.launch_shape for entry, kernel in last_candidates.items()}
    stubs[autotuning.tune_launch_configs] = lambda kernels: launch_configs
    builder_faults.update({"aot": "builder error", "aot-linear": "builder error"})
    assert main(["rebuild", str(export)]) == 0
    manifest, summary = Manifest.read(export), capsys.readouterr().out
    assert manifest.recipe.plugins == "native" and manifest.parity.psnr > 66 and manifest.witness_parity.psnr > 66
    assert re.search(r"time +.*trtexec --loadEngine=engine.plan .*--staticPlugins=./liblftrt_plugins.so", summary)
    for node in (node for node in onnx.load(export / "engine.plan", "protobuf").graph.node if node.domain):
        attributes = {attribute.name: attribute.s.decode() for attribute in node.attribute}
        assert attributes["ptx"] == last_candidates[attributes["entry"]].ptx

    library = export / "liblftrt_plugins.so"
    library.write_bytes(library.read_bytes()[:1000])
    with pytest.raises(BundleError, match=r"liblftrt_plugins\.so is missing or corrupt"):
        Engine(export)
    stubs[demo.run_demo] = write_empty_demo
    rebuild_bundle(export, plugins="none")
    assert not library.exists()


@pytest.mark.usefixtures("set_header_version")
def test_rebuild_records_fallback_after_each_failure_type(export, builder_faults, stubs, capsys):
    stubs[autotuning.tune_launch_configs] = lambda kernels: run_in_subprocess(os.abort)
    builder_faults.update(
        {"aot": "crash", "aot-linear": "wrong output", "python": "builder error", "none": "no capture"}
    )
    assert main(["rebuild", str(export)]) == 0
    manifest, summary = Manifest.read(export), capsys.readouterr().out
    assert manifest.recipe.plugins == "none" and manifest.parity.psnr > 66
    reasons = {"aot": "SIGABRT", "aot-linear": "differs from PyTorch", "native": "needs TensorRT's headers"}
    reasons["python"] = "no implementation for a node"
    assert [record.plugins for record in manifest.steps_down] == list(reasons)
    for record in manifest.steps_down:
        assert reasons[record.plugins] in record.reason and record.was_tried == (record.plugins != "native")
        assert f"from tensorrt with {record.plugins} plugins: {record.reason}" in summary
    assert manifest.capture_failure in summary


def test_rebuild_preserves_user_plan(export, builder_faults, stubs):
    stubs[demo.run_demo] = write_empty_demo
    (export / "engine.plan").write_text("user data")
    with pytest.raises(InputError, match=r"engine\.plan exists"):
        rebuild_bundle(export)
    rebuild_bundle(export, "onnxruntime")
    assert (export / "engine.plan").read_text() == "user data"


def test_explicit_plugin_mode_disables_fallback(export, builder_faults, stubs):
    stubs[autotuning.tune_launch_configs] = lambda kernels: {}
    builder_faults["aot"] = "crash"
    before = sorted(export.rglob("*"))
    with pytest.raises(BackendError, match=r"SIGABRT\. Try omitting --plugins"):
        rebuild_bundle(export, plugins="aot")
    assert sorted(export.rglob("*")) == before


@pytest.fixture(scope="module")
def int8_export(pytestconfig, tmp_path_factory):
    """The released INT8 network, exported for TensorRT's standard ops."""
    released = pytestconfig.rootpath / "tests/released/format_1"

    def write_export(directory):
        options, gpu = BuildOptions("tensorrt", "int8", "none", tile=(6, 6)), Gpu("orin", 87, 16)
        calibration_options = CalibrationOptions(precomputed=workflows.load_bundle_calibration(released))
        export_bundle("l2fmamba_x2", directory, options, gpu, released / "weights.safetensors", calibration_options)

    return build_once(tmp_path_factory, "int8_export", write_export)


def test_int8_failure_hint_and_fp16_baseline(int8_export, builder_faults, stubs, tmp_path):
    stubs[demo.run_demo] = write_empty_demo
    export = shutil.copytree(int8_export, tmp_path / "bundle")
    builder_faults["none"] = "no INT8"
    with pytest.raises(ParityError, match=r"in INT8 only.*Try --precision fp16$"):
        rebuild_bundle(export)
    builder_faults.clear()
    assert rebuild_bundle(export).fp16_latency_ms > 0


@pytest.mark.parametrize(("fault", "message"), [("noise", "calibration predicts"), ("fp16", "built no int8 layer")])
def test_parity_check_rejects_noisy_or_unquantized_engine(int8_export, tmp_path, fault, message):
    export = shutil.copytree(int8_export, tmp_path / "bundle")
    fields = json.loads((export / "export.json").read_text())
    if fault == "noise":
        fields["simulated_int8_psnr"] += 5
    else:
        shutil.copy(export / "gate/without_int8/model.onnx", export / "model.onnx")
        fields["sha256"]["model.onnx"] = fields["sha256"]["gate/without_int8/model.onnx"]
    (export / "export.json").write_text(json.dumps(fields))
    with pytest.raises(ParityError, match=message):
        rebuild_bundle(export, "onnxruntime")


def test_new_export_removes_previous_build(int8_export, tmp_path):
    bundle = shutil.copytree(int8_export, tmp_path / "bundle")
    rebuild_bundle(bundle, "onnxruntime")
    export = export_bundle("l2fmamba_x2", bundle, BuildOptions(tile=(4, 4)), None, bundle / "weights.safetensors")
    names = {path.relative_to(bundle).as_posix() for path in bundle.rglob("*")}
    assert names == {*export.sha256, "export.json", "gate"}
    assert ExportManifest.read(bundle) == export


@pytest.mark.rtx
def test_tensorrt_parser_crash_raises_backend_error(exported):
    """TensorRT-RTX does not support plugins, and aborts on a plugin node."""
    with pytest.raises(BackendError, match=r"crashed|failed to parse"):
        run_in_subprocess(build_plan, exported.directory / "plugins.onnx", "tensorrt_rtx")


def test_torch_backend_tunes_same_kernels_as_tensorrt(exported, run_in_fresh_process):
    export = ExportManifest.read(exported.directory)
    config = export.specification.to_build_config(BUILDERS["torch"].strategies[0], export.specification.gpu)
    candidates = run_in_fresh_process(fallback._compile_kernels, StagedExport(exported.directory, export, None), config)
    assert len(candidates) > 10 and set(candidates) <= set(read_compiled_kernels(exported.directory / "plugins.json"))
