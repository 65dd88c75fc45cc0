import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.ndimage import gaussian_filter

from export.models import find_model
from export.models.l2fmamba import reference as l2fmamba
from export.models.lfamf import reference as lfamf
from export.models.training_module import OUTPUT_GAIN
from export.scenes import SceneRenderer
from lftrt.build.workflows import build_bundle
from lftrt.cli.main import main
from lftrt.training import trainer
from runtime import write_lightfield
from tests.support.networks import TINY_OPTIONS


@pytest.fixture
def train(training_directory):
    """Runs `lftrt train` from tiny, untrained weights."""

    def run_command(name, *options):
        torch.manual_seed(0)
        if name.startswith("lfamf"):
            network = lfamf.LFAMF(lfamf.Config(int(name[-1]), 8, 16, 1, 1))
            output_layers = [network.mfnet.last, network.gspnet.last, network.afnet.head_out]
        else:
            network = l2fmamba.L2FMamba(l2fmamba.Config(int(name[-1]), blocks=1, channels=16, states=2))
            output_layers = [network.last]
        for weight in torch.nn.ModuleList(output_layers).parameters():
            weight.data *= OUTPUT_GAIN
        safetensors.torch.save_file(find_model(name).get_checkpoint_tensors(network), "initial.safetensors")
        return main(["train", name, "--weights", "initial.safetensors", *map(str, options)])

    return run_command


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory, renderer = tmp_path_factory.mktemp("my scenes"), SceneRenderer(5)
    for name in ("a.npy", "b.npy"):
        write_lightfield(directory / name, (renderer.render(8, 128, 128, 1) * 255).astype(np.uint8))
    return directory


@pytest.fixture(scope="module")
def small_scene_path(tmp_path_factory):
    """A gray scene of the minimum size for 4x training, which loads quickly."""
    path = tmp_path_factory.mktemp("small") / "scene.npy"
    np.save(path, (SceneRenderer(5).render(7, 64, 64, 1)[..., 1] * 255).astype(np.uint8))
    return path


def read_psnr_gains(capsys, name):
    """Return the printed gains in dB over the initial weights and the baseline, after loading the checkpoint."""
    assert find_model(name).load(Path(f"checkpoints/{name}.safetensors"))
    over_initial, over_baseline = map(float, re.findall(r"([+-][\d.]+) vs\. ", capsys.readouterr().out))
    return over_initial, over_baseline


def test_l2fmamba_beats_bicubic_on_user_scenes(train, data_directory, capsys):
    options = "--rendered", 0, "--steps", 200, "--patch", 6, "--batch", 1, "--rate", 0.01
    assert train("l2fmamba_x4", "--data", data_directory, *options) == 0
    assert min(read_psnr_gains(capsys, "l2fmamba_x4")) > 0.15


def test_timed_synthetic_run_beats_bicubic_and_builds(train, tmp_path, monkeypatch, capsys):
    clock = itertools.count()
    monkeypatch.setattr(trainer, "monotonic", lambda: next(clock))
    assert train("l2fmamba_x2", "--minutes", 3, "--patch", 6, "--batch", 1, "--rate", 0.01) == 0
    assert 2 * 180 < next(clock) < 4 * 180  # each step reads the clock three times
    assert min(read_psnr_gains(capsys, "l2fmamba_x2")) > 0.15
    checkpoint_path = tmp_path / "checkpoints/l2fmamba_x2.safetensors"
    manifest = build_bundle("l2fmamba_x2", tmp_path / "bundle", TINY_OPTIONS, checkpoint_path)
    assert manifest.weights_name == checkpoint_path.name


@pytest.mark.parametrize("name", ["lfamf_7x7", "lfamf_8x8"])
def test_lfamf_learns_plane_disparity(train, capsys, name):
    texture = gaussian_filter(np.random.default_rng(0).normal(0.5, 1, (200, 200)), 4).astype(np.float32)
    u, v, h, w = np.indices((8, 8, 128, 32))
    np.save("plane.npy", texture[h + u, w + v])
    options = "--preset", "paper", "--steps", 90, "--patch", 24, "--batch", 1, "--rate", 0.004
    assert train(name, "--data", "plane.npy", "--rendered", 0, *options) == 0
    assert min(read_psnr_gains(capsys, name)) > 3


