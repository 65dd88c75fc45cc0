"""The `run` and `parity` commands, and the error handling of `main`."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from export import parity
from export.scenes import SceneRenderer
from lftrt.cli.main import COMMANDS, main
from runtime import Engine, __version__, read_lightfield, write_lightfield
from runtime.manifest import Parity


def run_cli(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture
def views(tmp_path):
    write_lightfield(tmp_path / "in", np.random.default_rng(0).integers(0, 255, (7, 7, 10, 13, 3), np.uint8))
    return tmp_path / "in"


def test_run_full_or_central_grid(tiny_bundle, views, tmp_path, capsys):
    engine, input_views = Engine(tiny_bundle), read_lightfield(views)
    assert run_cli("run", tiny_bundle, views, "-o", tmp_path / "full") == 0
    assert "7x7 views of 10x13 RGB uint8, from 49 files numbered UV" in capsys.readouterr().err
    assert np.array_equal(read_lightfield(tmp_path / "full"), engine(input_views))
    assert run_cli("run", tiny_bundle, views, "-o", tmp_path / "center", "--central", "5") == 0
    assert "using the central 5x5" in capsys.readouterr().err
    assert np.array_equal(read_lightfield(tmp_path / "center"), engine(input_views[1:6, 1:6]))


def test_run_protects_input_and_existing_output(tiny_bundle, views, tmp_path, capsys):
    before, other = read_lightfield(views), shutil.copytree(views, tmp_path / "other")
    (tmp_path / "link").symlink_to(views)
    assert run_cli("run", tiny_bundle, views, "-o", tmp_path / "link", "--overwrite") == 1
    assert run_cli("run", tiny_bundle, views, "-o", other) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert np.array_equal(read_lightfield(views), before) and np.array_equal(read_lightfield(other), before)
    assert run_cli("run", tiny_bundle, views, "-o", other, "--overwrite", "--central", "5") == 1
    assert "would be mixed" in capsys.readouterr().err and np.array_equal(read_lightfield(other), before)
    assert run_cli("run", tiny_bundle, views, "-o", other, "--overwrite") == 0
    assert read_lightfield(other).shape == (7, 7, 20, 26, 3)


def test_run_protects_targets_of_input_symlinks(tiny_bundle, views, tmp_path, capsys):
    before = read_lightfield(views)
    (tmp_path / "selection").mkdir()
    for u, v in np.ndindex(5, 5):
        (tmp_path / "selection" / f"{u}_{v}.png").symlink_to(views / f"view_0{u + 3}_0{v + 3}.png")
    assert run_cli("run", tiny_bundle, tmp_path / "selection", "-o", views, "--overwrite") == 1
    assert "would overwrite an input" in capsys.readouterr().err and np.array_equal(read_lightfield(views), before)


def test_run_chains_bundles_and_writes_disparity(tiny_lfamf_bundle, tiny_bundle, views, tmp_path):
    intermediate, disparity = Engine(tiny_lfamf_bundle).with_disparity(read_lightfield(views)[::6, ::6])
    assert run_cli("run", tiny_lfamf_bundle, tiny_bundle, views, "-o", tmp_path / "out.npy", "--disparity") == 0
    assert np.array_equal(np.load(tmp_path / "out.npy"), Engine(tiny_bundle)(intermediate))
    assert np.array_equal(Image.open(tmp_path / "out_disparity.tif"), disparity)
    assert run_cli("run", tiny_bundle, tiny_lfamf_bundle, views, "-o", tmp_path / "other.npy") == 1


@pytest.mark.parametrize(
    ("only", "selected_views"), [("centre", [(2, 3)]), ("stereo", [(2, 0), (2, 5)]), ("5_1,1_2", [(4, 0), (0, 1)])]
)
def test_run_selects_views_in_input_order(tiny_bundle, views, tmp_path, only, selected_views):
    np.save(source := tmp_path / "in.npy", read_lightfield(views)[:5, :6, :8, :8])
    command = "run", tiny_bundle, source, "--view-order", "swap-axes,reverse-rows"
    assert (
        run_cli(*command, "-o", tmp_path / "all.npy") == run_cli(*command, "-o", tmp_path / "out", "--only", only) == 0
    )
    written = {path.name: np.asarray(Image.open(path)).tolist() for path in (tmp_path / "out").iterdir()}
    all_views = np.load(tmp_path / "all.npy")
    assert written == {f"view_0{u + 1}_0{v + 1}.png": all_views[u, v].tolist() for u, v in selected_views}


def test_run_passes_bit_depth_to_engine(tiny_bundle, tmp_path):
    np.save(tmp_path / "raw.npy", raw := np.random.default_rng(0).integers(0, 1024, (5, 5, 8, 8), np.uint16))
    assert (
        run_cli("run", tiny_bundle, tmp_path / "raw.npy", "-o", tmp_path / "a.npy", "--bits", 10, "--threads", 1) == 0
    )
    assert np.array_equal(np.load(tmp_path / "a.npy"), Engine(tiny_bundle, bits=10)(raw))
    assert run_cli("run", tiny_bundle, tmp_path / "raw.npy", "-o", tmp_path / "b.npy", "--bits", 9) == 1


def test_run_accepts_non_utf8_paths(tiny_bundle, views, tmp_path):
    source, output = views.rename(tmp_path / os.fsdecode(b"caf\xe9")), tmp_path / os.fsdecode(b"r\xe9sultat.npy")
    assert run_cli("run", tiny_bundle, source, "-o", output, "--central", 5, "--preview") == 0
    assert np.load(output).shape == (5, 5, 20, 26, 3)


def test_out_of_memory_prints_message(tiny_bundle, views, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "__call__", lambda *arguments, **options: np.empty(2**60, np.uint8))
    assert run_cli("run", tiny_bundle, views, "-o", tmp_path / "out") == 1
    assert "lftrt: out of memory" in capsys.readouterr().err


def test_help_and_version_do_not_import_pytorch():
    script = """
