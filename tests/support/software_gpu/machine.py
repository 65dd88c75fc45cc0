"""The state of the two devices, the implicit synchronization between their streams, and the call trace."""

import contextlib
import itertools
import threading
from dataclasses import dataclass

from tests.support.software_gpu.errors import CudaError, Status
from tests.support.software_gpu.memory import Memory
from tests.support.software_gpu.streams import GLOBAL, Stream

DEVICE_COUNT = 2
DEFAULT_STREAM_HANDLES = (0, 1)  # the null stream, and cudaStreamLegacy


@dataclass(frozen=True)
class Call:
    name: str
    device: int  # the thread's current device after the call
    thread: str


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    stream: int


@dataclass(frozen=True)
class Copy:
    size: int
    source: str  # "pageable", or an allocation's kind
    target: str
    stream: int


class _ThreadState(threading.local):
    device = 0
    capture_mode = GLOBAL


class Machine:
    def __init__(self):
        self.is_enabled = False
        self.lock = threading.RLock()  # one call at a time
        self.current = _ThreadState()
        self.memory = Memory()
        self._default_streams = [Stream(device, is_blocking=False) for device in range(DEVICE_COUNT)]
        self._resources = {}
        self._handles = itertools.count(0x1000, 0x10)
        self._is_running = False
        self.clear_trace()

    def clear_trace(self):
        """Clear the recorded calls, launches and copies."""
        self.calls = []  # every call into CUDA
        self.launches = []  # each kernel that was enqueued or captured; a graph replay appears only in `calls`
        self.copies = []

    @property
    def synchronizations(self):
        """The recorded calls that synchronized the host with the GPU."""
        return [call for call in self.calls if call.name.endswith("Synchronize")]

    def list_allocations(self, kind=None):
        """Return the live allocations, including CuPy's pools, of `kind`: "device", "managed", "pinned" or all."""
        return self.memory.list_allocations(kind)

    def create_handle(self, resource):
        handle = next(self._handles)
        self._resources[handle] = resource
        return handle

    def __getitem__(self, handle):
        if handle not in self._resources:
            raise CudaError(Status.InvalidResourceHandle, f"handle {handle:#x} was destroyed or never created")
        return self._resources[handle]

    def __delitem__(self, handle):
        del self._resources[handle]

    def get_stream(self, handle):
        return self._default_streams[self.current.device] if handle in DEFAULT_STREAM_HANDLES else self[handle]

    def list_streams(self, device=None):
        created = [resource for resource in list(self._resources.values()) if isinstance(resource, Stream)]
        return [stream for stream in self._default_streams + created if device in (None, stream.device)]

    def enqueue(self, handle, work):
        """Append `work`, a function or a `Fence` to wait for, to the stream with `handle`."""
        with self.lock:
            self.prepare_stream(handle).enqueue(work)

    def prepare_stream(self, handle):
        """Return the stream with `handle`, after the implicit waits between the default and the blocking streams."""
        stream = self.get_stream(handle)
        default = self._default_streams[stream.device]
        if stream is default:
            earlier = [other for other in self.list_streams(stream.device) if other.is_blocking]
        else:
            earlier = [default] if stream.is_blocking and not stream.capture else []
        for other in earlier:
            if other.capture:
                other.capture.reject_call("using the default stream", Status.StreamCaptureImplicit)
            if other.pending:
                stream.enqueue(other.create_fence())
        return stream

    def wait_for_fence(self, fence):
        # Garbage collection can free an array during a kernel's execution, and `cudaFree` synchronizes.
        if self._is_running:
            return
        self._is_running = True
        try:
            fence.wait()
        except Exception:
            for stream in self.list_streams():  # as a GPU does after a fault, although this one recovers
                stream.discard_pending()
            raise
        finally:
            self._is_running = False

    def run_pending_work(self, device=None):
        """Run all pending work on `device`, or on every device."""
        with self.lock:
            for stream in self.list_streams(device):
                self.wait_for_fence(stream.create_fence())

    def check_unsafe_call(self, action):
        for stream in self.list_streams():
            if stream.capture and stream.capture.forbids_unsafe_calls(self.current.capture_mode):
                stream.capture.reject_call(action)

    @contextlib.contextmanager
    def enable(self):
        """Report the devices to programs, which find no GPU outside this context."""
        was_enabled, self.is_enabled = self.is_enabled, True
        self.clear_trace()
        try:
            yield self
        finally:
            self.is_enabled = was_enabled
            self.run_pending_work()  # raises any fault in pending work within the current test


gpu = Machine()
