import json
import shlex
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from lftrt.profiling import trtexec
from lftrt.profiling.profiler import TimedEngine, _profile_network, classify_layer
from runtime import BackendError, Engine
from runtime.backends.base import Latency
from runtime.backends.onnxruntime import parse_node_times
from runtime.backends.tensorrt import BackendRunner, group_times_by_onnx_nodes

ENGINE_INSPECTOR_OUTPUT = {
    "Layers": [
        {"Name": "__myl_AddMul_myl0_3", "Metadata": "[ONNX Layer: stem/Conv]\x1f[ONNX Layer: stem/LeakyRelu]"},
        {"Name": "layers.0/scan_outputs", "Metadata": ""},
    ]
}


def install_fake_trtexec(directory, monkeypatch, version, fault=""):
    """Put a fake trtexec of `version` on PATH. It reports 1 ms per run with a CUDA graph, and 9 ms without."""
    script = Path(__file__).parents[2] / "support/trtexec.py"
    (directory / "trtexec").write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, str(script), version, fault])} "$@"'
    )
    (directory / "trtexec").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory))


def profile_mock_engine(directory, version, plugins="aot", library="tensorrt", use_trtexec=True, capture_failure=None):
    runner = mock.MagicMock(spec=BackendRunner, device=mock.MagicMock(), profiler=BackendRunner.profiler)
    runner.capture_failure = capture_failure
    runner.get_trtexec_incompatibility = BackendRunner.get_trtexec_incompatibility
    runner.map_layers_to_onnx_nodes = partial(
        group_times_by_onnx_nodes, inspector_json=json.dumps(ENGINE_INSPECTOR_OUTPUT)
    )
    runner.profile_layers.return_value = {"__myl_AddMul_myl0_3": 2}
    runner.measure_latency.return_value = Latency(5, 8, 3)
    runner.measure_latency_without_cuda_graph.return_value = Latency(7, 8, 3)
    engine = mock.Mock(runner=runner)
    engine.manifest.recipe = mock.Mock(
        backend="tensorrt", library=library, plugins=plugins, versions={library: version}
    )
    engine.manifest.graph.file = "engine.plan"
    engine.manifest.latency_ms = 5
    (bundle := directory / "my bundle; $x").mkdir()
    (bundle / "engine.plan").write_text(plugins)
    (bundle / "liblftrt_plugins.so").touch()
    return _profile_network(engine, bundle, directory, 0.5, 0, use_trtexec)


@pytest.mark.parametrize(
    ("version", "banner", "plugins"), [("10.3.0", "100300", "native"), ("11.4.1.3", "110401", "aot")]
)
def test_trtexec_results_match_across_versions(tmp_path, monkeypatch, version, banner, plugins):
    install_fake_trtexec(tmp_path, monkeypatch, banner)
    network_profile = profile_mock_engine(tmp_path, version, plugins)
    assert (network_profile.profiler, network_profile.why_not_trtexec) == ("trtexec", None)
    assert (network_profile.latency, network_profile.without_cuda_graph.median_ms) == (
        Latency(1, pytest.approx(1.03), 100),
        9,
    )
    assert network_profile.layers_ms == {"layers.0/scan_outputs": 0.75, "stem/Conv + stem/LeakyRelu": 0.25}
    assert f"--loadEngine={tmp_path}/my bundle; $x/engine.plan" in shlex.split(network_profile.trtexec_commands[0])


@pytest.mark.parametrize(
    ("banner", "options", "reason", "command_count"),
    [
        (None, {}, "not installed", 2),
        ("100300", {}, "is TensorRT v100300, and the plan needs v110401", 2),
        ("110401", {"use_trtexec": False}, "turned off", 2),
        ("110401", {"plugins": "python"}, "--plugins python", 0),
        ("110401", {"plugins": "none", "library": "tensorrt_rtx"}, "TensorRT-RTX", 0),
        ("110401", {"capture_failure": "it has loops"}, "without a CUDA graph: it has loops", 0),
    ],
)
def test_fallback_reports_profiler_and_reason(tmp_path, monkeypatch, banner, options, reason, command_count):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(trtexec, "SYSTEM_INSTALL_DIRECTORY", str(tmp_path))
    if banner:
        install_fake_trtexec(tmp_path, monkeypatch, banner)
    network_profile = profile_mock_engine(tmp_path, "11.4.1.3", **options)
    assert network_profile.profiler == "TensorRT's IProfiler" and reason in network_profile.why_not_trtexec
    assert (network_profile.latency.median_ms, network_profile.without_cuda_graph.median_ms) == (5, 7)
    assert len(network_profile.trtexec_commands) == command_count


@pytest.mark.parametrize(
    ("fault", "message"),
    [("crash", "Engine deserialization failed"), ("capture", "capture"), ("cut", "cannot be read")],
)
def test_trtexec_failure_raises(tmp_path, monkeypatch, fault, message):
    install_fake_trtexec(tmp_path, monkeypatch, "110401", fault)
    with pytest.raises(BackendError, match=f"{message}.*--no-trtexec"):
        profile_mock_engine(tmp_path, "11.4.1.3")


@pytest.mark.parametrize(
    ("layer", "stage"),
    [
        ("layers.3/contract_project/Conv (Conv)", "MLP"),
        ("layers.3/conv_project", "convolutions"),
        ("scan_chunk_1", "scan"),
        ("carry_states_0", "scan"),
        ("sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc", "convolutions"),
        ("triton_poi_fused_convert_element_type_3", "other layers"),
        ("Reformatting CopyNode for Input Tensor 0 to layers.0/scan_outputs", "other layers"),
    ],
)
def test_classify_layer(layer, stage):
    assert classify_layer(layer) == stage


def test_onnxruntime_profile_skips_loop_bodies_and_earlier_runs():
    def create_node_event(name, start, duration):
        return {"cat": "Node", "name": f"{name}_kernel_time", "ts": start, "dur": duration, "args": {"op_name": "Op"}}

    runs = [{"cat": "Session", "name": "model_run", "ts": start} for start in (0, 5000)]
    events = [
        create_node_event("loop", 1, 4000),
        create_node_event("body", 5001, 10),
        create_node_event("loop", 5001, 2000),
        create_node_event("next", 7001, 500),
        *runs,
    ]
    assert parse_node_times(events) == {"loop (Op)": 2, "next (Op)": 0.5}


def test_pre_and_post_processing_time_excludes_network(tiny_bundle):
    with TimedEngine(tiny_bundle) as engine, mock.patch.object(engine.runner, "execute") as execute:
        assert engine.measure_pre_post_processing(engine.create_random_frame((8, 8)), 0).runs == 3
    execute.assert_not_called()


def test_engine_works_after_profiling(tiny_bundle):
    engine = TimedEngine(tiny_bundle)
    frame = engine.create_random_frame((8, 8))
    assert engine.measure_pre_post_processing(frame, 0).runs == 3 and engine.runner.profile_layers()
    assert np.array_equal(engine(frame[::-1]), Engine(tiny_bundle)(frame[::-1]))
