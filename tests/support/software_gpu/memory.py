"""Device, managed and pinned memory. All of it is host memory, so a device pointer is a host address."""

import ctypes
import itertools
import mmap
from dataclasses import dataclass, field

import numpy as np

from tests.support.software_gpu.errors import CudaError, Status

POISON = 0xFF  # NaN in every float type
GUARD_BYTES = 2**20  # unused bytes after each allocation, so that an overrun does not land in the next


@dataclass(frozen=True)
class Allocation:
    address: int
    size: int
    kind: str  # "device", "managed" or "pinned"
    device: int
    pages: mmap.mmap = field(repr=False)

    def is_accessible_from(self, device):
        return self.kind != "device" or self.device == device


class Memory:
    def __init__(self):
        self._allocations = {}

    def list_allocations(self, kind=None):
        return [allocation for allocation in list(self._allocations.values()) if kind in (None, allocation.kind)]

    def allocate(self, size, kind, device):
        pages = mmap.mmap(-1, size + GUARD_BYTES, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        ctypes.memset(address, POISON, size)
        self._allocations[address] = Allocation(address, size, kind, device, pages)
        return address

    def free(self, address):
        if self._allocations.pop(address, None) is None:
            raise CudaError(Status.InvalidValue, f"{address:#x} is not the start of an allocation")

    def find_allocation(self, address):
        """Return the allocation that contains `address`, or None for pageable host memory."""
        if address in self._allocations:
            return self._allocations[address]
        return next((item for item in self.list_allocations() if 0 <= address - item.address < item.size), None)

    def find_reachable(self, pointer):
        """Return the allocations of `pointer` and of any pointer table at it, as in `cupy.concatenate`."""
        allocation = self.find_allocation(pointer)
        if allocation is None:
            return []
        addresses = range(pointer, allocation.address + allocation.size - 7, 8)
        entries = (self.find_allocation(ctypes.c_size_t.from_address(address).value) for address in addresses)
        return [allocation, *itertools.takewhile(bool, entries)]

    def get_view(self, address, shape, dtype=np.uint8):
        """Return a NumPy view of the memory at `address`, without synchronizing any stream."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        allocation = self.find_allocation(address)
        if allocation is None or address + size > allocation.address + allocation.size:
            raise CudaError(Status.IllegalAddress, f"{size} bytes at {address:#x} are not inside an allocation")
        return np.ndarray(shape, dtype, allocation.pages, address - allocation.address)
