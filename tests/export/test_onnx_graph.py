"""The standard-op and plugin ONNX graphs."""

import logging
from functools import partial

import onnx
import pytest
import torch

from export import parity
from export.models import find_model
from export.models.l2fmamba import random_weights as l2fmamba_weights
from export.models.l2fmamba.reference import Config
from export.models.lfamf import random_weights as lfamf_weights
from export.models.lfamf.reference import Config as LfamfConfig
from export.onnx_graph import export_onnx
from export.target import DTYPES, Target
from runtime.manifest import EngineSignature
from tests.support.graphs import export_with_plugins, run_node_by_node
from tests.support.networks import TINY_CONFIG, create_signature, generate_random_inputs


@pytest.mark.parametrize(
    ("model_name", "precision", "blocks", "batch"),
    [("l2fmamba_x4", "fp32", 1, 2), ("l2fmamba_x4", "fp16", 2, 1), ("lfamf_8x8", "fp16", 1, 1)],
)
def test_plugin_graph_matches_reference(tmp_path, model_name, precision, blocks, batch):
    if model_name == "lfamf_8x8":
        network, tile = lfamf_weights.create_random_lfamf(LfamfConfig(8, 8, 16, 1, blocks)), (4, 8)
    else:
        network, tile = (
            l2fmamba_weights.create_random_l2fmamba(Config(blocks=blocks, channels=16, states=2, views=2)),
            (3, 4),
        )
    graph = create_signature(network, batch, *tile)
    onnx_model, plugins = export_with_plugins(
        find_model(model_name), network, DTYPES[precision], graph, tmp_path / "plugins.onnx"
    )
    onnx.checker.check_model(onnx_model, full_check=True)
    assert {opset.domain: opset.version for opset in onnx_model.opset_import} == {"": 19, "lftrt": 1}
    for node in (node for node in onnx_model.graph.node if node.domain):
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        assert attributes == {"plugin_namespace": b"lftrt", "aot": 1}
        assert node.name.rpartition("/")[2].startswith(plugins[node.op_type].op.name)
    assert len({node.name for node in onnx_model.graph.node}) == len(onnx_model.graph.node)
    run = partial(run_node_by_node, onnx_model, plugins)
    assert parity.is_within_tolerance(parity.measure_parity(run, network, [generate_random_inputs(graph)]), precision)


def test_standard_graph_does_not_grow_with_tile_size(tmp_path):
    network, graph_file = l2fmamba_weights.create_random_l2fmamba(TINY_CONFIG), tmp_path / "model.onnx"

    def export_graph(tile_size):
        fused = find_model("l2fmamba_x4").fuse(network, Target())
        export_onnx(fused, create_signature(network, 1, tile_size, tile_size), graph_file)
        onnx.checker.check_model(graph_file, full_check=True)
        return onnx.load(graph_file).graph

    small, large = export_graph(32), export_graph(64)
    assert len(large.node) <= len(small.node)
    shapes = {value.name: value.type.tensor_type.shape.dim for value in small.value_info}
    step_counts = [shapes[node.input[1]][0].dim_value for node in small.node if node.op_type == "Scan"]
    assert len(step_counts) == 9 and max(step_counts) <= 320
    assert b"site-packages" not in graph_file.read_bytes()


def test_lfamf_has_no_transposes_between_convolutions_and_plugins(tmp_path):
    network = lfamf_weights.create_random_lfamf(LfamfConfig(7, 8, 16, 2, 2))
    onnx_model, _ = export_with_plugins(
        find_model("lfamf_7x7"), network, torch.float16, create_signature(network, 1, 8, 8), tmp_path / "plugins.onnx"
    )
    # One at the input of each of MFNet and AFNet, and three around the upsampler's scatter, for any block count.
    assert sum(node.op_type == "Transpose" for node in onnx_model.graph.node) == 5


def test_export_preserves_logging_configuration(tmp_path):
    module = torch.nn.ReLU()
    levels_during_export = []
    module.register_forward_hook(lambda *_: levels_during_export.append(logging.root.manager.disable))
    graph = EngineSignature("model.onnx", {"luma": [1, 2, 2, 4, 4]}, {"luma_out": [1, 2, 2, 4, 4]})
    exporter_level = logging.getLogger("torch.onnx").level
    logging.disable(logging.DEBUG)
    try:
        export_onnx(module, graph, tmp_path / "model.onnx")
        assert set(levels_during_export) == {logging.root.manager.disable} == {logging.DEBUG}
        assert logging.getLogger("torch.onnx").level == exporter_level
    finally:
        logging.disable(logging.NOTSET)