import contextlib, sys
from lftrt.cli.main import COMMANDS, main
for arguments in [["--version"], *([command, "--help"] for command in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main(arguments)
    assert not {"torch", "ray", "av"} & set(sys.modules), arguments
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert output.startswith(f"lftrt {__version__}\n") and output.count("usage: lftrt") == len(COMMANDS)


def test_parity_report_and_exit_status(tiny_bundle, views, capsys, monkeypatch):
    assert run_cli("parity", tiny_bundle, views, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert 100 < report["psnr"] < 200 and list(report["inputs"]) == [str(views)]
    monkeypatch.setitem(parity.PARITY_TOLERANCES, "fp32", Parity(199, 1))
    assert run_cli("parity", tiny_bundle) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["engine", "l2fmamba_x3", "-o", "out"], "choose one of l2fmamba_x2"),
        (["engine", "l2fmamba_x4", "-o", "out", "--weights", "nowhere.pth"], "nowhere.pth is not a file"),
        (["run", "nowhere", "in", "-o", "out"], "not a bundle"),
    ],
)
def test_errors_are_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert run_cli(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def scene():
    return (SceneRenderer(0).render(5, 48, 48, max_disparity=1) * 255).astype(np.uint8)


def test_run_requires_and_inverts_view_order_transforms(tiny_bundle, scene, tmp_path, capsys):
    write_lightfield(source := tmp_path / "in.npy", scene[::-1].swapaxes(0, 1))
    assert run_cli("run", tiny_bundle, source, "-o", out := tmp_path / "out.npy") == 1
    assert "use --view-order swap-axes,reverse-rows" in capsys.readouterr().err and not out.exists()
    assert run_cli("run", tiny_bundle, source, "-o", out, "--view-order", "swap-axes") == 1
    assert run_cli("run", tiny_bundle, source, "-o", out, "--view-order", "swap-axes,reverse-rows") == 0
    assert np.array_equal(read_lightfield(out), Engine(tiny_bundle)(scene)[::-1].swapaxes(0, 1))
    assert run_cli("run", tiny_bundle, source, "-o", out, "--view-order", "keep", "--overwrite") == 0


def test_run_continues_after_failed_input(tiny_lfamf_bundle, views, tmp_path, capsys):
    write_lightfield(corners := tmp_path / "corners.mat", read_lightfield(views)[::6, ::6])
    inputs = views, tmp_path / "missing", corners
    assert (
        run_cli("run", tiny_lfamf_bundle, *inputs, "-o", out := tmp_path / "out", "--format", "npz", "--preview") == 1
    )
    messages = capsys.readouterr().err
    assert "corners of the central 7x7" in messages and "1 of 3 inputs failed" in messages
    assert np.array_equal(read_lightfield(out / "in.npz"), read_lightfield(out / "corners.npz"))
    assert Image.open(out / "in_sweep.gif").n_frames > 49 and Image.open(out / "in_preview.png").width > 700


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in", "in", "-o", "out"], "both be written"),
        (["in", "x", "-o", "out.npy"], "is one file"),
        (["in", "-o", "out.npy", "--format", "mat"], "conflicts with --format mat"),
        (["in", "-o", "in/view_01_01.png", "--overwrite"], "would overwrite an input"),
        (["in", "-o", "out", "--view-order", "sideways"], "choose from"),
        (["in", "-o", "out.exr"], "does not write .exr"),
        (["in", "-o", "out.mp4"], "this is one light field"),
        (["in", "-o", "out", "--views", "5"], "--views says 5x5"),
        (["in", "-o", "out", "--only", "8_1"], "from 1_1 to 7_7"),
        (["in", "-o", "out", "--disparity"], "estimates no disparity"),
        (["in", "-o", "out", "--color-matrix", "bt709"], "needs a video input"),
        (["in", "-o", "out", "--device", "1"], "GPU"),
    ],
)
def test_run_rejects_invalid_arguments_before_writing(
    tiny_bundle, views, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert run_cli("run", tiny_bundle, *arguments) == 1
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [views]
