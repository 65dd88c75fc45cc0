"""Pipelined inference on a sequence of frames, which overlaps one frame's checks and copies with another's compute."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .errors import BackendError, InputError, StreamTimeoutError
from .image import Array

MAX_IN_FLIGHT = 2  # one frame computes while the other is copied out
LATENCY_SAMPLE_COUNT = 1000

# Runs a prepared frame. If its argument is a function, it calls that as soon as the engine is free for another frame.
FrameRunner = Callable[[Callable[[], None] | None], Array]


@dataclass(frozen=True)
class StreamStatistics:
    """Frame counts, and the latency of recent results from the source's yield to the consumer; NaN before the first."""

    frames_in: int
    frames_out: int
    frames_dropped: int
    frames_failed: int
    latency_p50_ms: float
    latency_p90_ms: float
    latency_p99_ms: float


@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    queue_size: int = 2
    drop_oldest: bool = False
    tagged: bool = False
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.queue_size < 1:
            raise InputError(f"queue_size must be 1 or more, got {self.queue_size}")
        if self.timeout is not None and not 0 <= self.timeout <= threading.TIMEOUT_MAX:
            raise InputError(f"timeout must be 0 or more seconds, or None for no limit, got {self.timeout}")


class ResultStream(Iterator[Any]):
    """Results in frame order. After raising for an invalid frame or a timeout, `next` continues."""

    _pid: int | None = None  # once the threads run

    def __init__(
        self,
        prepare_frame: Callable[[Any], FrameRunner],
        copy_frame: Callable[[Any], Any],
        frames: Iterable[Any],
        options: StreamOptions,
        initialize_thread: Callable[[], None] = lambda: None,
    ) -> None:
        """Start the threads. Each first calls `initialize_thread`, and `copy_frame` copies a frame as it arrives."""
        # The threads reference only the pipeline, so that an unfinished stream can be garbage-collected and closed.
        self._pipeline = _Pipeline(options, initialize_thread)
        reader = partial(self._pipeline.read_frames, iter(frames), copy_frame)
        dispatcher = partial(self._pipeline.dispatch_frames, prepare_frame)
        self._pid = os.getpid()
        for name, target in {"lftrt-read": reader, "lftrt-dispatch": dispatcher}.items():
            threading.Thread(target=target, name=name, daemon=True).start()

    @property
    def dropped(self) -> int:
        """The number of frames that were dropped from a full queue."""
        return self._pipeline.dropped_count

    def get_statistics(self) -> StreamStatistics:
        return self._get_pipeline().get_statistics()

    def __next__(self) -> Any:
        return self._get_pipeline().get_next_result()

    def close(self) -> None:
        # In a forked child, and at interpreter exit, the threads no longer run, and one of them may hold their lock.
        if os.getpid() == self._pid and not sys.is_finalizing():
            self._pipeline.close()

    __del__ = close

    def __enter__(self) -> "ResultStream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _get_pipeline(self) -> "_Pipeline":
        if os.getpid() != self._pid:
            raise BackendError("a stream cannot be read after a fork; create a new Engine in this process")
        return self._pipeline


@dataclass(eq=False)
class _Entry:
    """A frame in the pipeline. `future` is its latest stage's value: the copy, a `FrameRunner`, then the result."""

    tag: object
    arrival_time: float
    future: Future[Any]


