import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.tiling.plan import Tiling, compute_axis_tiling
from tests.support.fake_networks import create_upsampling_engine


@settings(max_examples=100)
@given(
    size=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    tile=st.tuples(st.integers(4, 16), st.integers(4, 16)),
    overlap=st.integers(0, 3),
    margin=st.integers(0, 1),
    batch=st.integers(1, 4),
    scale=st.sampled_from([1, 2, 3, 4]),
)
def test_tiled_result_matches_untiled_result(size, tile, overlap, margin, batch, scale):
    frame = np.random.default_rng(0).random((1, 1, *size), np.float32)
    engine = create_upsampling_engine(tile, scale, batch, views=1, overlap=overlap, margin=margin)
    np.testing.assert_allclose(engine(frame), frame.repeat(scale, -1).repeat(scale, -2), atol=1e-6)


@given(size=st.integers(33, 700))
def test_tiles_overlap_and_edge_weights_vanish(size):
    axis = compute_axis_tiling(size, tile=32, overlap=6, margin=0, scale=4)
    assert len(axis.starts) * 26 + 6 - size in range(26)
    assert np.diff(axis.starts).max() <= 32 - 6
    assert max(axis.blend_weights[:-1, -1].max(), axis.blend_weights[1:, 0].max()) < 0.02


def test_single_tile_frame_gets_symmetric_margin():
    frame = np.random.default_rng(0).random((16, 16))
    tiles = [tile["luma"] for tile in Tiling((16, 16), scale=1, overlap=4, margin=2).iter_tiles({"luma": frame})]
    padded = np.pad(frame, 2, "symmetric")
    assert np.array_equal(tiles[0], padded[:16, :16]) and np.array_equal(tiles[-1], padded[4:, 4:])
