"""Measures FP16 parity by simulation in PyTorch: on a CPU, ONNX Runtime runs most of an FP16 graph in FP32."""

import argparse
from pathlib import Path

import torch

from calibration.simulation import PrecisionSimulator
from export import parity
from export.models import find_model
from export.models.network import Network
from runtime import read_lightfield
from runtime.manifest import EngineSignature
from runtime.tiling.plan import Tiling


def measure_fp16_parity(model_name: str, scenes: list[Path]) -> None:
    model = find_model(model_name)
    trained, _ = model.load()
    tile_size = model.tile
    graph = EngineSignature("", *trained.get_graph_shapes(1, tile_size, tile_size))

    def print_parity(name: str, network: Network, batch: parity.Batch) -> None:
        simulation = PrecisionSimulator(model, network)
        measured = parity.measure_parity(
            simulation.create_runner(simulation.fuse_network(torch.float16)), network, [batch]
        )
        print(f"{model_name}, {name}: {parity.format_parity(measured, 'fp16')}", flush=True)

    for path in scenes:
        frame = graph.geometry.select_input_views(read_lightfield(path))
        top, left = (max(0, size - tile_size) // 2 for size in frame.shape[2:4])
        center_tile = frame[:, :, top : top + tile_size, left : left + tile_size]
        tiling = Tiling((tile_size, tile_size), scale=1, overlap=0)
        print_parity(path.name, trained, next(parity.iterate_tile_batches([center_tile], graph, tiling)))
    assert model.create_test_network
    print_parity("random-weight test network", model.create_test_network(trained), parity.render_synthetic_batch(graph))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp16", description=__doc__)
    parser.add_argument("model_name", metavar="MODEL")
    parser.add_argument("scenes", type=Path, nargs="*", metavar="SCENE", help="light fields, whose center tile is used")
    measure_fp16_parity(**vars(parser.parse_args()))
