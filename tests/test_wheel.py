"""The installed wheel, used outside the checkout as the README describes."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import safetensors.torch

from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.l2fmamba.reference import Config
from runtime import Engine, read_lightfield
from runtime.manifest import STARTER_WEIGHTS, Manifest
from tests.support.environments import install_wheel
from tests.support.session_artifacts import build_wheel, install_without_extras

ROOT = Path(__file__).parents[1]
APPLICATION_SCRIPT = """
import sys, numpy, plugins, calibration
from runtime import Engine
numpy.save("out.npy", Engine(sys.argv[1])(numpy.load("in.npy")))
assert plugins.IS_USER_MODULE and calibration.IS_USER_MODULE
"""


def run_command(directory, *command, status=0, **variables):
    environment = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", **variables}
    one_cpu = "taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))  # ONNX Runtime spins on every usable CPU
    process = subprocess.run([*one_cpu, *command], cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
    return process.stdout + process.stderr


def test_wheel_without_extras_runs_but_cannot_build(tiny_bundle, tmp_path, tmp_path_factory):
    bin_directory = install_without_extras(tmp_path_factory)
    for name in ("plugins", "calibration"):
        (tmp_path / f"{name}.py").write_text("IS_USER_MODULE = True")
    (tmp_path / "application.py").write_text(APPLICATION_SCRIPT)
    np.save(tmp_path / "in.npy", frame := np.random.default_rng(0).integers(0, 255, (5, 5, 9, 10, 3), np.uint8))
    run_command(tmp_path, bin_directory / "python", "application.py", tiny_bundle)
    run_command(tmp_path, bin_directory / "lftrt", "run", tiny_bundle, "in.npy", "-o", "views")
    for result in ("out.npy", "views"):
        assert np.array_equal(read_lightfield(tmp_path / result), Engine(tiny_bundle)(frame))
    assert "scan" in run_command(
        tmp_path, bin_directory / "lftrt", "profile", tiny_bundle, "-o", "profile", "--seconds", "0"
    )
    for command in (["engine", "l2fmamba_x4", "-o", "bundle"], ["parity", tiny_bundle], ["train", "lfamf_7x7"]):
        message = run_command(tmp_path, bin_directory / "lftrt", *command, status=1)
        assert f"{bin_directory}/python -m pip install 'lftrt[export]'" in message
    imported = run_command(tmp_path, bin_directory / "lftrt", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert "argparse" in imported and "numpy" not in imported


def test_readme_commands(tmp_path, tmp_path_factory):
    """Run the README's commands unmodified. `make` reads a smaller tile from the environment."""
    bin_directory = install_wheel(build_wheel(tmp_path_factory), tmp_path / ".venv", "export")
    (tmp_path / "runtime").mkdir()
    for name in ("Makefile", "pyproject.toml", "runtime/gpu.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    for installed in (bin_directory / "pip", tmp_path / ".venv/has-export"):
        installed.touch()

    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        if language == "python":
            assert run_command(tmp_path, bin_directory / "python", "-c", block) == "(5, 5, 56, 56, 3)\n"
        if language == "sh" and not block.startswith("make test"):  # that would recurse
            output = run_command(tmp_path, "sh", "-ec", block, TILE="8")
        if language == "text":
            labels = [line.split()[0] for line in block.splitlines() if line != "..."]
            assert all(label in output for label in labels), output
    bundle = tmp_path / "build/l2fmamba_x4"
    assert Manifest.read(bundle).weights_name == STARTER_WEIGHTS and (bundle / "profile/profile.png").exists()
    assert "choose another directory" in run_command(tmp_path, "make", "profile", "BATCH=2", status=2)

    tiny = create_random_l2fmamba(Config(blocks=1, channels=8, states=2))
    safetensors.torch.save_file(find_model("l2fmamba_x4").get_checkpoint_tensors(tiny), tmp_path / "tiny")
    run_command(tmp_path, "make", "train", "WEIGHTS=tiny", "MINUTES=0.02")
    assert find_model("l2fmamba_x4").load(tmp_path / "checkpoints/l2fmamba_x4.safetensors")[0].config == tiny.config


def test_documentation_links_resolve():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (page, anchor)