class _Pipeline:
    """A frame is queued, prepared, and then in flight until the consumer takes its result.

    With `drop_oldest`, a frame starts only when the engine is free, and until then a newer one can replace it.
    """

    def __init__(self, options: StreamOptions, initialize_thread: Callable[[], None]) -> None:
        self._options, self._initialize_thread = options, initialize_thread
        self._condition = threading.Condition()
        self._queue: deque[_Entry] = deque()
        self._preparing: _Entry | None = None
        self._prepared: _Entry | None = None
        self._computing: _Entry | None = None
        self._in_flight: deque[_Entry] = deque()
        self._source_ended = self._closed = False
        self._source_error: Exception | None = None
        self._input_count = self._output_count = self._failure_count = self.dropped_count = self._consumer_count = 0
        self._latencies: deque[float] = deque(maxlen=LATENCY_SAMPLE_COUNT)

    def read_frames(self, frames: Iterator[Any], copy_frame: Callable[[Any], Array]) -> None:
        def can_enqueue() -> bool:
            return self._closed or self._options.drop_oldest or self._count_waiting() < self._options.queue_size

        try:
            self._initialize_thread()
            for item in frames:
                entry = self._create_entry(item, copy_frame)
                with self._condition:
                    self._condition.wait_for(can_enqueue)
                    if self._closed:
                        return
                    if len(self._queue) == self._options.queue_size:
                        self._queue.popleft()
                        self.dropped_count += 1
                    self._queue.append(entry)
                    self._input_count += 1
                    self._condition.notify_all()
        except Exception as error:  # raised to the consumer, after the frames before it
            self._source_error = error
        finally:
            with self._condition:
                self._source_ended = True
                self._condition.notify_all()

    def _create_entry(self, item: Any, copy_frame: Callable[[Any], Array]) -> _Entry:
        entry = _Entry(None, time.perf_counter(), Future())
        try:
            if self._options.tagged:
                if not isinstance(item, tuple) or len(item) != 2:
                    raise InputError(f"with tagged=True, the source must yield (tag, frame), got {type(item).__name__}")
                entry.tag, item = item
            entry.future.set_result(copy_frame(item))
        except Exception as error:  # raised to the consumer in place of this frame's result
            entry.future.set_exception(error)
        return entry

    def dispatch_frames(self, prepare_frame: Callable[[Any], FrameRunner]) -> None:
        with ThreadPoolExecutor(MAX_IN_FLIGHT + 1, "lftrt-run", self._initialize_thread) as pool, self._condition:
            try:
                while not self._closed and (self._count_waiting() or not self._source_ended):
                    if self._advance_frame(pool, prepare_frame):
                        self._condition.notify_all()
                    else:
                        self._condition.wait()
            except RuntimeError as error:  # the interpreter is exiting, or no thread can start
                self._source_error = error
                self.close()

    def _advance_frame(self, pool: ThreadPoolExecutor, prepare_frame: Callable[[Any], FrameRunner]) -> bool:
        """Move one frame to its next stage, or return False if none can move."""
        drop_oldest = self._options.drop_oldest
        is_superseded = drop_oldest and len(self._queue) >= self._options.queue_size
        if self._preparing and self._preparing.future.done():
            self.dropped_count += bool(self._prepared)
            self._prepared, self._preparing = self._preparing, None
        elif (entry := self._prepared) and self._can_start_frame():
            release_engine = partial(self._release_engine, entry)
            self._submit_stage(pool, entry, lambda run_frame: run_frame(release_engine if drop_oldest else None))
            self._prepared, self._computing = None, entry
            self._in_flight.append(entry)
        elif self._queue and not self._preparing and (not self._prepared or is_superseded):
            self._preparing = self._queue.popleft()
            self._submit_stage(pool, self._preparing, prepare_frame)
        else:
            return False
        return True

    def _count_waiting(self) -> int:
        return len(self._queue) + bool(self._preparing) + bool(self._prepared)

    def _can_start_frame(self) -> bool:
        # A frame that started too early would age, behind another frame's compute or until a busy consumer returns.
        if self._options.drop_oldest and self._in_flight and (self._computing or not self._consumer_count):
            return False
        return len(self._in_flight) < MAX_IN_FLIGHT

    def _submit_stage(self, pool: ThreadPoolExecutor, entry: _Entry, stage: Callable[[Any], Any]) -> None:
        entry.future = pool.submit(lambda previous: stage(previous.result()), entry.future)
        entry.future.add_done_callback(self._notify_threads)

    def _notify_threads(self, _: object) -> None:
        with self._condition:
            self._condition.notify_all()

    def _release_engine(self, entry: _Entry) -> None:
        with self._condition:
            if self._computing is entry:
                self._computing = None
                self._condition.notify_all()

    def get_next_result(self) -> Any:
        def can_return() -> bool:
            if self._closed or not self._in_flight:
                return self._closed or (self._source_ended and not self._count_waiting())
            return self._in_flight[0].future.done()

        with self._condition:
            self._consumer_count += 1
            self._condition.notify_all()
            try:
                if not self._condition.wait_for(can_return, self._options.timeout):
                    is_busy = self._in_flight or self._count_waiting()
                    cause = "a frame is still in progress" if is_busy else "the source has yielded no new frame"
                    raise StreamTimeoutError(f"no result within timeout={self._options.timeout} seconds; {cause}")
            finally:
                self._consumer_count -= 1
            if self._closed or not self._in_flight:
                source_error, self._source_error = self._source_error, None
                self.close()
                raise source_error or StopIteration
            entry = self._in_flight.popleft()
            self._release_engine(entry)  # a frame that failed has not released it
            self._condition.notify_all()
            if error := entry.future.exception():
                self._failure_count += 1
                vars(error)["tag"] = entry.tag
                raise error
            self._output_count += 1
            self._latencies.append(time.perf_counter() - entry.arrival_time)
        return (entry.tag, entry.future.result()) if self._options.tagged else entry.future.result()

    def get_statistics(self) -> StreamStatistics:
        with self._condition:
            counts = self._input_count, self._output_count, self.dropped_count, self._failure_count
            milliseconds = 1000 * np.array(self._latencies or [np.nan])
        return StreamStatistics(*counts, *np.percentile(milliseconds, [50, 90, 99]).tolist())

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._condition.notify_all()
