"""The functions of CUDA's driver that CuPy, `runtime/gpu.py` and the native plugin library call.

They follow the conventions of `runtime_api.py`.
"""

import ctypes
import math
from ctypes import c_char_p, c_int, c_size_t, c_uint
from dataclasses import dataclass

from tests.support.software_gpu import runtime_api
from tests.support.software_gpu.errors import CudaError, Status
from tests.support.software_gpu.machine import DEVICE_COUNT, Launch, gpu
from tests.support.software_gpu.ptx.kernel import Kernel, load_kernel
from tests.support.software_gpu.runtime_api import Address, Handle, HandleOut, IntOut

DEVICE_NAME = b"software GPU"
FIRST_CONTEXT = 0x100
MAX_THREADS, MAX_GRID, MAX_SHARED_BYTES = 1024, (2**31 - 1, 65535, 65535), 48 * 1024


@dataclass(frozen=True)
class Function:
    kernel: Kernel
    device: int | None  # None for a CUkernel, which runs on every device


def cuInit(flags: c_int):
    runtime_api.cudaGetDeviceCount([0])


cuDriverGetVersion = runtime_api.cudaDriverGetVersion
cuDeviceGetCount = runtime_api.cudaGetDeviceCount
cuDeviceGetAttribute = runtime_api.cudaDeviceGetAttribute
cuCtxGetDevice = runtime_api.cudaGetDevice


def cuDeviceGet(device: IntOut, index: c_int):
    if index not in range(DEVICE_COUNT):
        raise CudaError(Status.InvalidDevice, f"device index must be below {DEVICE_COUNT}, got {index}")
    device[0] = index


def cuDeviceGetName(name: Address, size: c_int, device: c_int):
    ctypes.memmove(name, DEVICE_NAME + b"\0", min(size, len(DEVICE_NAME) + 1))


def cuCtxGetCurrent(context: HandleOut):
    context[0] = FIRST_CONTEXT + gpu.current.device


def cuThreadExchangeStreamCaptureMode(mode: IntOut):
    mode[0], gpu.current.capture_mode = gpu.current.capture_mode, mode[0]


# CuPy links PTX into machine code before it loads it. Here PTX is the machine code, so linking is a no-op.


def cuLinkCreate(option_count: c_uint, options: Address, values: Address, link: HandleOut):
    link[0] = gpu.create_handle([])


def cuLinkAddData(link: Handle, input_type: c_int, data: Address, size: c_size_t):
    gpu[link].append(ctypes.create_string_buffer(ctypes.string_at(data, size)))


def cuLinkComplete(link: Handle, image: HandleOut, size: HandleOut):
    (ptx,) = gpu[link]
    image[0] = ctypes.addressof(ptx)
    size[0] = len(ptx)


def cuLinkDestroy(link: Handle):
    del gpu[link]


def cuModuleLoadData(module: HandleOut, image: c_char_p):
    if b".version" not in image:
        raise CudaError(Status.InvalidPtx, "the software GPU runs only PTX, and `image` has no .version directive")
    module[0] = gpu.create_handle(image.decode())


def cuModuleUnload(module: Handle):
    del gpu[module]


def cuModuleGetFunction(function: HandleOut, module: Handle, name: c_char_p):
    function[0] = gpu.create_handle(Function(load_kernel(gpu[module], name.decode()), gpu.current.device))


def cuLibraryLoadData(library: HandleOut, image: c_char_p):
    cuModuleLoadData(library, image)


def cuLibraryGetKernel(kernel: HandleOut, library: Handle, name: c_char_p):
    kernel[0] = gpu.create_handle(Function(load_kernel(gpu[library], name.decode()), device=None))


def cuKernelGetFunction(function: HandleOut, kernel: Handle):
    function[0] = gpu.create_handle(Function(gpu[kernel].kernel, gpu.current.device))


def cuFuncGetAttribute(value: IntOut, attribute: c_int, function: Handle):
    value[0] = {0: MAX_THREADS, 1: gpu[function].kernel.static_shared_bytes, 8: MAX_SHARED_BYTES}[attribute]


def cuLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared_bytes: c_uint,
    stream: Handle,
    arguments: HandleOut,
):
    kernel, device = gpu[function].kernel, gpu.current.device
    launch = Launch(kernel.name, (grid_x, grid_y, grid_z), (block_x, block_y, block_z), stream)
    if gpu[function].device not in (None, device) or gpu.get_stream(stream).device != device:
        raise CudaError(Status.InvalidResourceHandle, f"{kernel.name} or its stream is not on device {device}")
    _check_launch_config(launch, kernel, shared_bytes)
    values = [ctypes.string_at(arguments[index], size) for index, size in enumerate(kernel.parameter_sizes)]
    parameters = kernel.pack_parameters(values)

    def run_kernel():
        # A kernel may access only the allocations that its arguments point into.
        pointers = kernel.find_possible_pointers(parameters)
        reachable = [item for pointer in pointers for item in gpu.memory.find_reachable(pointer)]
        buffers = {(item.address, item.size) for item in reachable if item.is_accessible_from(device)}
        kernel.run(launch.grid, launch.block, shared_bytes, parameters, sorted(buffers))

    gpu.enqueue(stream, run_kernel)
    gpu.launches.append(launch)


def _check_launch_config(launch, kernel, shared_bytes):
    threads = math.prod(launch.block)
    grid_fits = all(1 <= size <= limit for size, limit in zip(launch.grid, MAX_GRID, strict=True))
    block_fits = 1 <= threads <= MAX_THREADS and kernel.required_threads in (None, threads)
    if not (grid_fits and block_fits and kernel.static_shared_bytes + shared_bytes <= MAX_SHARED_BYTES):
        raise CudaError(Status.InvalidValue, f"cannot run {launch} with {shared_bytes} shared bytes")
