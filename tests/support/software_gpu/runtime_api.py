"""The functions of CUDA's runtime that CuPy calls: devices, memory, streams, events and graphs.

Each has its C name, and its annotations are its C signature. It raises `CudaError` where C returns a status.
"""

import ctypes
from ctypes import POINTER, c_float, c_int, c_size_t

from tests.support.software_gpu.errors import CudaError, Status
from tests.support.software_gpu.machine import DEFAULT_STREAM_HANDLES, DEVICE_COUNT, Copy, gpu
from tests.support.software_gpu.streams import Capture, Event, Stream

Address = Handle = c_size_t
IntOut, HandleOut = POINTER(c_int), POINTER(c_size_t)

CUDA_VERSION = 13000
MEMORY_BYTES = 2**35
PLACEHOLDER_MS = 1.0  # the result of every elapsed time query
NON_BLOCKING = 1  # cudaStreamNonBlocking
MEMORY_TYPES = {"pinned": 1, "device": 2, "managed": 3}  # cudaMemoryType
ATTRIBUTES = {  # cudaDeviceAttr, with the values of a Jetson AGX Orin
    1: 1024,  # threads per block
    2: 1024,  # maximum block size in x, y and z
    3: 1024,
    4: 64,
    5: 2**31 - 1,  # maximum grid size in x, y and z
    6: 65535,
    7: 65535,
    8: 48 * 1024,  # shared memory bytes per block
    10: 32,  # warp size
    16: 16,  # SMs
    39: 1536,  # threads per SM
    75: 8,  # compute capability
    76: 7,
    83: 1,  # managed memory
    88: 0,  # kernels cannot read pageable memory
    115: 0,  # no stream-ordered allocator
}


class PointerAttributes(ctypes.Structure):
    _fields_ = (("type", c_int), ("device", c_int), ("device_pointer", Address), ("host_pointer", Address))


# Devices


def cudaGetDeviceCount(count: IntOut):
    if not gpu.is_enabled:
        raise CudaError(Status.NoDevice, "no CUDA-capable device is detected")
    count[0] = DEVICE_COUNT


def cudaGetDevice(device: IntOut):
    device[0] = gpu.current.device


def cudaSetDevice(device: c_int):
    if device not in range(DEVICE_COUNT):
        raise CudaError(Status.InvalidDevice, f"device index must be below {DEVICE_COUNT}, got {device}")
    gpu.current.device = device


def cudaDeviceGetAttribute(value: IntOut, attribute: c_int, device: c_int):
    value[0] = ATTRIBUTES[attribute]


def cudaDeviceCanAccessPeer(can_access: IntOut, device: c_int, peer: c_int):
    can_access[0] = False


def cudaDriverGetVersion(version: IntOut):
    version[0] = CUDA_VERSION


cudaRuntimeGetVersion = getLocalRuntimeVersion = cudaDriverGetVersion


def cudaGetLastError():
    """Do nothing: each error is returned once, by the call that causes it."""


def cudaDeviceSynchronize():
    for stream in gpu.list_streams(gpu.current.device):
        if stream.capture:
            stream.capture.reject_call("synchronizing the device")
    gpu.run_pending_work(gpu.current.device)


# Memory


def _allocate_memory(size, kind):
    gpu.check_unsafe_call("allocating memory")
    return gpu.memory.allocate(size, kind, gpu.current.device)


def cudaMalloc(address: HandleOut, size: c_size_t):
    address[0] = _allocate_memory(size, "device")


def cudaMallocManaged(address: HandleOut, size: c_size_t, flags: c_int):
    address[0] = _allocate_memory(size, "managed")


def cudaHostAlloc(address: HandleOut, size: c_size_t, flags: c_int):
    address[0] = _allocate_memory(size, "pinned")


def cudaFree(address: Address):
    """Synchronize the device before freeing `address`, as a driver does."""
    if address:
        gpu.check_unsafe_call("freeing memory")
        allocation = gpu.memory.find_allocation(address)
        gpu.run_pending_work(allocation and allocation.device)
        gpu.memory.free(address)


cudaFreeHost = cudaFree


def cudaMemGetInfo(free: HandleOut, total: HandleOut):
    used_bytes = sum(item.size for item in gpu.list_allocations("device") if item.device == gpu.current.device)
    free[0] = MEMORY_BYTES - used_bytes
    total[0] = MEMORY_BYTES


def cudaPointerGetAttributes(attributes: POINTER(PointerAttributes), address: Address):
    if allocation := gpu.memory.find_allocation(address):
        host_pointer = 0 if allocation.kind == "device" else address
        attributes[0] = PointerAttributes(MEMORY_TYPES[allocation.kind], allocation.device, address, host_pointer)
    else:
        attributes[0] = PointerAttributes(type=0, device=-2, host_pointer=address)


def cudaMemsetAsync(address: Address, value: c_int, size: c_size_t, stream: Handle):
    gpu.enqueue(stream, lambda: gpu.memory.get_view(address, size).fill(value & 0xFF))


def cudaMemset(address: Address, value: c_int, size: c_size_t):
    cudaMemsetAsync(address, value, size, 0)


def _get_memory_kind(address):
    allocation = gpu.memory.find_allocation(address)
    return allocation.kind if allocation else "pageable"


