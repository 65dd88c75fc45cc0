import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from export.models.training import Phase
from lftrt.training.data import PatchSampler, crop_patch, flip_and_transpose, split_scenes
from runtime.geometry import Geometry
from runtime.image import downsample_bicubic, to_float


def make_phase(batch_size, patch_sizes, **options):
    return Phase(objective=None, learning_rate=1, batch_size=batch_size, patch_sizes=patch_sizes, **options)


def test_all_eight_flips_preserve_parallax():
    """A plane at a disparity of 1 is a function of (h + u, w + v), and must remain one."""
    u, v, h, w = np.indices((3, 3, 6, 6))
    views = np.random.default_rng(0).random((8, 8))[h + u, w + v]
    variants = {(x := flip_and_transpose(views, np.random.default_rng(seed))).tobytes(): x for seed in range(60)}
    assert len(variants) == 8
    for x in variants.values():
        assert np.array_equal(x[1:, :, :-1], x[:-1, :, 1:]) and np.array_equal(x[:, 1:, :, :-1], x[:, :-1, :, 1:])


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_crop_shift_adds_to_disparity(shift):
    u, v, h, w = np.indices((5, 5, 12, 13))
    scene = np.random.default_rng(0).random((24, 24), np.float32)[h + 2 * u, w + 2 * v]
    for seed in range(5):
        patch, disparity = crop_patch(scene, 8, 0, shift, np.random.default_rng(seed)), 2 + shift
        assert patch.shape == (5, 5, 8, 8)
        assert np.array_equal(patch[1:, :, :-disparity], patch[:-1, :, disparity:])
        assert np.array_equal(patch[:, 1:, :, :-disparity], patch[:, :-1, :, disparity:])


def test_augmented_patches_sample_scenes_uniformly():
    """This includes a scene that is too small for a disparity shift."""
    flat = np.full((5, 5, 8, 8), 30000, np.uint16)
    textured = np.random.default_rng(0).integers(0, 2**16, (5, 5, 64, 64), np.uint16)
    phase = make_phase(100, (4,), use_augmentation=True)
    _, targets, _ = PatchSampler(Geometry(5, 5, 2), [flat, textured], None, 0).sample_batch(phase, 0, (1,))
    flat_patches = targets[targets.flatten(1).std(1) < 1e-4]
    assert 35 < len(flat_patches) < 65 and flat_patches.std() > 0.1
    assert targets.dtype == torch.float32 and 0 < targets.min() < targets.max() < 1


@pytest.mark.parametrize("scale", [2, 4])
def test_patch_downsampling_matches_evaluation(scale):
    scene = np.random.default_rng(0).integers(0, 2**16, (5, 5, 6 * scale, 6 * scale), np.uint16)
    sampler = PatchSampler(Geometry(5, 5, scale), [scene], None, 0)
    inputs, targets, disparities = sampler.sample_batch(make_phase(3, (6,)), 0, (1,))
    np.testing.assert_allclose(inputs, downsample_bicubic(targets.numpy(), scale), atol=1e-5)
    assert np.array_equal(np.sort(targets[0], None), np.sort(to_float(scene), None)) and disparities.isnan().all()


@given(st.integers(1, 200))
def test_split_partitions_pixels(scene_count):
    pixels = np.arange(scene_count * 16)
    training_scenes, held_out, _ = split_scenes(list(pixels.reshape(scene_count, 1, 1, 8, 2)))
    assert training_scenes and held_out
    assert np.array_equal(np.sort(np.concatenate([part.ravel() for part in training_scenes + held_out])), pixels)


def test_mixed_batch_is_deterministic(generator):
    sampler = PatchSampler(Geometry(5, 5, 2), [np.zeros((5, 5, 16, 16), np.uint16)], generator, 0.25)
    phase = make_phase(100, (4, 6))
    inputs, targets, _ = sampler.sample_batch(phase, 3, (1, 0))
    assert inputs.shape == (100, 5, 5, 6, 6) and 15 <= targets.flatten(1).any(1).sum() <= 35
    assert torch.equal(sampler.sample_batch(phase, 3, (1, 0)).inputs, inputs)


def test_epoch_counts_patches_at_stride_16():
    assert PatchSampler(Geometry(2, 7, 1), [np.empty((7, 7, 96, 64))] * 2, None, 0).count_epoch_patches(64) == 6
