"""The frame formats, grid sizes and view selections that `Engine` accepts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import Engine, InputError
from tests.support.fake_networks import create_upsampling_engine

FRAME = np.random.default_rng(0).integers(0, 256, (5, 5, 6, 7, 3), np.uint8)


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    with Engine(tiny_bundle, threads=1) as engine:
        yield engine


@pytest.mark.parametrize("frame", [FRAME, FRAME[..., 0], FRAME[..., :1]])
def test_view_lists_match_stacked_array(engine, frame):
    expected = engine(frame)
    assert expected.shape[4:] == frame.shape[4:]
    for view_list in ([view for row in frame for view in row], [list(row) for row in frame], tuple(frame)):
        assert np.array_equal(engine(view_list), expected)
        assert np.array_equal(next(engine.stream([view_list])), expected)


@pytest.mark.parametrize(
    ("view", "message"), [(None, "a view of the frame is None"), (FRAME[0, 0, 1:], "expected one dtype and shape")]
)
def test_ragged_frame_raises_in_stream_order(engine, view, message):
    ragged = [view, *FRAME.reshape(25, 6, 7, 3)[1:]]
    results = engine.stream([ragged, FRAME])
    with pytest.raises(InputError, match=message):
        next(results)
    assert np.array_equal(next(results), engine(FRAME))


def test_bgr_and_bgra_match_rgb(engine, tiny_bundle):
    expected = engine(FRAME)[..., ::-1]
    assert np.array_equal(Engine(tiny_bundle, channels="bgr")(FRAME[..., ::-1]), expected)
    with_alpha = np.concatenate([FRAME[..., ::-1], np.zeros_like(FRAME[..., :1])], -1)
    result = Engine.from_runner(engine.manifest, engine.runner, channels="bgra")(with_alpha)
    assert np.array_equal(result[..., :3], expected) and (result[..., 3] == 255).all()
    with pytest.raises(InputError, match="channels='bgra'"):
        engine(with_alpha)


@pytest.mark.parametrize(
    ("bits", "frame", "message"),
    [
        (10, FRAME.astype(np.uint16) * 16, "4080, but bits=10 allows 1023"),
        (10, FRAME, "is uint8"),
        (8, FRAME / 255, "is float64"),
    ],
)
def test_bits_inconsistent_with_frame_raises(bits, frame, message):
    with pytest.raises(InputError, match=message):
        create_upsampling_engine(bits=bits)(frame)


@given(rows=st.integers(5, 12), columns=st.integers(5, 12), data=st.data())
def test_large_grid_preserves_view_indices(rows, columns, data):
    frame = np.random.default_rng(0).integers(0, 256, (rows, columns, 3, 4), np.uint8)
    engine, expected = create_upsampling_engine(), frame.repeat(2, 2).repeat(2, 3)
    assert np.array_equal(engine(frame), expected)
    views = data.draw(st.lists(st.tuples(st.integers(0, rows - 1), st.integers(0, columns - 1)), min_size=1))
    assert np.array_equal(engine(frame, views=views), [expected[view] for view in views])


def test_view_uses_best_centered_window(engine):
    frame = np.random.default_rng(0).integers(0, 256, (7, 7, 4, 4), np.uint8)
    result, batches = engine(frame), []
    assert np.array_equal(result[:4, :4], engine(frame[:5, :5])[:4, :4])
    assert np.array_equal(result[4:, 4:], engine(frame[2:, 2:])[2:, 2:])
    engine(frame, views=[(6, 6)], progress=lambda steps: batches.extend(steps) or steps)
    assert len(batches) == 1


def test_lfamf_view_selection_matches_full_result(tiny_lfamf_bundle):
    engine, views = Engine(tiny_lfamf_bundle), [(3, 3), (0, 6), (6, 1)]
    full_result = engine(FRAME[:2, :2])
    assert np.array_equal(engine(FRAME[:2, :2], views=views), [full_result[view] for view in views])


@pytest.mark.parametrize("views", [[], [(5, 0)], [(-1, 0)], (2, 2), [(1.5, 2)], "center"])
def test_invalid_view_selection_raises(engine, views):
    with pytest.raises(InputError, match=r"pairs from \(0, 0\) to \(4, 4\)"):
        engine(FRAME, views=views)
