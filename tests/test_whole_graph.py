"""Runs light fields through `Engine` on CuPy, with the whole FP16 plugin graph of the default weights.

Each plugin node runs as its exact PTX, on the software GPU. ONNX Runtime replaces TensorRT's built-in layers. Every
test uses a synthetic scene, and also a crop of a real one if LF_DATA is set.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.engines import create_host_engine
from benchmarks.gpu_check.networks import DRY_RUN_TILE
from export import parity
from export.models import find_model
from export.parity import compute_psnr
from export.scenes import SceneRenderer
from lftrt.build import fallback, workflows
from lftrt.cli.main import main
from runtime import Engine, read_lightfield
from runtime.manifest import Parity
from tests.support.software_gpu import gpu
from tests.support.software_gpu.whole_graph import open_plugin_engine

pytestmark = [
    pytest.mark.usefixtures("software_gpu"),
    pytest.mark.parametrize("model_name", ["l2fmamba_x4", "lfamf_7x7"]),
]

REAL_CROPS = {
    "l2fmamba_x4": ("bedroom_lowres", np.s_[:, :, 70:78, 28:45]),  # two tiles
    "lfamf_7x7": ("kalantari_corners", np.s_[:, :, 150:160, 250:265]),
}
SYNTHETIC_SIZES = {"l2fmamba_x4": (8, 12), "lfamf_7x7": (4, 8)}  # one tile, with its margin
EXPECTED_KERNELS = {"l2fmamba_x4": "scan_carry", "lfamf_7x7": "gated_merge"}


def make_frames(model_name, geometry):
    """Return float frames, whose results are not rounded."""
    size = [length * geometry.scale for length in SYNTHETIC_SIZES[model_name]]
    frames = [geometry.make_network_input(SceneRenderer(seed=3).render(geometry.views_out, *size))]
    if "LF_DATA" in os.environ:
        scene, crop = REAL_CROPS[model_name]
        frames.append(read_lightfield(Path(os.environ["LF_DATA"], scene))[crop] / np.float32(255))
    return frames


def check_parity(model_name, engine):
    """Compare `engine` with PyTorch FP32, under the same tiling in NumPy."""
    import cupy

    network, _ = find_model(model_name).load()
    for frame in make_frames(model_name, network.geometry):
        result = engine(cupy.asarray(frame)).get()
        expected = create_host_engine(engine.manifest, network.run)(frame)
        measured = Parity(compute_psnr(result, expected), float(np.abs(result - expected).max()))
        assert parity.is_within_tolerance(measured, "fp16"), parity.format_parity(measured, "fp16")
    assert EXPECTED_KERNELS[model_name] in {launch.kernel.rpartition("_")[0] for launch in gpu.launches}


def check_plugin_graph(model_name, output_directory):
    model = find_model(model_name)
    with open_plugin_engine(model, model.load()[0], output_directory) as engine:
        check_parity(model_name, engine)


def test_plugin_graph_parity(run_in_fresh_process, tmp_path, model_name):
    run_in_fresh_process(check_plugin_graph, model_name, tmp_path)


@pytest.mark.usefixtures("gpu_plugin_library", "builder_faults")
def test_h100_export_on_native_library(run_in_fresh_process, tmp_path, model_name, monkeypatch, capsys):
    """The software GPU reports an Orin, so this also checks that one export supports both GPUs."""
    tile = "x".join(map(str, DRY_RUN_TILE))
    bundle = str(tmp_path / "bundle")
    export_command = ["export", model_name, "--gpu", "h100", "--tile", tile, "--batch", "1", "-o", bundle]
    assert run_in_fresh_process(main, export_command) == 0
    # test_exporter.py covers autotuning and the demo on a small network. The demo alone would run this one five times.
    monkeypatch.setattr(fallback, "select_launch_configs", lambda *arguments: {})
    monkeypatch.setattr(workflows, "build_engine", lambda *args, **_: fallback.build_engine(*args, with_demo=False))
    assert main(["rebuild", bundle, "--plugins", "native"]) == 0
    assert re.search(r"exported for +h100 .* this GPU has 16", capsys.readouterr().out)

    gpu.clear_trace()
    with Engine(bundle) as engine:
        assert engine.runner.capture_failure is None
        check_parity(model_name, engine)
    assert "cuLibraryGetKernel" in {call.name for call in gpu.calls}
