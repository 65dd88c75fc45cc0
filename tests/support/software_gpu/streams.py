"""Streams that defer their work as long as CUDA allows: until a synchronization requires it.

A real GPU often finishes soon enough to hide a missing synchronization. Here it always gives a stale result.
"""

import threading
from collections import deque
from dataclasses import dataclass, field

from tests.support.software_gpu.errors import CudaError, Status

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # cudaStreamCaptureMode


@dataclass
class Capture:
    """A stream capture in progress."""

    mode: int
    thread: int = field(default_factory=threading.get_ident)
    work: list = field(default_factory=list)
    invalidated_by: str | None = None

    def reject_call(self, action, status=Status.StreamCaptureUnsupported):
        self.invalidated_by = self.invalidated_by or action
        raise CudaError(status, f"{action} is not permitted during a capture")

    def check_valid(self):
        if self.invalidated_by:
            raise CudaError(Status.StreamCaptureInvalidated, f"the capture failed earlier, at {self.invalidated_by}")

    def forbids_unsafe_calls(self, thread_mode):
        """Return whether this thread, in capture mode `thread_mode`, must not allocate, free or synchronize."""
        if self.thread == threading.get_ident():
            return RELAXED not in (self.mode, thread_mode)
        return self.mode == thread_mode == GLOBAL


class Stream:
    def __init__(self, device, is_blocking):
        self.device = device
        self.is_blocking = is_blocking  # whether it synchronizes implicitly with the default stream
        self.capture = None
        self.pending = deque()
        self.started_count = 0  # work items that have left `pending`

    def enqueue(self, work):
        if self.capture:
            self.capture.check_valid()
            self.capture.work.append(work)
        else:
            self.pending.append(work)

    def discard_pending(self):
        self.started_count += len(self.pending)
        self.pending.clear()

    def create_fence(self):
        return Fence(self, self.started_count + len(self.pending))


@dataclass(frozen=True)
class Fence:
    """A position in a stream. Enqueued on another stream, it makes that stream wait."""

    stream: Stream
    position: int

    @property
    def is_reached(self):
        return self.stream.started_count >= self.position

    def wait(self):
        """Run the stream up to this position, and other streams as far as it depends on them."""
        fences = [self]
        while fences:
            if fences[-1].is_reached:
                fences.pop()
                continue
            stream = fences[-1].stream
            work = stream.pending[0]
            if isinstance(work, Fence) and not work.is_reached:
                fences.append(work)
                continue
            stream.pending.popleft()
            stream.started_count += 1
            if not isinstance(work, Fence):
                work()


@dataclass
class Event:
    device: int
    fence: Fence | None = None  # None until it is recorded
