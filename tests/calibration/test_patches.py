import itertools

import numpy as np
import pytest

from calibration.patches import sample_patches
from runtime import InputError
from runtime.geometry import Geometry

IDENTITY = Geometry(1, 1, 1)
ANGULAR_7X7 = Geometry(2, 7, 1)


def test_patches_are_seeded_and_disjoint():
    unique_pixels = (np.arange(70 * 90, dtype=np.uint16) + 1).reshape(1, 1, 70, 90)
    patches = sample_patches([unique_pixels], IDENTITY, patch_size=16, patch_count=6)
    pixels = np.concatenate([patch.frame.ravel() for patch in patches.calibration + patches.validation])
    assert len(patches.calibration) == len(patches.validation) == 6 and len(np.unique(pixels)) == len(pixels)
    assert patches.sha256 == sample_patches([unique_pixels], IDENTITY, 16, 6).sha256
    assert patches.sha256 != sample_patches([unique_pixels], IDENTITY, 16, 6, seed=1).sha256


def test_sampling_includes_outlier_scene():
    flat, textured = np.full((1, 1, 32, 32), 0.2), np.random.default_rng(0).random((1, 1, 16, 16))
    scenes = itertools.chain(itertools.repeat(flat, 50), [textured], itertools.repeat(flat, 50))
    patches = sample_patches(scenes, IDENTITY, patch_size=16, patch_count=1)
    assert 50 in {patch.scene_index for patch in patches.calibration + patches.validation}


def test_ground_truth_requires_all_output_views():
    assert sample_patches([np.zeros((2, 2, 8, 16))], ANGULAR_7X7, 8, 1).validation[0].ground_truth is None
    assert sample_patches([np.zeros((7, 7, 8, 16))], ANGULAR_7X7, 8, 1).validation[0].ground_truth.shape == (7, 7, 8, 8)


def test_scene_smaller_than_patch_is_rejected():
    with pytest.raises(InputError, match="2 patches of 8x8 pixels, got 0"):
        sample_patches([np.zeros((7, 7, 5, 99))], ANGULAR_7X7, 8, 1)
