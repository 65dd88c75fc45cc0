import contextlib
import gc
import itertools
import queue
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import partial

import numpy as np
import pytest

from examples import camera_loop
from runtime import BackendError, Engine, InputError, StreamTimeoutError
from runtime.stream import MAX_IN_FLIGHT, ResultStream, StreamOptions
from tests.support.fake_networks import create_upsampling_engine

FRAMES = np.random.default_rng(0).integers(0, 255, (6, 5, 5, 9, 12, 3), np.uint8)
TIMEOUT_SECONDS = 60


def create_stream(frames, run_frame=int, copy_frame=int, **options):
    """Return a stream of integers, without an engine."""
    return ResultStream(lambda copy: lambda on_computed: run_frame(copy), copy_frame, frames, StreamOptions(**options))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    with Engine(tiny_bundle, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(engine):
    return list(map(engine, FRAMES))


def test_stream_keeps_order_with_reused_source_buffer(engine, expected):
    def generate_frames():
        buffer = np.empty_like(FRAMES[0])
        for buffer[...] in FRAMES:
            yield buffer

    assert np.array_equal(list(engine.stream(generate_frames())), expected)


def test_engine_is_thread_safe(engine, expected):
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(engine, FRAMES)), expected)


def test_frame_and_source_errors_raise_in_order(engine, expected):
    def generate_frames():
        yield from (FRAMES[0], FRAMES[1][:3], FRAMES[2])
        raise TimeoutError("unplugged")

    results = engine.stream(generate_frames())
    assert np.array_equal(next(results), expected[0])
    with pytest.raises(InputError, match="3x5 views"):
        next(results)
    assert np.array_equal(next(results), expected[2])
    with pytest.raises(TimeoutError, match="unplugged"):
        next(results)
    assert list(results) == []


def test_slow_consumer_applies_backpressure():
    copied_frames = []
    with create_stream(
        itertools.count(), int, lambda frame: copied_frames.append(frame) or frame, queue_size=3
    ) as results:
        for index in range(200):
            assert next(results) == index
            assert len(copied_frames) <= index + 1 + MAX_IN_FLIGHT + 3 + 1


def test_drop_oldest_counts_dropped_frames():
    source_ended = threading.Event()

    def generate_frames():
        yield from range(50)
        source_ended.set()

    results = create_stream(
        generate_frames(), lambda frame: source_ended.wait(TIMEOUT_SECONDS) and frame, queue_size=3, drop_oldest=True
    )
    received = list(results)
    assert received == sorted(received) and received[-3:] == [47, 48, 49]
    assert results.dropped == 50 - len(received) >= 50 - 3 - MAX_IN_FLIGHT


def test_tags_follow_results_and_errors(engine, expected):
    source = [("a", FRAMES[0]), ("b", FRAMES[1][:3]), ({"stamp": 3}, FRAMES[2]), FRAMES[3]]
    results = engine.stream(source, tagged=True)
    assert np.isnan(results.get_statistics().latency_p50_ms)
    np.testing.assert_equal(next(results), ("a", expected[0]))
    with pytest.raises(InputError, match="3x5 views") as raised:
        next(results)
    assert raised.value.tag == "b"
    np.testing.assert_equal(next(results), ({"stamp": 3}, expected[2]))
    with pytest.raises(InputError, match=r"must yield \(tag, frame\), got ndarray"):
        next(results)
    statistics = results.get_statistics()
    assert astuple(statistics)[:4] == (4, 2, 0, 2) and 0 < statistics.latency_p50_ms <= statistics.latency_p99_ms


def test_timeout_loses_no_frame():
    source, may_finish = queue.SimpleQueue(), threading.Event()
    results = create_stream(iter(source.get, None), lambda frame: may_finish.wait() and frame, timeout=0.01)
    with pytest.raises(StreamTimeoutError, match=r"timeout=0.01 seconds; the source has yielded no new frame"):
        next(results)
    source.put(7)
    wait_until(lambda: results.get_statistics().frames_in)
    with pytest.raises(TimeoutError, match="still in progress"):
        next(results)
    may_finish.set()
    source.put(None)
    received = []
    while not received:
        with contextlib.suppress(StreamTimeoutError):
            received.append(next(results))
    assert received == [7]


