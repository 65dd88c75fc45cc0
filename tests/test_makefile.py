"""The arguments that `make` passes to `lftrt`."""

import json
import os
import subprocess
import sys

import pytest

SHELL_METACHARACTERS = """run$2 "it's" $(HOME) `date` #1.pth"""


@pytest.fixture
def make(tmp_path, pytestconfig):
    """A function that runs `make`, and returns the arguments of each call to `lftrt`."""
    bin_directory = tmp_path / ".venv/bin"
    bin_directory.mkdir(parents=True)
    (bin_directory / "lftrt").write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    (bin_directory / "lftrt").chmod(0o755)
    for name in ("pyproject.toml", ".venv/bin/pip", ".venv/has-export", ".venv/has-runtime"):
        (tmp_path / name).touch()

    def run_make(*arguments):
        command = ["make", "-f", pytestconfig.rootpath / "Makefile", "PYTHON=true", *arguments]
        output = subprocess.check_output(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]})
        return list(map(json.loads, output.splitlines()))

    return run_make


def test_variables_are_not_shell_expanded(make):
    (call,) = make("engine", f"WEIGHTS={SHELL_METACHARACTERS}", f"BUNDLE={SHELL_METACHARACTERS}")
    assert call == ["engine", "l2fmamba_x4", "-o", SHELL_METACHARACTERS, "--weights", SHELL_METACHARACTERS]


def test_data_accepts_path_or_glob(make, tmp_path):
    for name in ("my scenes", "a.npy", "b.npy"):
        (tmp_path / name).touch()
    (call,) = make("train", "MODEL=lfamf_7x7", "DATA=my scenes", "VALID=*.npy", "PAUSE_AFTER=8", "OVERWRITE=1")
    assert " ".join(call) == "train lfamf_7x7 --pause-after 8 --data my scenes --valid a.npy b.npy --overwrite"
    assert "my scenes" in call


def test_profile_builds_only_if_missing_or_configured(make, tmp_path):
    assert [call[0] for call in make("profile")] == ["engine", "profile"]
    (tmp_path / "build/l2fmamba_x4").mkdir(parents=True)
    (tmp_path / "build/l2fmamba_x4/manifest.json").touch()
    assert make("profile", "FRAME=9") == [["profile", "build/l2fmamba_x4", "--frame", "9"]]
    assert make("profile", "BATCH=2")[0][-3:] == ["--batch", "2", "--no-replace"]


def test_export_target(make):
    (call,) = make("export", "GPU=orin", "FRAME=128x128")
    assert call == ["export", "l2fmamba_x4", "-o", "build/l2fmamba_x4", "--frame", "128x128", "--gpu", "orin"]


def test_user_network_options(make):
    (call,) = make("engine", "MODEL=my nets/EPIT.py:Net", "SCALE=4", "LAYOUT=b (u v) h w", "ARGUMENT=a=1 b=2")
    expected = ["engine", "my nets/EPIT.py:Net", "-o", "build/EPIT", "--scale", "4", "--layout", "b (u v) h w"]
    assert call == [*expected, "--argument", "a=1", "b=2"]


def test_plugin_library_target(make):
    assert make("plugin-library") == [["plugin-library", "-o", "build/liblftrt_plugins.so"]]
