import torch

from export import qdq


def test_fake_quantize_matches_pytorch():
    weight = torch.randn(5, 3, 3, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, 5)[:, None, None]
    scales = qdq.compute_weight_scales(weight)
    zero_points = torch.zeros(5, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(weight, scales.float(), zero_points, 0, -128, 127)
    torch.testing.assert_close(qdq.FakeQuantize(scales)(weight), expected)
