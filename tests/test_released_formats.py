"""Files from a release must open in every later one. Never regenerate them: add a directory for a new format."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from lftrt.build.bundle import StoredBundle
from lftrt.build.workflows import load_bundle_calibration, rebuild_bundle
from lftrt.cli.main import main
from runtime import Engine
from runtime.manifest import Manifest

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_released_bundle_runs_and_rebuilds(tmp_path, name):
    released = RELEASED / name
    saved, bundle = np.load(released.with_suffix(".npz")), shutil.copytree(released, tmp_path / "bundle")

    def assert_same_output():
        np.testing.assert_allclose(Engine(bundle)(saved["frame"]).astype(int), saved["result"], atol=2)

    assert_same_output()
    assert not any(record.was_tried for record in Manifest.read(bundle).steps_down)
    assert rebuild_bundle(bundle).weights_name == Manifest.read(released).weights_name
    assert json.loads((bundle / "manifest.json").read_text())["format"] == 2
    assert_same_output()
    assert (
        load_bundle_calibration(bundle) == load_bundle_calibration(released)
        and load_bundle_calibration(bundle).int8_mac_fraction > 0
    )
    assert (bundle / "calibration.json").read_bytes() == (released / "calibration.json").read_bytes()


@pytest.mark.parametrize(("plugins", "is_explicit"), [("aot", False), ("python", True), ("none", True)])
def test_format_1_migrates_explicit_plugin_mode(tmp_path, plugins, is_explicit):
    fields = json.loads((RELEASED / "format_1/manifest.json").read_text())
    fields["recipe"]["plugins"] = plugins
    (tmp_path / "manifest.json").write_text(json.dumps(fields))
    assert Manifest.read(tmp_path).plugins_were_named == is_explicit


def test_format_1_demo_is_distinguished_from_user_files(tmp_path):
    bundle = shutil.copytree(RELEASED / "format_1", tmp_path / "bundle")
    (bundle / "demo").mkdir()
    demo_files, user_files = ["demo.png", "demo/view_02_02.png"], ["demo/view_03_03.png", "demo/notes.txt"]
    for name in demo_files + user_files:
        (bundle / name).touch()
    stored = StoredBundle(bundle)
    assert [name for name in demo_files + user_files if stored.is_generated_file(bundle / name)] == demo_files


def test_unfinished_sequence_resumes(tmp_path, capsys):
    """Release 0.4.0 wrote two of its three frames."""
    with tarfile.open(RELEASED / "sequence_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    output_directory = tmp_path / "out"
    for line in (output_directory / ".lftrt_take.jsonl").read_text().strip().splitlines():
        for name, (_, nanoseconds) in json.loads(line)["files"].items():  # tar keeps only whole seconds
            os.utime(output_directory / name, ns=(nanoseconds, nanoseconds))
    arguments = [RELEASED / "format_2", tmp_path / "take", "-o", output_directory, "--format", "npy"]
    assert main(["run", *map(str, arguments)]) == 0
    assert "has 2 of the 3 frames already" in capsys.readouterr().err and (output_directory / "frame_2.npy").exists()
