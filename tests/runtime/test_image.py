"""Color conversion and resizing, compared with scikit-image and PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2ycbcr
from torch.nn import functional as F

from runtime.image import convert_to_rgb_planes, downsample_bicubic, extract_planes, upsample_bicubic

RNG = np.random.default_rng(0)


def test_ycbcr_matches_matlab_and_round_trips():
    rgb = RNG.random((2, 2, 5, 7, 3), np.float32)
    planes, expected = extract_planes(rgb), rgb2ycbcr(rgb) / 255
    np.testing.assert_allclose(planes["luma"], expected[..., 0], atol=1e-6)
    np.testing.assert_allclose(np.moveaxis(planes["chroma"], 2, -1), expected[..., 1:], atol=1e-6)
    np.testing.assert_allclose(np.stack(list(convert_to_rgb_planes(**planes)), -1), rgb, atol=1e-6)


@given(height=st.integers(1, 9), width=st.integers(1, 9), scale=st.sampled_from([1, 2, 3, 4]))
def test_upsample_bicubic_matches_pytorch(height, width, scale):
    planes = np.random.default_rng(0).random((2, 3, height, width), np.float32)
    expected = F.interpolate(torch.tensor(planes), scale_factor=scale, mode="bicubic")
    np.testing.assert_allclose(upsample_bicubic(planes, scale), expected, atol=1e-6)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_downsample_bicubic_matches_antialiased_pytorch(scale):
    planes = RNG.random((1, 2, 24, 36), np.float32)
    padded = np.pad(planes, [(0, 0), (0, 0), (2 * scale,) * 2, (2 * scale,) * 2], "symmetric")
    expected = F.interpolate(torch.tensor(padded), scale_factor=1 / scale, mode="bicubic", antialias=True)
    np.testing.assert_allclose(downsample_bicubic(planes, scale), expected[..., 2:-2, 2:-2], atol=1e-6)
