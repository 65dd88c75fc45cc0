import functools
import itertools

import pytest

from lftrt.training import job, validation
from lftrt.training.synthetic import SyntheticSceneGenerator

get_cached_generator = functools.cache(SyntheticSceneGenerator)  # generating the textures takes seconds


@pytest.fixture
def generator():
    return get_cached_generator(job.TrainingJob.seed, "cpu", None)


@pytest.fixture
def training_directory(tmp_path, monkeypatch):
    """Makes `tmp_path` the working directory of `lftrt train`, which then shares its generators between runs."""
    monkeypatch.chdir(tmp_path)
    for module in (job, validation):
        monkeypatch.setattr(module, "SyntheticSceneGenerator", get_cached_generator)
    return tmp_path


@pytest.fixture
def rising_psnr(monkeypatch):
    """Replaces validation with a rising score, so that the last weights are the best."""
    psnrs = itertools.count(100)
    monkeypatch.setattr(validation.ValidationSet, "compute_psnr", lambda *_: next(psnrs))
    monkeypatch.setattr(validation.ValidationSet, "compute_baseline_psnr", lambda *_: 0)
