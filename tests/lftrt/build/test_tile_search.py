"""The choice of the tile and the batch size, with and without `--frame`."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from export.gpus import parse_gpu
from export.memory import estimate_bytes_per_pixel
from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.scenes import SceneRenderer
from lftrt.build import exporter, tile_search
from lftrt.build.config import BuildOptions
from lftrt.build.exporter import Exporter
from lftrt.build.tile_cost import compute_overhead, find_cheapest_tile, format_frame_hint
from lftrt.build.workflows import build_bundle
from lftrt.cli.main import main
from runtime import Engine, InputError, write_lightfield
from runtime.manifest import Manifest
from runtime.tiling.plan import Tiling
from tests.support.networks import TINY_CONFIG, save_tiny_checkpoint

L2FMAMBA = find_model("l2fmamba_x2")
LENGTHS = st.integers(1, 70)


@given(st.tuples(LENGTHS, LENGTHS), st.integers(0, 2), st.sampled_from([1, 4]), st.integers(144, 3000))
def test_cheapest_tile_matches_exhaustive_search(frame, margin, multiple, max_pixels):
    def get_overhead(tile):
        return compute_overhead(Tiling(tile, 1, 3, margin), 1, frame)

    allowed = [tile for tile in itertools.product(range(12, 80, multiple), repeat=2) if math.prod(tile) <= max_pixels]
    tile = find_cheapest_tile(frame, 3, margin, multiple, max_pixels)
    assert tile in allowed and get_overhead(tile) == min(map(get_overhead, allowed))


@pytest.mark.parametrize(
    ("name", "frame", "max_overhead"), [("l2fmamba_x4", (128, 128), 1.1), ("lfamf_7x7", (376, 541), 1.2)]
)
def test_benchmark_frame_overhead_within_3_gb(monkeypatch, name, frame, max_overhead):
    monkeypatch.setattr(tile_search, "_measure_psnr_loss", lambda *arguments: 0)
    monkeypatch.setattr(tile_search, "_get_host_memory_limit_gb", lambda: 8)
    model = find_model(name)
    network = model.load()[0]
    pixel_bytes = estimate_bytes_per_pixel(
        model, network, SimpleNamespace(precision="fp16", gpu=parse_gpu("h100")), True
    )
    tile, batch = tile_search.find_tile_and_batch(model, network, frame, int(3e9 / pixel_bytes), True, [])
    assert compute_overhead(Tiling(tile, 1, model.overlap, model.margin), batch, frame) <= max_overhead


@pytest.mark.parametrize(("max_accurate_area", "expected"), [(3000, ([43, 43], 4)), (0, ([32, 32], 3))])
def test_psnr_loss_selects_smaller_tile_and_full_batch(monkeypatch, max_accurate_area, expected):
    def measure_loss(model, network, tiling, default, scenes):
        return 0.04 if math.prod(tiling.tile) <= max_accurate_area else 0.06

    monkeypatch.setattr(tile_search, "_measure_psnr_loss", measure_loss)
    assert (
        tile_search.find_tile_and_batch(L2FMAMBA, create_random_l2fmamba(TINY_CONFIG), (80, 80), 8000, True, [])
        == expected
    )


def test_psnr_loss_matches_engine_outputs(tiny_bundle):
    """Compare the tiny bundle's 8x8 tiles with one tile for the whole frame."""
    network = create_random_l2fmamba(TINY_CONFIG)
    ground_truth = SceneRenderer(0).render(5, 24, 28)[..., 1]
    ground_truth /= ground_truth.max()
    frame = network.geometry.make_network_input(ground_truth)
    results = Engine(tiny_bundle)(frame), network.run({"luma": frame[None]})["luma_out"][0].clip(0, 1)
    before, after = (-10 * np.log10(np.mean((result - ground_truth) ** 2)) for result in results)
    default = Tiling.from_manifest(Manifest.read(tiny_bundle))
    loss = tile_search._measure_psnr_loss(L2FMAMBA, network, replace(default, tile=(12, 14)), default, [ground_truth])
    assert loss == pytest.approx(before - after, abs=1e-3) and abs(loss) > 0.01


def test_frame_build_is_cached_and_runs_other_sizes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exporter, "find_model", lambda name: replace(L2FMAMBA, tile=8, overlap=1))
    monkeypatch.setattr(tile_search, "MAX_PSNR_LOSS", math.inf)  # the weights are random
    write_lightfield(tmp_path / "scene.npy", SceneRenderer(0).render(5, 24, 24))
    weights, bundle = save_tiny_checkpoint(tmp_path / "weights"), tmp_path / "bundle"
    command = ["engine", "l2fmamba_x2", "--backend", "onnxruntime", "--precision", "fp32", "--frame", "9x11"]
    command += ["--weights", str(weights), "--calib", str(tmp_path / "scene.npy"), "-o", str(bundle)]
    assert main(command) == 0
    assert "9x11 as 1 x 9x11 at batch 1: 1.00 times its pixels" in capsys.readouterr().out
    assert Engine(bundle)(np.full((5, 5, 20, 6), 0.5)).shape == (5, 5, 40, 12)
    monkeypatch.setattr(tile_search, "find_tile_and_batch", lambda *arguments: pytest.fail("the tile search ran again"))
    assert main(command) == 0 and "up to date" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (BuildOptions(frame=(64, 64), tile=(32, 32)), "omit --tile"),
        (BuildOptions(frame=(0, 64)), "from 1 to 16384, got 0x64"),
        (BuildOptions(memory_gb=2), "add --frame"),
        (BuildOptions(frame=(64, 64), memory_gb=math.nan), "positive number of gigabytes, got nan"),
        (BuildOptions(frame=(64, 64), memory_gb=1e-6), "--memory is too small"),
    ],
)
def test_invalid_frame_options_are_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        build_bundle("l2fmamba_x2", tmp_path / "bundle", options, save_tiny_checkpoint(tmp_path / "weights"))


def test_frame_hint_requires_high_overhead(tiny_bundle):
    manifest = Manifest.read(tiny_bundle)
    assert "--frame 9x9" in format_frame_hint(manifest, (9, 9))
    assert format_frame_hint(manifest, (14, 14)) is None and format_frame_hint(manifest, (3, 3)) is None


@pytest.mark.parametrize(
    ("model", "gpu", "tile", "batch"),
    [
        ("l2fmamba_x4", None, (8, 8), 1),
        ("l2fmamba_x4", "h100", None, 1),
        ("l2fmamba_x4", "h100", (16, 16), 4),
        ("l2fmamba_x4", "orin", (16, 16), 1),
        ("l2fmamba_x4", "rtx5090", None, 2),
        ("lfamf_7x7", "rtx5090", None, 1),
    ],
)
def test_default_batch_is_smallest_that_saturates_gpu(model, gpu, tile, batch):
    def resolve_batch(options):
        return Exporter(model, None, options, gpu and parse_gpu(gpu)).config.batch

    assert resolve_batch(BuildOptions(tile=tile)) == batch
    assert resolve_batch(BuildOptions(tile=tile, batch=1)) == 1
