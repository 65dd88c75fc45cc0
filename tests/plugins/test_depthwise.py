import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from plugins import layer
from tests.support.kernels import TOLERANCES, compare_with_reference, run_guarded


@settings(max_examples=12)
@given(height=st.integers(1, 9), width=st.integers(1, 35), dtype=st.sampled_from(list(TOLERANCES)))
@example(height=8, width=32, dtype=torch.float16)
def test_conv_project_matches_reference_at_any_size(height, width, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 1, 1, height, width, 16), (10, 16), (16, 16)
    z, _ = compare_with_reference(run_guarded)(
        layer.conv_project, *(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    )
    assert z.shape == shapes[0]