def cudaMemcpyAsync(target: Address, source: Address, size: c_size_t, direction: c_int, stream: Handle):
    """Enqueue the copy on `stream`. Pageable memory is read or written before the call returns."""
    copy = Copy(size, _get_memory_kind(source), _get_memory_kind(target), stream)
    gpu.copies.append(copy)
    staged = ctypes.string_at(source, size) if copy.source == "pageable" else None

    def copy_bytes():
        for address, kind in ((source, copy.source), (target, copy.target)):
            if kind != "pageable":
                gpu.memory.get_view(address, size)  # checks the bounds
        ctypes.memmove(target, source if staged is None else staged, size)

    gpu.enqueue(stream, copy_bytes)
    if copy.target == "pageable":
        cudaStreamSynchronize(stream)


def cudaMemcpy(target: Address, source: Address, size: c_size_t, direction: c_int):
    cudaMemcpyAsync(target, source, size, direction, 0)
    if (_get_memory_kind(source), _get_memory_kind(target)) != ("device", "device"):
        cudaStreamSynchronize(0)


# Streams and events


def cudaStreamCreateWithFlags(stream: HandleOut, flags: c_int):
    stream[0] = gpu.create_handle(Stream(gpu.current.device, is_blocking=not flags & NON_BLOCKING))


def cudaStreamCreateWithPriority(stream: HandleOut, flags: c_int, priority: c_int):
    cudaStreamCreateWithFlags(stream, flags)


def cudaStreamGetFlags(stream: Handle, flags: IntOut):
    flags[0] = 0 if stream in DEFAULT_STREAM_HANDLES or gpu[stream].is_blocking else NON_BLOCKING


def cudaStreamGetDevice(stream: Handle, device: IntOut):
    device[0] = gpu.get_stream(stream).device


def cudaStreamDestroy(stream: Handle):
    """Run the pending work of `stream`, then destroy it."""
    gpu.wait_for_fence(gpu[stream].create_fence())
    del gpu[stream]


def cudaStreamSynchronize(stream: Handle):
    if capture := gpu.get_stream(stream).capture:
        capture.reject_call("synchronizing the capturing stream")
    gpu.check_unsafe_call("synchronizing a stream")
    gpu.wait_for_fence(gpu.prepare_stream(stream).create_fence())


def cudaStreamQuery(stream: Handle):
    if gpu.get_stream(stream).pending:
        raise CudaError(Status.NotReady, "the stream has pending work")


def cudaEventCreateWithFlags(event: HandleOut, flags: c_int):
    event[0] = gpu.create_handle(Event(gpu.current.device))


def cudaEventCreate(event: HandleOut):
    cudaEventCreateWithFlags(event, 0)


def cudaEventDestroy(event: Handle):
    del gpu[event]


def cudaEventRecord(event: Handle, stream: Handle):
    if gpu[event].device != gpu.get_stream(stream).device:
        raise CudaError(Status.InvalidResourceHandle, "the event and the stream are on different devices")
    if gpu.get_stream(stream).capture:
        raise CudaError(Status.NotSupported, "the software GPU captures one stream, without events")
    gpu[event].fence = gpu.prepare_stream(stream).create_fence()


def cudaEventQuery(event: Handle):
    if gpu[event].fence and not gpu[event].fence.is_reached:
        raise CudaError(Status.NotReady, "the event is pending")


def cudaEventSynchronize(event: Handle):
    gpu.check_unsafe_call("synchronizing an event")
    if gpu[event].fence:
        gpu.wait_for_fence(gpu[event].fence)


def cudaEventElapsedTime(milliseconds: POINTER(c_float), start: Handle, end: Handle):
    cudaEventQuery(start)
    cudaEventQuery(end)
    milliseconds[0] = PLACEHOLDER_MS


def cudaStreamWaitEvent(stream: Handle, event: Handle, flags: c_int):
    if capture := gpu.get_stream(stream).capture:
        capture.reject_call("waiting for work outside the graph", Status.StreamCaptureIsolation)
    if gpu[event].fence:
        gpu.enqueue(stream, gpu[event].fence)


# Graphs


def cudaStreamBeginCapture(stream: Handle, mode: c_int):
    if stream in DEFAULT_STREAM_HANDLES or gpu[stream].capture:
        raise CudaError(Status.StreamCaptureUnsupported, "cannot capture the default stream or a capturing stream")
    gpu[stream].capture = Capture(mode)


def cudaStreamIsCapturing(stream: Handle, status: IntOut):
    none, active, invalidated = range(3)
    capture = gpu.get_stream(stream).capture
    status[0] = none if capture is None else invalidated if capture.invalidated_by else active


def cudaStreamEndCapture(stream: Handle, graph: HandleOut):
    """End the capture on `stream`, even if the capture is invalid."""
    capture = gpu[stream].capture
    if capture is None:
        raise CudaError(Status.InvalidValue, "the stream is not being captured")
    gpu[stream].capture = None
    capture.check_valid()
    graph[0] = gpu.create_handle(capture.work)


def cudaGraphInstantiate(executable: HandleOut, graph: Handle):
    executable[0] = gpu.create_handle(gpu[graph])


cudaGraphInstantiateWithFlags = cudaGraphInstantiate


def cudaGraphLaunch(executable: Handle, stream: Handle):
    for work in gpu[executable]:
        gpu.enqueue(stream, work)


def cudaGraphDestroy(graph: Handle):
    del gpu[graph]


cudaGraphExecDestroy = cudaGraphDestroy
