"""Tests the `.resume` format against tests/released/training_1.tar.xz, which release 0.4.0 wrote.

The archive holds a run that COMMAND paused after three steps, its initial weights, its tensors of up to 512 elements
after one more step, and the stored options of every preset. Never regenerate it.
"""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from export.models import find_model
from lftrt.cli.main import main
from lftrt.training import job
from lftrt.training.trainer import TrainingState, serialize_options
from runtime import InputError

ARCHIVE_PATH = Path(__file__).parents[2] / "released/training_1.tar.xz"
COMMAND = ["train", "l2fmamba_x4", "--weights", "initial.safetensors", "--preset", "small", "--steps", "20"]
COMMAND += ["--patch", "4", "--batch", "2", "--precision", "fp32", "-o", "trained"]


@pytest.fixture
def released_run(training_directory):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(training_directory, filter="data")
    return training_directory


def test_released_run_resumes_with_same_update(released_run, rising_psnr, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU has other presets and random numbers
    released_state = torch.load("trained.resume")
    assert main([*COMMAND, "--pause-after", "1e-9"]) == 0
    assert "Resuming from trained.resume, after step 2 of phase 2" in capsys.readouterr().err
    state = torch.load("trained.resume")
    assert state.keys() == released_state.keys()
    expected_weights = safetensors.torch.load_file("after_next_step.safetensors")
    initial, actual, expected = (
        torch.cat([weights[key].flatten() for key in expected_weights])
        for weights in (released_state["state_dict"], state["state_dict"], expected_weights)
    )
    assert (actual - expected).norm() < 0.01 * (expected - initial).norm()

    assert main(COMMAND) == 0 and not (released_run / "trained.resume").exists()
    assert find_model("l2fmamba_x4").load(released_run / "trained")[0].config.channels == 16


def test_presets_serialize_as_released(released_run):
    """A difference means that release 0.4.0's unfinished runs of that preset no longer resume."""
    released_options = json.loads((released_run / "preset_options.json").read_text())
    assert len(released_options) == 28
    for key, expected in released_options.items():
        model_name, preset_name, device = key.split()
        preset = find_model(model_name).training(device == "gpu").presets[preset_name]
        assert serialize_options((preset.first_version or preset).phases, "fp32", 1) == expected, key


def test_run_resumes_with_preset_version_that_started_it(released_run, rising_psnr, monkeypatch):
    """The GPU's presets run on the CPU here. The run that starts as release 0.5.0 did must stay narrow."""
    model = find_model("l2fmamba_x4")
    config = model.training(True)
    released_config = replace(config, presets={"starter": config.presets["starter"].first_version})
    command = ["train", model.name, "--preset", "starter", "--patch", "4", "--batch", "1", "--pause-after", "1e-9"]

    def train_one_step(config, output):
        monkeypatch.setattr(job, "find_model", lambda name: replace(model, training=lambda on_gpu: config))
        assert main([*command, "-o", output]) == 0
        state_path = released_run / f"{output}.resume"
        return torch.load(state_path)["step"], model.load(state_path)[0].config.channels

    assert [train_one_step(released_config, "old"), train_one_step(config, "old")] == [(1, 32), (2, 32)]
    assert [train_one_step(config, "new"), train_one_step(config, "new")] == [(1, 64), (2, 64)]


@pytest.mark.parametrize("content", [[1], {"state_dict": {}}])
def test_state_rejects_other_torch_files(tmp_path, content):
    torch.save(content, tmp_path / "other.resume")
    with pytest.raises(InputError, match="is not a resumable training state"):
        TrainingState.load(tmp_path / "other.resume", {})
