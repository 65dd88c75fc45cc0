"""Device memory (NumPy on the host, CuPy on a GPU), and the transfer of frames between the caller and the engine."""

import contextlib
import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .environment import import_optional
from .errors import BackendError, InputError
from .gpu import relax_capture_mode
from .image import Array, flatten_views, stack_views

DLPACK_CUDA, DLPACK_CUDA_MANAGED = 2, 13
CAPTURE_UNSUPPORTED = 900  # cudaErrorStreamCaptureUnsupported

# Held while an engine captures its CUDA graph, which a device synchronization on any thread would invalidate.
capture_lock = threading.Lock()


def is_on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


def wrap_external_stream(stream: Any) -> Any:
    """Return a CuPy stream for `stream`, which is a CuPy, PyTorch or pycuda stream, or a raw handle."""
    handle = next((getattr(stream, name) for name in ("ptr", "cuda_stream", "handle") if hasattr(stream, name)), stream)
    cuda = import_optional("cupy").cuda
    if not hasattr(cuda.Stream, "from_external"):  # CuPy 13, the last for JetPack 6's NumPy 1
        return cuda.ExternalStream(int(handle))
    return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, int(handle))))


class HostDevice:
    """The CPU, with the interface of `CudaDevice`. All work is synchronous, so most methods do nothing."""

    xp: ModuleType = np
    stream = upload_stream = None

    def use_compute_stream(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    use_upload_stream = use_compute_stream

    def set_current_device(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        pass

    def get_used_memory_mb(self) -> None:
        pass

    def wrap_array(self, array: Any, stream: Any = None) -> Array:
        raise InputError("the array is on a GPU, but the engine runs on the CPU; copy it to the host first")

    copy_array = wrap_array

    def allocate_result(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def upload(self, array: np.ndarray) -> Array:
        return array

    def wait_for_uploads(self) -> None:
        pass

    def record_event(self) -> Any:
        return None

    def wait_for_event(self, event: Any) -> None:
        pass

    def download(self, array: Array) -> np.ndarray:
        return array

    to_host = download

    def download_all(self, arrays: Sequence[Array], event: Any) -> list[np.ndarray]:
        return list(arrays)


@dataclass
class _ResultOwner:
    """An object that lives as long as the caller references a result, or a view of it."""

    memory: Any


class CudaDevice:
    """A GPU's primary context, which CuPy, PyTorch and `pycuda.autoprimaryctx` share.

    Inference, preprocessing and postprocessing run on `stream`. Uploads and input checks share a second stream, and
    downloads have a third, so that they overlap it. Streams are ordered by events, so other threads can capture CUDA
    graphs concurrently. The one exception is `_synchronize_device`.
    """

    def __init__(self, index: int) -> None:
        self.index, self.xp = index, import_optional("cupy")
        cuda = self.xp.cuda
        with cuda.Device(index), relax_capture_mode():
            self.stream, self.upload_stream, self._download_stream = (cuda.Stream(non_blocking=True) for _ in range(3))
        self._results: list[tuple[weakref.ref[_ResultOwner], Any]] = []  # (owner, memory)
        self._pinned_pool = cuda.PinnedMemoryPool()
        self._initial_free_bytes = self._get_free_bytes()

    def use_compute_stream(self) -> contextlib.AbstractContextManager[None]:
        return self._use_stream(self.stream)

    def use_upload_stream(self) -> contextlib.AbstractContextManager[None]:
        return self._use_stream(self.upload_stream)

    def set_current_device(self) -> None:
        """Make this GPU current on a worker thread, which would otherwise return to GPU 0 and initialize it."""
        self.xp.cuda.Device(self.index).use()

    def synchronize(self) -> None:
        with relax_capture_mode():
            self.stream.synchronize()

    def close(self) -> None:
        """Free the memory that CuPy caches per stream, since nothing else will use these streams."""
        for stream in (self.stream, self.upload_stream, self._download_stream):
            with self._use_stream(stream):
                stream.synchronize()
                self.xp.get_default_memory_pool().free_all_blocks(stream)
        # A result that is still referenced keeps its memory until it is released.
        self._results, self._pinned_pool = [], self.xp.cuda.PinnedMemoryPool()

    def get_used_memory_mb(self) -> float:
        """Return the GPU memory that any process has allocated since `__init__`, excluding the CUDA context."""
        return (self._initial_free_bytes - self._get_free_bytes()) / 1e6

    def wrap_array(self, array: Any, stream: Any) -> Array:
        """Wrap the caller's GPU `array` without a copy. The upload stream waits for `stream`, or the array's own."""
        with self.xp.cuda.Device(self.index):
            if stream is None and not hasattr(array, "__dlpack__"):
                stream = array.__cuda_array_interface__.get("stream")
                if stream is None:
                    self._synchronize_device()
            # CuPy's arrays belong to its current stream, so query that before switching to the upload stream.
            producer = self.xp.cuda.get_current_stream() if stream is None else wrap_external_stream(stream)
            self.upload_stream.wait_event(producer.record())
        with self.use_upload_stream():
            return self._to_cupy(array)

    def copy_array(self, array: Any, stream: Any) -> Array:
        """Copy the caller's GPU `array` synchronously, after the work on `stream`, or on all streams if it is None."""
        with self.use_upload_stream():
            if stream is None:
                self._synchronize_device()  # another thread's current stream cannot be queried
            else:
                self.upload_stream.wait_event(wrap_external_stream(stream).record())
            copy = self._to_cupy(array).copy()
            self.upload_stream.synchronize()
        return copy

    def allocate_result(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Allocate an array that the caller will own, and free those that the caller has released.

        Reads of a released result may still be queued on any stream, so its memory goes to `cudaFree`, not to a pool.
        That happens here, and not on the thread that releases it, because `cudaFree` can block until the GPU is idle.
        """
        with self.use_compute_stream():
            self._results = [(owner, memory) for owner, memory in self._results if owner()]
            memory = self.xp.cuda.Memory(math.prod(shape) * dtype.itemsize)
            owner = _ResultOwner(memory)
            self._results.append((weakref.ref(owner), memory))
            return self._wrap_memory(memory.ptr, shape, dtype, owner)

    def upload(self, array: np.ndarray) -> Array:
        """Start an asynchronous copy of `array` to the GPU. Call `wait_for_uploads` before enqueueing work on it."""
        with self.use_upload_stream():
            staging = self._allocate_pinned_like(array)
            staging[...] = array
            uploaded = self.xp.empty(array.shape, array.dtype)
            uploaded.set(staging)
            # The staging buffer must stay out of the pool for as long as the array lives.
            return self._wrap_memory(uploaded.data.ptr, array.shape, array.dtype, owner=(uploaded, staging))

    def wait_for_uploads(self) -> None:
        self.stream.wait_event(self.upload_stream.record())

    def record_event(self) -> Any:
        """Return an event that completes with the work enqueued so far, whatever other threads enqueue after it."""
        with self.use_compute_stream():
            return self.stream.record()

    def wait_for_event(self, event: Any) -> None:
        with relax_capture_mode():
            event.synchronize()

    def to_host(self, array: Array) -> np.ndarray:
        """Copy `array`, which is complete or is the upload stream's work, without waiting for any inference."""
        if not is_on_gpu(array):
            return array
        with self.use_upload_stream():
            return self.xp.asnumpy(array, self.upload_stream)

    def download(self, array: Array) -> np.ndarray:
        with self.use_compute_stream():
            return self.download_all([self.xp.ascontiguousarray(array)], self.record_event())[0]

    def download_all(self, arrays: Sequence[Array], event: Any) -> list[np.ndarray]:
        """Copy the contiguous `arrays` to pinned memory once `event` completes, with a single host synchronization."""
        with self._use_stream(self._download_stream):
            copies = [self._allocate_pinned_like(array) for array in arrays]
            # The host blocks only after enqueueing the copies, so they start as soon as `event` completes.
            self._download_stream.wait_event(event)
            for array, copy in zip(arrays, copies, strict=True):
                array.get(out=copy, blocking=False)
            self._download_stream.record().synchronize()
        return copies

    def _to_cupy(self, array: Any) -> Array:
        # With DLPack, the producer orders its own current stream before the consumer's.
        wrapped = self.xp.from_dlpack(array) if hasattr(array, "__dlpack__") else self.xp.asarray(array)
        if wrapped.device.id != self.index:
            raise InputError(f"the array is on GPU {wrapped.device.id}; move it to the engine's GPU {self.index}")
        return wrapped

    def _allocate_pinned_like(self, array: Array) -> np.ndarray:
        return np.ndarray(array.shape, array.dtype, self._pinned_pool.malloc(array.nbytes))

    def _wrap_memory(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> Array:
        """Return the array at `address`. It keeps `owner` alive."""
        memory = self.xp.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, owner, self.index)
        return self.xp.ndarray(shape, dtype, self.xp.cuda.MemoryPointer(memory, 0))

    def _synchronize_device(self) -> None:
        """Wait for a frame whose stream is unknown. No event covers every stream, and a guess could read stale data."""
        try:
            with capture_lock:
                self.xp.cuda.Device(self.index).synchronize()
        except self.xp.cuda.runtime.CUDARuntimeError as error:
            if error.status != CAPTURE_UNSUPPORTED:
                raise
            raise BackendError(
                "stream=None makes the engine synchronize the device for this GPU frame, which has invalidated another "
                "thread's CUDA graph capture; pass the stream that fills the frame as stream="
            ) from error

    def _get_free_bytes(self) -> int:
        with self.use_compute_stream():
            return int(self.xp.cuda.runtime.memGetInfo()[0])

    @contextlib.contextmanager
    def _use_stream(self, stream: Any) -> Iterator[None]:
        with self.xp.cuda.Device(self.index), relax_capture_mode(), stream:
            yield


Device = HostDevice | CudaDevice


class PtxKernel:
    """A kernel's PTX, loaded on the current device. Keep it alive for as long as a stream or a CUDA graph uses it."""

    def __init__(self, ptx: str, entry: str, grid: Sequence[int], threads: int, shared_bytes: int) -> None:
        module = import_optional("cupy").cuda.Module()
        module.load(ptx.encode())
        self._function = module.get_function(entry)
        self._grid, self._block, self._shared_bytes = tuple(grid), (threads, 1, 1), shared_bytes

    def launch(self, addresses: Iterable[int], stream: Any) -> None:
        """Enqueue the kernel on CuPy's `stream`, with the tensors' `addresses` as its arguments."""
        self._function(self._grid, self._block, tuple(map(np.uint64, addresses)), self._shared_bytes, stream)


class HostTransfer:
    """The transfers for a frame in host memory, whose result is returned in host memory."""

    def __init__(self, device: Device, frame: Any, out: Any) -> None:
        self._device, self._out = device, out
        self.frame = stack_views(np, frame, np.asarray)

    def upload_frame(self) -> Array:
        """Return the frame in the engine's memory. On a GPU, the upload stream fills it."""
        return self._device.upload(self.frame.astype(self.frame.dtype.newbyteorder("="), copy=False))

    def allocate_result(self, shape: tuple[int, ...]) -> Array:
        """Return an uninitialized array of `shape` in the engine's memory."""
        dtype = self.frame.dtype.newbyteorder("=")
        if self._out is not None:
            if not (isinstance(self._out, np.ndarray) and self._out.flags.writeable):
                raise InputError(f"`out` is {type(self._out).__name__}; a host frame needs a writable NumPy array")
            _check_out_array(self._out, shape, dtype)
        with self._device.use_compute_stream():
            return self._device.xp.empty(shape, dtype)

    def collect_outputs(self, event: Any, overflow_flag: Array, result: Array, maps: list[Array]) -> list[Array]:
        """Wait for `event`, check `overflow_flag`, and return `result` and `maps` in the caller's memory."""
        overflow_flag, result, *maps = self._device.download_all([overflow_flag, result, *maps], event)
        _check_overflow(overflow_flag)
        if self._out is None:
            return [result, *maps]
        self._out[...] = result
        return [self._out, *maps]


class DeviceTransfer:
    """The counterpart of `HostTransfer` for a frame in GPU memory, which is read without a copy."""

    def __init__(self, device: Device, frame: Any, out: Any, stream: Any) -> None:
        self._device, self._out, self._stream = device, out, stream
        # Wrap the views first: making the upload stream current would hide the caller's current stream.
        wrapped = {id(view): device.wrap_array(view, stream) for view in flatten_views(frame) if is_on_gpu(view)}
        with device.use_upload_stream():
            self.frame = stack_views(device.xp, frame, lambda view: device.xp.asarray(wrapped.get(id(view), view)))

    def upload_frame(self) -> Array:
        return self.frame

    def allocate_result(self, shape: tuple[int, ...]) -> Array:
        if self._out is None:
            return self._device.allocate_result(shape, self.frame.dtype)
        if not is_on_gpu(self._out):
            raise InputError(f"`out` is {type(self._out).__name__} in host memory; a GPU frame needs a GPU array")
        result = self._device.wrap_array(self._out, self._stream)
        _check_out_array(result, shape, self.frame.dtype)
        return result

    def collect_outputs(self, event: Any, overflow_flag: Array, result: Array, maps: list[Array]) -> list[Array]:
        _check_overflow(*self._device.download_all([overflow_flag], event))
        return [result if self._out is None else self._out, *map(self._copy_to_result, maps)]

    def _copy_to_result(self, array: Array) -> Array:
        result = self._device.allocate_result(array.shape, array.dtype)
        with self._device.use_compute_stream():
            result[...] = array
        self._device.synchronize()
        return result


def create_transfer(device: Device, frame: Any, out: Any, stream: Any) -> HostTransfer | DeviceTransfer:
    if any(map(is_on_gpu, flatten_views(frame))):
        return DeviceTransfer(device, frame, out, stream)
    return HostTransfer(device, frame, out)


def copy_frame(device: Device, frame: Any, stream: Any = None) -> Any:
    """Deep-copy `frame`, keeping its nested lists and None entries, so that an invalid copy raises the usual error."""
    if isinstance(frame, list | tuple):
        return [copy_frame(device, view, stream) for view in frame]
    if frame is None:
        return None
    return device.copy_array(frame, stream) if is_on_gpu(frame) else np.array(frame)


def _check_out_array(out: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if (out.shape, out.dtype) != (shape, dtype):
        raise InputError(f"`out` is {out.dtype} {out.shape}; expected {dtype} {shape}")


def _check_overflow(overflow_flag: np.ndarray) -> None:
    if overflow_flag[0]:
        raise BackendError("the network overflowed on this frame; build the engine with --precision fp32")
