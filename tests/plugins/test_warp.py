import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from plugins.warp import warp_blend, warp_blend_by_coverage
from tests.support.kernels import compare_with_reference, run_guarded

OPS = [(warp_blend, {}), (warp_blend_by_coverage, {"outside_weight": 1e-3})]


def create_operands(height, width, channels=1, map_count=1, batch=1, disparity_std=1.0):
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(batch, 2, 2, channels, height, width, generator=generator)
    disparity = disparity_std * torch.randn(batch, map_count, height, width, generator=generator)
    return corners, disparity, 2 * torch.randn(batch, map_count, 4, height, width, generator=generator)


def warp_with_grid_sample(corners, disparity, logits, views):
    """Compute (blend, warped) one view and corner at a time, in float64."""
    batch, _, _, channels, height, width = corners.shape
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    warped = torch.zeros(batch, views * views, channels, height, width, 4, dtype=torch.float64)
    for view in range(views * views):
        view_disparity = disparity[:, view % disparity.shape[1]].double()
        for corner, (u, v) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
            sample_x, sample_y = (
                x + view_disparity * (view % views - v * (views - 1)),
                y + view_disparity * (view // views - u * (views - 1)),
            )
            grid = torch.stack([2 * sample_x / (width - 1) - 1, 2 * sample_y / (height - 1) - 1], -1)
            warped[:, view, ..., corner] = F.grid_sample(corners[:, u, v].double(), grid, align_corners=True)
    blend = (warped * logits.double().softmax(2).movedim(2, -1).unsqueeze(2)).sum(-1)
    return blend.unflatten(1, (views, views)), warped.unflatten(1, (views, views))


def assert_matches_grid_sample(corners, disparity, logits, views, atol=3e-6):
    results = run_guarded(warp_blend, corners, disparity, logits, views=views)
    expected = warp_with_grid_sample(corners, disparity, logits, views)
    torch.testing.assert_close([result.double() for result in results], expected, rtol=0, atol=atol)


@settings(max_examples=12)
@given(
    size=st.tuples(st.integers(2, 20), st.integers(2, 20)),
    views=st.integers(2, 3),
    channels=st.integers(1, 3),
    batch=st.integers(1, 2),
    is_map_shared=st.booleans(),
    disparity_std=st.sampled_from([0.3, 3.0, 1e4]),
)
def test_warp_matches_grid_sample(size, views, channels, batch, is_map_shared, disparity_std):
    tensors = create_operands(*size, channels, 1 if is_map_shared else views**2, batch, disparity_std)
    assert_matches_grid_sample(*tensors, views)
    if disparity_std < 1:
        for op, options in OPS:
            compare_with_reference(run_guarded)(op, *tensors, views=views, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_subpixel_shifts_are_accurate_on_wide_images(dtype):
    """Near x = 2000, the spacing of FP16 values is 1, and that of FP32 values is 1e-4."""
    corners, disparity, logits = (tensor.to(dtype) for tensor in create_operands(2, 2000, disparity_std=0.2))
    assert_matches_grid_sample(corners, disparity, logits, views=2, atol=3e-6 if dtype == torch.float32 else 5e-4)


@pytest.mark.parametrize(("op", "options"), OPS)
def test_non_finite_disparity_stays_in_bounds(op, options):
    corners, disparity, logits = create_operands(3, 4)
    disparity[0, 0, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38])
    blend, *_ = run_guarded(op, corners, disparity, logits, views=3, **options)
    assert ((blend >= 0) & (blend <= 1)).all()


def test_coverage_blend_preserves_constant_image():
    corners, disparity, logits = create_operands(5, 6, disparity_std=4.0)
    constant = torch.full_like(corners, 0.7)
    (blend,) = run_guarded(warp_blend_by_coverage, constant, disparity, logits, views=3, outside_weight=1e-3)
    torch.testing.assert_close(blend, torch.full_like(blend, 0.7))
