"""NVIDIA's ONNX parser and builder, from TensorRT-RTX, on the exported graphs."""

import json
from functools import partial

import onnx
import pytest

from export.builders.tensorrt import build_plan
from export.models import find_model
from export.onnx_graph import export_onnx
from export.target import DTYPES, Target
from lftrt.build.isolation import run_in_subprocess
from lftrt.profiling.profiler import compute_stage_fractions
from runtime import BackendError
from runtime.backends.tensorrt import group_times_by_onnx_nodes
from tests.support.graphs import export_with_plugins, remove_plugin_nodes
from tests.support.networks import create_signature

pytestmark = pytest.mark.rtx

build_rtx_plan = partial(build_plan, library="tensorrt_rtx")


@pytest.mark.parametrize(
    ("model_name", "precision"),
    [("l2fmamba_x4", "fp16"), ("l2fmamba_x2", "fp32"), ("lfamf_7x7", "fp16"), ("lfamf_8x8", "fp32")],
)
def test_standard_graph_and_non_plugin_layers_build(tmp_path, model_name, precision):
    model, dtype = find_model(model_name), DTYPES[precision]
    full_network = model.load()[0]
    network = model.create_test_network(full_network)  # the full width and every layer type, in fewer blocks
    graph = create_signature(network, 1, model.tile, model.tile)
    standard_file, plugin_file = tmp_path / "model.onnx", tmp_path / "plugins.onnx"
    export_onnx(model.fuse(network, Target(dtype)), graph, standard_file)
    if model_name == "lfamf_7x7":  # only LFAMF has standard ops between consecutive blocks
        network = full_network
    plugin_model, _ = export_with_plugins(model, network, dtype, graph, plugin_file)
    onnx.save(remove_plugin_nodes(plugin_model), plugin_file)
    for graph_file in (standard_file, plugin_file):
        assert run_in_subprocess(build_rtx_plan, graph_file)[1:4] == b"trt"


def list_parsed_stages(graph_file):
    import tensorrt_rtx as trt

    builder = trt.Builder(logger := trt.Logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    assert trt.OnnxParser(network, logger).parse(graph_file.read_bytes())
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    inspector_json = json.dumps({"Layers": [{"Name": str(i), "Metadata": x.metadata} for i, x in enumerate(layers)]})
    return set(
        compute_stage_fractions(group_times_by_onnx_nodes({str(i): 1 for i in range(len(layers))}, inspector_json))
    )


def test_parser_preserves_node_names_for_profiling(run_in_fresh_process, tiny_bundle):
    stages = run_in_fresh_process(list_parsed_stages, tiny_bundle / "model.onnx")
    assert stages > {"scan", "MLP", "convolutions", "upsampler"}


def test_parse_error_includes_parser_message(tmp_path):
    node = onnx.helper.make_node("Relu", ["missing"], ["y"])
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1])
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "bad", [], [output])), tmp_path / "model.onnx")
    with pytest.raises(BackendError, match=r"failed to parse model\.onnx \(first logged: .*Relu"):
        run_in_subprocess(build_rtx_plan, tmp_path / "model.onnx")


def record_builder_settings(graph_file, cache_file):
    """Build `graph_file` twice. Return the settings that each build passed to TensorRT, and the first one's cache."""
    import tensorrt_rtx as trt

    build, create_cache = trt.Builder.build_serialized_network, trt.IBuilderConfig.create_timing_cache
    settings, loaded_caches = [], []

    def record_build(builder, network, config):
        flags = {name for name, flag in trt.BuilderFlag.__members__.items() if config.get_flag(flag)}
        is_strongly_typed = network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        settings.append((flags, is_strongly_typed, config.profiling_verbosity.name, loaded_caches[-1]))
        return build(builder, network, config)

    def record_cache(config, data):
        loaded_caches.append(data)
        return create_cache(config, data)

    trt.Builder.build_serialized_network = record_build
    trt.IBuilderConfig.create_timing_cache = record_cache
    build_rtx_plan(graph_file, timing_cache=cache_file)
    saved_cache = cache_file.read_bytes()
    build_rtx_plan(graph_file, timing_cache=cache_file)
    return settings, saved_cache


def test_builder_receives_flags_and_timing_cache(run_in_fresh_process, tiny_lfamf_bundle, tmp_path):
    graph_file = tiny_lfamf_bundle / "model.onnx"
    settings, saved_cache = run_in_fresh_process(record_builder_settings, graph_file, tmp_path / "cache")
    expected = {"REQUIRE_USER_ALLOCATION"}, True, "DETAILED"
    assert saved_cache and settings == [(*expected, b""), (*expected, saved_cache)]
