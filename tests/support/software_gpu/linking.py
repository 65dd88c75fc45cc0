"""Redirects calls of CUDA's functions to those of `runtime_api.py` and `driver_api.py`.

They are exported from a C library. From 14.3, CuPy reads each CUDA function's address from a table in `cuda.bindings`
at import, so those tables are rewritten first. `runtime/gpu.py` gets the library when it loads libcuda.so.1.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from unittest import mock

from tests.support.software_gpu import driver_api, runtime_api
from tests.support.software_gpu.compiler import CACHE_DIRECTORY, compile_and_load
from tests.support.software_gpu.errors import CudaError, Status
from tests.support.software_gpu.machine import Call, gpu

# CuPy frees memory after interpreter shutdown, when a call into Python would crash. So each function is a C trampoline,
# which forwards its arguments until its pointer is cleared. No function here has over ten, and all are integers.
TRAMPOLINE = """
long (*python_{name})(long, long, long, long, long, long, long, long, long, long);
long {name}(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j) {{
    return python_{name} ? python_{name}(a, b, c, d, e, f, g, h, i, j) : 0;
}}
"""

_last_error = threading.local()
_callbacks = []  # keeps the ctypes callbacks alive


@functools.cache
def redirect_cuda_functions():
    if "cupy" in sys.modules:
        raise RuntimeError("the software GPU must be installed before CuPy is imported")
    # Force PTX: CUB's reductions and CuPy's default cache contain machine code.
    os.environ.update(CUPY_COMPILE_WITH_PTX="1", CUPY_ACCELERATORS="", CUPY_CACHE_DIR=str(CACHE_DIRECTORY / "cupy"))
    _redirect_cuda_bindings(_load_library())


def get_library_path():
    return _load_library()._name


def patch_libcuda():
    """Return a patch that redirects libcuda.so.1 in `ctypes` only. NVRTC would call a driver's private functions."""
    open_library = ctypes.CDLL.__init__

    def open_redirected(self, name, *arguments, **options):
        open_library(self, get_library_path() if name == "libcuda.so.1" else name, *arguments, **options)

    return mock.patch.object(ctypes.CDLL, "__init__", open_redirected)


@functools.cache
def _load_library():
    functions = _create_error_functions() | {
        name: _create_callback(name, function)
        for name, function in (vars(runtime_api) | vars(driver_api)).items()
        if name.startswith(("cu", "getLocal"))
    }
    library = compile_and_load("".join(TRAMPOLINE.format(name=name) for name in functions))
    for name, function in functions.items():
        pointer = c_void_p.in_dll(library, f"python_{name}")
        pointer.value = _retain_callback(function)
        atexit.register(setattr, pointer, "value", None)
    return library


def _redirect_cuda_bindings(library):
    from cuda.bindings import cydriver, cyruntime

    set_pointer = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_void_p)(("PyCapsule_SetPointer", ctypes.pythonapi))
    for name, capsule in (cyruntime.__pyx_capi__ | cydriver.__pyx_capi__).items():
        set_pointer(capsule, _retain_callback(getattr(library, name, None) or _create_unsupported_callback(name)))


def _retain_callback(function):
    _callbacks.append(function)
    return ctypes.cast(function, c_void_p).value


def _create_unsupported_callback(name):
    def raise_unsupported():
        raise CudaError(Status.NotSupported, f"the software GPU does not implement {name}")

    return _create_callback(name, raise_unsupported)


def _create_callback(name, function):
    def call_function(*arguments):
        with gpu.lock:
            try:
                function(*arguments)
            except CudaError as error:
                _last_error.text = str(error).encode()
                return error.status
            except Exception:  # an exception cannot pass through C
                _last_error.text = traceback.format_exc().encode()
                return Status.Unknown
            finally:
                gpu.calls.append(Call(name, gpu.current.device, threading.current_thread().name))
        return 0

    return ctypes.CFUNCTYPE(c_int, *function.__annotations__.values())(call_function)


def _create_error_functions():
    """Return the error string functions. The runtime's return the string; the driver's write it through a pointer."""
    names = {status: f"cudaError{status.name}".encode() for status in Status}

    def get_name(status):
        return ctypes.cast(c_char_p(names[status]), c_void_p).value

    def get_message(status):
        return ctypes.cast(c_char_p(_last_error.text), c_void_p).value

    def create_driver_callback(get_text):
        def write_text(status, text):
            text[0] = get_text(status)
            return 0

        return ctypes.CFUNCTYPE(c_int, c_int, POINTER(c_size_t))(write_text)

    runtime_callback = ctypes.CFUNCTYPE(c_size_t, c_int)
    return {
        "cudaGetErrorName": runtime_callback(get_name),
        "cudaGetErrorString": runtime_callback(get_message),
        "cuGetErrorName": create_driver_callback(get_name),
        "cuGetErrorString": create_driver_callback(get_message),
    }
