"""Loads `torch.save` files without executing any code that they reference."""

import argparse
import collections
import io
import pathlib
import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

NEW_PROTOCOL_HEADERS = (b"\x80\x03", b"\x80\x04", b"\x80\x05")  # PyTorch's weights-only loader cannot read these
# The header of the format from before PyTorch 1.6, which that loader has rejected since 2.16.
LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
STORAGE_HEADER_BYTES = 8  # the element count that precedes each storage
STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "UntypedStorage": torch.uint8,
}


class UnreadablePickleError(Exception):
    """The caller prefixes the message with the file's path."""


def load_torch_file(content: bytes) -> object:
    """Return the object saved in `content`. Instances of other classes than tensors and containers are inert stubs."""
    if content.startswith(LEGACY_HEADER):
        return _load_legacy_format(content)
    if content.startswith(NEW_PROTOCOL_HEADERS):
        raise UnreadablePickleError("is a bare pickle of protocol 3 to 5; save it again with torch.save's defaults")
    with zipfile.ZipFile(io.BytesIO(content)) as archive, torch.serialization.safe_globals(_list_safe_globals()):
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        is_new_protocol = archive.open(name).read(2) in NEW_PROTOCOL_HEADERS
        if is_new_protocol or torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content)):
            return _load_archive(archive, prefix=name.removesuffix("data.pkl"))
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _load_archive(archive: zipfile.ZipFile, prefix: str) -> object:
    def load_storage(dtype: torch.dtype, key: str, count: int) -> Tensor:
        member = archive.getinfo(f"{prefix}data/{key}")
        if member.compress_type != zipfile.ZIP_STORED:  # so that the file's size bounds the storage's
            raise UnreadablePickleError("was compressed after it was saved; pass the file that torch.save wrote")
        data = bytearray(archive.read(member))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)

    return _TensorUnpickler(archive.open(f"{prefix}data.pkl"), load_storage).load()


def _load_legacy_format(content: bytes) -> object:
    """Parse `content`: five pickles (the fourth is the saved object, the fifth the storage keys), then the storages."""
    file = io.BytesIO(content)
    storages: dict[str, Tensor] = {}
    remaining_bytes = len(content)

    def load_storage(dtype: torch.dtype, key: str, count: int) -> Tensor:
        nonlocal remaining_bytes
        if key not in storages:
            if (remaining_bytes := remaining_bytes - count * dtype.itemsize) < 0:
                raise EOFError
            storages[key] = torch.empty(count, dtype=dtype)
        return storages[key]

    *_, saved, keys = (_TensorUnpickler(file, load_storage).load() for _ in range(5))
    if sorted(keys) != sorted(storages):
        raise EOFError
    for key in keys:
        file.seek(STORAGE_HEADER_BYTES, io.SEEK_CUR)
        if file.readinto(storages[key].view(torch.uint8).numpy()) < storages[key].nbytes:
            raise EOFError
    return saved


class _TensorUnpickler(pickle.Unpickler):
    """Builds dictionaries and tensors, and replaces every other global with `_InertObject`."""

    def __init__(self, file: IO[bytes], load_storage: Callable[[torch.dtype, str, int], Tensor]) -> None:
        super().__init__(file, encoding="latin1")  # for Python 2 strings
        self._load_storage = load_storage

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.storage") and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        constructors = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda x, offset, size, stride, *_: x.as_strided(size, stride, offset),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
        }
        return constructors.get(f"{module}.{name}", _InertObject)

    def persistent_load(self, reference: Any) -> Tensor:
        _, dtype, key, _device, count, *_ = reference
        return self._load_storage(dtype, key, count)


class _InertObject(dict[object, object]):
    """Stands in for any class or function, such as a configuration node. It keeps only the items and attributes."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: object) -> "_InertObject":
        return self

    def __setstate__(self, state: object) -> None:
        self["__dict__"] = state

    def extend(self, items: object) -> None:
        pass


def _list_safe_globals() -> list[Any]:
    """Return the types that training scripts save beside the weights. NumPy 1 had its functions in `numpy.core`."""
    functions = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    renamed = [(function, f"numpy.core.multiarray.{function.__name__}") for function in functions]  # type: ignore[union-attr]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLefdU"]
    return [argparse.Namespace, pathlib.PosixPath, np.dtype, np.ndarray, *functions, *renamed, *dtypes]
