"""Compares the PSNR of `Engine`'s tiling with that of the paper's, which computes every pixel four times."""

import argparse
from dataclasses import replace
from pathlib import Path

from export.evaluation_protocol import get_protocol
from lftrt.evaluation.metrics import compute_metrics, create_scene, run_with_paper_tiling
from runtime import Engine, read_lightfield
from runtime.tiling.plan import Tiling

from .markdown import print_markdown


def compare_tilings(bundle: Path, scenes: list[Path], overlap: int | None) -> None:
    engine = Engine(bundle, check_view_order=False, check_disparity=False, unrelated_frames=True)
    if overlap is not None:
        engine.tiling = replace(engine.tiling, overlap=overlap)
    geometry = engine.manifest.graph.geometry
    protocol = get_protocol(geometry)
    rows = []
    for path in scenes:
        scene = create_scene(read_lightfield(path), geometry, protocol)
        height, width = _round_down_to_strides(scene.frame.shape[2:], engine.tiling)
        frame = scene.frame[..., :height, :width]
        ground_truth = scene.ground_truth[..., : height * geometry.scale, : width * geometry.scale]
        results = {
            "paper's tiling, dB": run_with_paper_tiling(engine.runner, frame, protocol),
            "Engine's tiling, dB": engine(frame),
        }
        row = {"scene": path.name, "input": f"{height}x{width}"}
        for heading, result in results.items():
            row[heading] = f"{compute_metrics(result, ground_truth, geometry, protocol).psnr:.3f}"
        rows.append(row)
    print_markdown(f"{engine.manifest.recipe.model}, with an overlap of {engine.tiling.overlap}", rows)


def _round_down_to_strides(size: tuple[int, ...], tiling: Tiling) -> list[int]:
    """Round `size` down to whole strides of `tiling`. A remainder would widen the overlap, and inflate the PSNR."""
    lengths = []
    for length, tile in zip(size, tiling.tile, strict=True):
        remainder = (length + 2 * tiling.margin - tile) % (tile - tiling.overlap)
        lengths.append(length - remainder if length > tile else length)
    return lengths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiling", description=__doc__)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("scenes", type=Path, nargs="+", metavar="SCENE")
    parser.add_argument("--overlap", type=int, help="default: the bundle's")
    compare_tilings(**vars(parser.parse_args()))
