import shlex
import shutil

import numpy as np
import pytest

from lftrt.cli.main import main
from lftrt.terminal import escape_controls

ESCAPE_NAME = "a\x1b[2J\x9b\rb\u202e"
PRINTED_NAME = r"a\x1b[2J\x9b\rb\u202e"


@pytest.mark.parametrize("text", ["größe 光场 🙂", "a\tb\n", "a,b\r\n", r"C:\new"])
def test_ordinary_text_is_unchanged(text):
    assert escape_controls(text) == text


def test_control_characters_in_names_are_escaped(tiny_bundle, tmp_path, capsys):
    source = tmp_path / f"{ESCAPE_NAME}.npy"
    np.save(source, np.full((5, 5, 8, 8), 128, np.uint8))
    command = ["run", str(tiny_bundle), str(source), "-o", str(tmp_path / f"{ESCAPE_NAME}_out.npy")]
    assert main(command) == 0
    assert main(["run", str(tmp_path / ESCAPE_NAME), *command[2:]]) == 1
    stdout, stderr = capsys.readouterr()
    assert f"{PRINTED_NAME}_out.npy" in stdout and f"{PRINTED_NAME}.npy" in stderr
    assert PRINTED_NAME in stderr.splitlines()[-1] and "\x1b[2J" not in stdout + stderr


def test_printed_command_runs_for_bundle_name_with_dash(tiny_bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_bundle, "-bundle")
    assert main(["rebuild", "./-bundle"]) == 0
    _, _, *arguments = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert main(arguments) == 0 and (tmp_path / "-bundle/demo_out").is_dir()