@pytest.mark.parametrize(
    ("scene_count", "options", "expected"),
    [(0, [], 1), (7, [], 0.5), (8, [], 0), (2, ["--preset", "paper"], 0), (2, ["--rendered", 0.25], 0.25)],
)
def test_synthetic_fraction_follows_data_and_options(
    train, small_scene_path, rising_psnr, monkeypatch, scene_count, options, expected
):
    fractions = []
    monkeypatch.setattr(trainer.Trainer, "train", lambda self, *_: fractions.append(self.sampler.synthetic_fraction))
    train("l2fmamba_x4", *(["--data", *[small_scene_path] * scene_count] if scene_count else []), *options)
    assert fractions == [expected]


@pytest.mark.parametrize(
    ("name", "preset_name", "options"),
    [
        ("l2fmamba_x2", "paper", ["--precision", "fp16", "--batch", 2, "--patch", 4]),
        ("lfamf_7x7", "starter", ["--patch", 8, "--rendered", 0.5]),
        ("l2fmamba_x4", "small", ["--patch", 4, "--precision", "bf16"]),
    ],
)
def test_interrupted_run_matches_uninterrupted_run(
    train, small_scene_path, rising_psnr, tmp_path, monkeypatch, name, preset_name, options
):
    options = [name, "--data", small_scene_path, "--steps", 10, "--preset", preset_name, *options]
    assert train(*options, "-o", "uninterrupted") == 0
    preset = find_model(name).training(False).presets[preset_name].rescale_schedule(10, None)
    run_step, step_indices = trainer.PhaseOptimizer.step, itertools.count()

    def run_step_and_interrupt(*arguments):
        loss = run_step(*arguments)
        if next(step_indices) in (2, 7):
            raise KeyboardInterrupt
        return loss

    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer.PhaseOptimizer, "step", run_step_and_interrupt)
    assert train(*options, "-o", "resumed") == 130 and not (tmp_path / "resumed").exists()
    assert find_model(name).load(tmp_path / "resumed.resume")
    assert [train(*options, "-o", "resumed") for _ in range(2)] == [130, 0]
    assert next(step_indices) == sum(phase.steps for phase in preset.phases) + 2
    assert not (tmp_path / "resumed.resume").exists()
    expected, actual, initial = map(safetensors.torch.load_file, ("uninterrupted", "resumed", "initial.safetensors"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 if torch.cuda.is_available() else 0)
    assert not any(torch.equal(expected[key], initial[key]) for key in initial if key.endswith("bias"))


def test_paused_run_resumes_only_with_same_options(train, small_scene_path, rising_psnr, tmp_path, capsys):
    options = "l2fmamba_x2", "--data", small_scene_path, "--rendered", 0, "--steps", 3, "--patch", 4, "--rate", 0.003
    assert train(*options, "-o", "unpaused") == 0
    assert [train(*options, "-o", "paused", "--pause-after", 1e-9) for _ in range(3)] == [0] * 3
    assert capsys.readouterr().out.count("paused; repeat the command to resume") == 3
    assert train(*options, "-o", "paused", "--seed", 2) == 1
    assert "unfinished run that differs in its options" in capsys.readouterr().err
    assert train(*options, "-o", "paused", "--pause-after", 1e-9) == 0
    assert (tmp_path / "paused").read_bytes() == (tmp_path / "unpaused").read_bytes()


@pytest.mark.parametrize(
    ("learning_rate", "message", "suffix"),
    [(0.3, "never exceeded the initial weights", "rejected"), (1e30, "diverged", "resume")],
)
def test_failed_run_writes_no_checkpoint(train, small_scene_path, tmp_path, capsys, learning_rate, message, suffix):
    options = "--data", small_scene_path, "--steps", 25, "--patch", 4, "--rate", learning_rate
    assert train("l2fmamba_x2", *options, "-o", "trained") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "trained").exists()
    assert (tmp_path / f"trained.{suffix}").exists()


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda views: views.swapaxes(0, 1), [], "use --view-order swap-axes"),
        (lambda views: views[::7, ::7], [], "too few views"),
        (lambda views: views[:, :, :12], [], "has 12x128 views; training needs at least 16x16"),
        (None, ["--patch", 18], "divisible by 4, got 18"),
        (None, ["--batch", 10**6], "must be at most 262144"),
        (None, ["--rendered", 2], "from 0 to 1"),
        (None, ["-o", "initial.safetensors", "--overwrite"], "would overwrite an input"),
        (None, ["--preset", "small"], "has no preset 'small'"),
        (None, ["-o", "."], "is a directory"),
    ],
)
def test_invalid_input_is_rejected(train, data_directory, tmp_path, capsys, transform, options, message):
    if transform:
        write_lightfield(tmp_path / "scene.npy", transform(np.load(data_directory / "a.npy")))
    assert train("lfamf_8x8", *options, *(["--data", "scene.npy"] if transform else [])) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "checkpoints").exists()
