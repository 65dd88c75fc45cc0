"""The synthetic scene that every build runs, and the image that compares its result with interpolation."""

from pathlib import Path

import numpy as np

from runtime import Engine
from runtime.geometry import Geometry
from runtime.image import quantize_array

from .config import DEMO_SCENE_FILE

VIEWS_DIRECTORY, IMAGE_FILE = "demo", "demo.png"
SEED = 7


def write_scene(bundle: Path, geometry: Geometry, view_size: list[int]) -> None:
    """Render the scene with input views of `view_size`, and store it in `bundle` with its ground truth."""
    from export.scenes import SceneRenderer  # imports PyTorch, which `run_demo` does not need

    height, width = (size * geometry.scale for size in view_size)
    ground_truth = SceneRenderer(SEED).render(geometry.views_out, height, width)
    dtype = np.dtype(np.uint8)
    frame = quantize_array(geometry.make_network_input(ground_truth), dtype)
    np.savez_compressed(
        bundle / DEMO_SCENE_FILE, frame=frame, truth=quantize_array(_get_center_row(ground_truth), dtype)
    )


def run_demo(bundle: Path) -> None:
    from runtime import write_lightfield  # a build without a demo needs no image library

    from ..previews import draw_comparison

    with np.load(bundle / DEMO_SCENE_FILE) as scene:
        frame, ground_truth = scene["frame"], scene["truth"]
    # The scene is known to be valid, and poor weights should show in the image rather than raise.
    with Engine(bundle, check_view_order=False, check_disparity=False) as engine:
        manifest = engine.manifest
        result = engine(frame)
    write_lightfield(bundle / VIEWS_DIRECTORY, frame)
    panels = {
        "interpolated": _get_center_row(manifest.graph.geometry.interpolate_baseline(frame)),
        manifest.caption: _get_center_row(result),
        "ground truth": ground_truth,
    }
    draw_comparison(panels).save(bundle / IMAGE_FILE)


def list_output_files(geometry: Geometry) -> list[str]:
    """Return the names of the files that `run_demo` writes for `geometry`."""
    numbers = range(1, geometry.views_in + 1)
    return [IMAGE_FILE, *(f"{VIEWS_DIRECTORY}/view_{row:02}_{column:02}.png" for row in numbers for column in numbers)]


def _get_center_row(lightfield: np.ndarray) -> np.ndarray:
    """Return the only views of `lightfield` that the image shows."""
    return lightfield[[len(lightfield) // 2]]
