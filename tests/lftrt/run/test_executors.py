"""The prefetcher that single frames and sequences share."""

import itertools
import threading

import pytest

from lftrt.run.executors import prefetch_items


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_prefetch_raises_after_preceding_items(depth):
    def generate_items():
        yield from range(2)
        raise ValueError("third item")

    items = prefetch_items(generate_items(), depth)
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(ValueError, match="third item"):
        next(items)


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_prefetch_fetches_exactly_depth_items_ahead(depth):
    threads, reached_depth = [], threading.Event()

    def generate_items():
        for index in itertools.count():
            threads.append(threading.current_thread())
            if index == depth:
                reached_depth.set()
            yield index

    items = prefetch_items(generate_items(), depth)
    assert next(items) == 0 and reached_depth.wait(30)
    items.close()
    assert len(threads) == 1 + depth
    assert threads[0] is threading.current_thread() if depth == 0 else not threads[0].is_alive()
