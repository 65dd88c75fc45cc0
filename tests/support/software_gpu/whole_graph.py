"""Runs a network's whole plugin graph through the real `Engine`, as a plan of the fake TensorRT."""

import contextlib

import onnx

from benchmarks.engines import create_placeholder_manifest
from benchmarks.gpu_check.networks import DRY_RUN_TILE, load_default_network
from export import parity
from export.onnx_graph import export_onnx
from export.target import Target
from plugins.adapter.onnx_node import PluginNodeLowering
from runtime import Engine
from runtime.backends import open_runner
from runtime.gpu import find_gpu
from runtime.manifest import EngineSignature
from tests.support.software_gpu import plans, tensorrt


@contextlib.contextmanager
def open_plugin_engine(model, network, directory):
    """Export `network` in FP16 to `directory`, and yield an `Engine` for it. Triton's interpreter must be off."""
    graph = EngineSignature(plans.PLAN_FILE, *network.get_graph_shapes(1, *DRY_RUN_TILE))
    manifest = plans.convert_manifest(create_placeholder_manifest(model, graph, "fp16", find_gpu()))
    nodes = PluginNodeLowering()
    export_onnx(model.fuse(network, Target.from_platform(manifest.recipe, nodes)), graph, directory / "plugins.onnx")
    plan = plans.serialize_plan(onnx.load(directory / "plugins.onnx"), nodes.compile_default_configs())
    (directory / graph.file).write_bytes(plan)
    with (
        tensorrt.install_fake_tensorrt(),
        Engine.from_runner(manifest, open_runner(directory, manifest.recipe, graph)) as engine,
    ):
        yield engine


def check_plugin_graph(context, model_name):
    """Check the parity of `model_name`'s plugin graph. In `make gpu-check`, this replaces the engine builds."""
    model, network, graph = load_default_network(context, model_name)
    test_network = model.create_test_network(network)
    with open_plugin_engine(model, test_network, context.directory) as engine:
        measured = parity.measure_parity(engine.runner, test_network, [parity.render_synthetic_batch(graph)])
    print(f"The random-weight test network in FP16, each plugin as its PTX: {parity.format_parity(measured, 'fp16')}")
    if not parity.is_within_tolerance(measured, "fp16"):
        raise SystemExit(f"the plugin graph exceeds the FP16 tolerances: {parity.format_parity(measured, 'fp16')}")
