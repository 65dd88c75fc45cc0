"""`lftrt run --rig`."""

from dataclasses import replace

import numpy as np
import pytest

from lftrt.cli.main import main
from lftrt.run.config import RESULT_VERSION, RunConfig
from runtime import Engine, reorder_views
from runtime.tiling.warp import rectify_views
from tests.support.fake_networks import render_textured_surface
from tests.support.rigs import capture_raw_views, create_random_rig

UNCHECKED = {"check_view_order": False, "check_disparity": False}


def run_with_rig(directory, bundles, frame, rig, *options):
    np.save(directory / "raw.npy", frame)
    rig.write(directory / "rig.json")
    arguments = ["run", *bundles, directory / "raw.npy", "-o", directory / "out.npy", "--rig", directory / "rig.json"]
    return main([*map(str, arguments), *options])


def test_cameras_follow_crop_and_stored_view_order(tiny_bundle, tmp_path):
    steps = ["swap-axes", "reverse-rows"]
    rig = replace(create_random_rig((6, 8), (8, 8), 3, 20), view_order=steps)
    files = np.random.default_rng(0).integers(0, 220, (8, 6, 8, 8, 3), np.uint8)
    assert run_with_rig(tmp_path, [tiny_bundle], files, rig, "--central", "5", "--view-order", "keep") == 0
    indices = np.arange(48).reshape(6, 8)[1:6, 1:6]  # the files' columns 0 to 4 are the rig's rows 5 to 1
    rectified = rectify_views(reorder_views(files, steps)[1:6, 1:6], rig.select_cameras(indices))
    expected = reorder_views(Engine(tiny_bundle, **UNCHECKED)(rectified), steps[::-1])
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected)


def test_rig_applies_once_to_chained_bundles(tiny_lfamf_bundle, tiny_bundle, tmp_path):
    rig, frame = create_random_rig((2, 2), (8, 8), 3, 20), np.random.default_rng(0).random((2, 2, 8, 8), np.float32)
    assert run_with_rig(tmp_path, [tiny_lfamf_bundle, tiny_bundle], frame, rig, "--only", "centre") == 0
    views = Engine(tiny_lfamf_bundle, **UNCHECKED)(rectify_views(frame, rig))
    assert np.array_equal(np.load(tmp_path / "out.npy")[0], Engine(tiny_bundle, **UNCHECKED)(views, views=[(3, 3)]))


def test_view_order_is_validated_after_rectification(tiny_lfamf_bundle):
    rig = create_random_rig((2, 2), (128, 128), 4)
    raw = capture_raw_views(render_textured_surface(6, (160, 160), views=2), rig, margin=16)
    config = RunConfig([tiny_lfamf_bundle], rig=rig)
    assert config.read_options.validate_order(config._rectify_for_validation(raw), "raw")


def test_frame_of_other_size_fails(tiny_bundle, tmp_path, capsys):
    assert run_with_rig(tmp_path, [tiny_bundle], np.zeros((5, 5, 8, 9)), create_random_rig((5, 5), (8, 8))) == 1
    assert "raw.npy has 5x5 views of 8x9 pixels, but the rig has 5x5 views of 8x8" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [None, 1])
def test_journal_digest_depends_on_rig(tiny_bundle, seed):
    rigs = create_random_rig((5, 5), (8, 8)), seed and create_random_rig((5, 5), (8, 8), seed=seed)
    assert len({RunConfig([tiny_bundle], rig=rig).digests[RESULT_VERSION] for rig in rigs}) == 2
