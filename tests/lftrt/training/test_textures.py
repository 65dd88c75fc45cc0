import numpy as np
import pytest
import torch
from PIL import Image

from lftrt.cli.main import main
from lftrt.training import synthetic
from lftrt.training.textures import CROPS_PER_PHOTOGRAPH, read_photograph_textures
from runtime import InputError


def save_photograph(path, seed=0, size=(100, 130), dtype=np.uint8):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, size).astype(dtype) * (np.iinfo(dtype).max // 255)
    Image.fromarray(pixels).save(path)


def test_bit_depth_and_other_files_do_not_change_textures(tmp_path):
    save_photograph(tmp_path / "clean/a.png")
    save_photograph(tmp_path / "real/trip/A.PNG", dtype=np.uint16)
    for name in ("README.md", "._A.PNG", ".DS_Store"):
        (tmp_path / "real" / name).write_text("not an image")
    clean, real = (read_photograph_textures(tmp_path / name, 0).numpy() for name in ("clean", "real"))
    assert clean.shape == (CROPS_PER_PHOTOGRAPH, 1, 384, 384) and clean.std() > 0.1 and abs(clean.mean()) < 1e-6
    np.testing.assert_allclose(real, clean, atol=1e-5)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "1 to 2000 images, but .* has 0"),
        (lambda path: path.write_text("text"), "a.png"),
        (lambda path: save_photograph(path, size=(8, 500)), "at least 64x64"),
    ],
)
def test_unusable_directory_is_rejected(tmp_path, write, message):
    write(tmp_path / "a.png")
    with pytest.raises(InputError, match=message):
        read_photograph_textures(tmp_path, 0)


def test_scenes_show_photographs_and_resume_only_with_them(training_directory, rising_psnr, monkeypatch, capsys):
    blank = torch.zeros(1, 1, 384, 384)
    monkeypatch.setattr(synthetic, "generate_textures_and_masks", lambda seed: (blank, blank))
    for seed, name in enumerate("ab"):
        save_photograph(training_directory / name / "photograph.png", seed)
    plain, textured = (
        synthetic.SyntheticSceneGenerator(0, "cpu", directory).render(8, range(2), 32, 1, np.random.default_rng(0))[0]
        for directory in (None, training_directory / "a")
    )
    assert textured.diff().std() > 3 * plain.diff().std()

    monkeypatch.setattr("lftrt.training.job.SyntheticSceneGenerator", synthetic.SyntheticSceneGenerator)
    monkeypatch.setattr("lftrt.training.validation.SyntheticSceneGenerator", synthetic.SyntheticSceneGenerator)
    command = ["train", "l2fmamba_x4", "--weights", "small", "--patch", "4", "--pause-after", "1e-9", "--textures"]
    assert [main([*command, name]) for name in "aab"] == [0, 0, 1]
    assert "differs in its data" in capsys.readouterr().err