@pytest.mark.parametrize("options", [{"queue_size": 0}, {"timeout": -1}, {"timeout": float("nan")}])
def test_invalid_option_raises(engine, options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        engine.stream([], **options)


def test_drop_oldest_starts_newest_frame_when_engine_is_free():
    source, started, steps = queue.SimpleQueue(), queue.SimpleQueue(), threading.Semaphore(0)
    prepared = []

    def run_frame(frame, on_computed):
        started.put(frame)
        steps.acquire(timeout=TIMEOUT_SECONDS)
        on_computed()
        return frame

    def prepare_frame(frame):
        prepared.append(frame)
        return partial(run_frame, frame)

    options = StreamOptions(queue_size=1, drop_oldest=True)
    results = ResultStream(prepare_frame, int, iter(source.get, None), options)
    with ThreadPoolExecutor(1) as consumer:
        received = consumer.submit(list, results)
        source.put(0)
        assert started.get(timeout=TIMEOUT_SECONDS) == 0
        for frame in (1, 2, 3, None):
            source.put(frame)
        wait_until(lambda: results.dropped == 2)
        assert prepared[-1] == 3 and started.empty()  # the newest frame is ready, without being committed
        steps.release(2)
        assert received.result(TIMEOUT_SECONDS) == [0, 3]
    assert astuple(results.get_statistics())[:4] == (4, 2, 2, 0)


def test_drop_oldest_continues_after_invalid_frame(engine, expected):
    source = queue.SimpleQueue()
    results = engine.stream(iter(source.get, None), drop_oldest=True, tagged=True, timeout=TIMEOUT_SECONDS)
    source.put((1, FRAMES[0][:3]))
    with pytest.raises(InputError):
        next(results)
    source.put((2, FRAMES[0]))
    source.put(None)
    np.testing.assert_equal(list(results), [(2, expected[0])])


def test_close_wakes_waiting_consumer():
    source = queue.SimpleQueue()
    with ThreadPoolExecutor(1) as consumer, create_stream(iter(source.get, None)) as results:
        received = consumer.submit(list, results)
    source.put(None)
    assert received.result() == []


def test_stages_are_nvtx_ranges(monkeypatch):
    nvtx, ranges = pytest.importorskip("nvtx"), []
    annotate = nvtx.annotate
    monkeypatch.setattr(nvtx, "annotate", lambda name, domain: ranges.append(name) or annotate(name, domain=domain))
    list(create_upsampling_engine().stream([FRAMES[0, :, :, :8, :8]]))
    assert ranges == ["copy", "upload", "check", "extract tiles", "network", "blend tiles", "write output", "download"]


def test_unreferenced_stream_stops_its_threads():
    initial_threads = set(threading.enumerate())
    for _ in create_stream(itertools.count()):
        new_threads = set(threading.enumerate()) - initial_threads
        break
    for thread in new_threads:
        thread.join(TIMEOUT_SECONDS)
    assert new_threads and not any(thread.is_alive() for thread in new_threads)


def test_open_stream_exits_cleanly_without_build_imports(tiny_bundle):
    program = """
import itertools, sys, numpy
from runtime import Engine
results = Engine(sys.argv[1]).stream(itertools.repeat(numpy.zeros((5, 5, 8, 8))), drop_oldest=True)
next(results)
print(sorted({"torch", "triton", "plugins", "export", "calibration", "lftrt"} & set(sys.modules)))
"""
    completed = subprocess.run(
        [sys.executable, "-c", program, tiny_bundle], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert (completed.returncode, completed.stdout, completed.stderr) == (0, "[]\n", "")


def test_memory_does_not_grow_with_frame_count():
    engine = create_upsampling_engine()  # tracemalloc cannot see a backend's native allocations

    def measure_memory_after(frame_count):
        for _ in engine.stream(itertools.repeat(FRAMES[0, :, :, :8, :8], frame_count)):
            pass
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        baseline = measure_memory_after(10)
        assert measure_memory_after(75) - baseline < 150_000  # caches vary by 50 kB; leaking the inputs adds 360 kB
    finally:
        tracemalloc.stop()


def test_camera_example_reports_dropped_frames(tiny_bundle, capsys):
    camera_loop.main(tiny_bundle)
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == f"(5, 5, 28, 28, 3) uint8, {20 - len(lines)} dropped so far"


def test_stream_supports_two_consumer_threads():
    results = create_stream(range(50))
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(list, results) for _ in range(2)]
        assert sorted(futures[0].result(TIMEOUT_SECONDS) + futures[1].result(TIMEOUT_SECONDS)) == list(range(50))


def test_close_in_progress_callback_does_not_deadlock(tiny_bundle, expected):
    engine = Engine(tiny_bundle)
    assert np.array_equal(engine(FRAMES[0], progress=lambda batches: engine.close() or batches), expected[0])
    with pytest.raises(BackendError, match="closed"):
        engine(FRAMES[0])


def test_forked_child_can_close_or_exit(tiny_bundle, pytestconfig):
    program = """
import itertools, os, sys, numpy
from runtime import BackendError, Engine
engine, frame = Engine(sys.argv[1], threads=2), numpy.zeros((5, 5, 8, 8))
results = engine.stream(itertools.repeat(frame))
next(results)
for action in (engine.close, results.close, lambda: None, lambda: engine(frame), lambda: next(results)):
    if not (child := os.fork()):
        try:
            action()
        except BackendError:
            sys.exit(3)
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="", flush=True)
"""
    completed = subprocess.run(
        [sys.executable, "-c", program, tiny_bundle],
        capture_output=True,
        timeout=TIMEOUT_SECONDS,
        env={"PYTHONPATH": pytestconfig.rootpath},
    )
    assert completed.stdout == b"00033", completed.stderr
