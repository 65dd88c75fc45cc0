"""CUDA driver API queries. Import only the standard library: `make` runs this file before it installs anything."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass

MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76  # CUdevice_attribute
CAPTURE_MODE_RELAXED = 2  # CUstreamCaptureMode


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 87 for sm_87
    multiprocessors: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability}, {self.multiprocessors} multiprocessors)"


def get_cuda_version() -> int | None:
    """Return the newest major CUDA version that the driver supports, or None without a working GPU."""
    version = ctypes.c_int()
    if (driver := _initialize_driver()) is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000


def find_gpu(index: int = 0) -> Gpu | None:
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if (driver := _initialize_driver()) is None or driver.cuDeviceGet(ctypes.byref(device), index):
        return None
    driver.cuDeviceGetName(name, len(name), device)

    def get_attribute(attribute: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        return value.value

    capability = 10 * get_attribute(CAPABILITY_MAJOR) + get_attribute(CAPABILITY_MINOR)
    return Gpu(name.value.decode(), capability, get_attribute(MULTIPROCESSOR_COUNT))


@contextlib.contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Let this thread allocate memory and synchronize its own streams while another thread captures a CUDA graph.

    Otherwise those calls invalidate any capture in global mode, which is PyTorch's default. CuPy has no such function.
    """
    exchange_mode = _load_driver().cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(CAPTURE_MODE_RELAXED)
    exchange_mode(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange_mode(ctypes.byref(mode))


def _initialize_driver() -> ctypes.CDLL | None:
    try:
        driver = _load_driver()
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


@functools.cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


if __name__ == "__main__":
    print(get_cuda_version() or "")
