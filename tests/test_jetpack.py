"""The runtime on JetPack 6's Python 3.10, with NumPy 1, which its OpenCV and ROS packages are built for."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tomllib
from packaging.requirements import Requirement

from lftrt.cli.main import main
from runtime import read_lightfield, write_lightfield
from tests.support.fake_networks import render_textured_surface

# CuPy 13 links CUDA's runtime statically, so it cannot use the CUDA emulator.
CUPY_PROGRAM = """
import cupy, numpy
from runtime.device import wrap_external_stream
print(numpy.__version__, cupy.__version__, wrap_external_stream(0x1230).ptr == 0x1230)
"""
CLI_PROGRAM = """
import json, sys
from lftrt.cli.main import main
for arguments in json.loads(sys.argv[1]):
    assert main(arguments) == 0, arguments
"""


def run_on_jetpack(program, *arguments):
    command = [Path(os.environ["JETPACK_VENV"], "bin", program), *map(str, arguments)]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 0 and "Warning" not in completed.stderr, completed.stderr
    return completed.stdout


def test_jetpack_extra_requires_numpy_1(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    requirements = list(map(Requirement, project["dependencies"] + project["optional-dependencies"]["jetpack6"]))

    def is_allowed(name, version):
        return all(version in requirement.specifier for requirement in requirements if requirement.name == name)

    assert is_allowed("numpy", "1.26.4") and not is_allowed("numpy", "2.2.6")
    assert is_allowed("cupy-cuda12x", "13.6.0")  # CuPy 14 requires NumPy 2


@pytest.mark.jetpack
def test_cupy_13_wraps_external_stream():
    assert run_on_jetpack("python", "-c", CUPY_PROGRAM).split() == ["1.26.4", "13.6.0", "True"]


@pytest.mark.jetpack
def test_results_match_numpy_2(tiny_bundle, tiny_lfamf_bundle, tmp_path):
    scenes = {
        tiny_bundle: render_textured_surface(1, (24, 20), views=5),
        tiny_lfamf_bundle: render_textured_surface(12, (44, 40), views=2),
    }
    cases = [
        (tiny_bundle, np.uint8, 255, "views_8bit"),
        (tiny_bundle, np.uint16, 1023, "frame_10bit.npz"),
        (tiny_bundle, np.float32, 1, "frame_float.npy"),
        (tiny_lfamf_bundle, np.uint8, 100, "corners.mat"),
        (tiny_lfamf_bundle, np.uint16, 65535, "views_16bit"),
    ]
    commands = []
    for bundle, dtype, peak, name in cases:
        write_lightfield(tmp_path / name, (scenes[bundle] * peak).astype(dtype))
        command = ["run", str(bundle), str(tmp_path / name), "-o"]
        assert main([*command, str(tmp_path / f"expected_{name}")]) == 0
        commands.append([*command, str(tmp_path / f"result_{name}"), "--preview"])
    run_on_jetpack("python", "-c", CLI_PROGRAM, json.dumps(commands))
    for _, dtype, peak, name in cases:
        result, expected = (read_lightfield(tmp_path / f"{kind}_{name}") for kind in ("result", "expected"))
        assert result.dtype == expected.dtype == dtype, name
        np.testing.assert_allclose(result.astype(float), expected, atol=1e-5 if peak == 1 else 1, err_msg=name)


@pytest.mark.jetpack
def test_rebuild_profile_and_doctor_succeed(tiny_lfamf_bundle, tmp_path):
    """The export's stored outputs were written under NumPy 2."""
    bundle = shutil.copytree(tiny_lfamf_bundle, tmp_path / "bundle")
    (bundle / "manifest.json").write_text("")
    assert "parity" in run_on_jetpack("lftrt", "rebuild", bundle)
    assert "convolutions" in run_on_jetpack("lftrt", "profile", bundle, "--seconds", "0")
    assert "Python 3.10" in run_on_jetpack("lftrt", "doctor")
