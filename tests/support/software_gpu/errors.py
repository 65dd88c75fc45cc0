"""The errors of the emulated CUDA functions."""

import enum


class Status(enum.IntEnum):
    """CUDA's error codes, which are the same in the runtime and driver APIs."""

    InvalidValue = 1
    NoDevice = 100
    InvalidDevice = 101
    InvalidPtx = 218
    InvalidResourceHandle = 400
    NotReady = 600
    IllegalAddress = 700
    NotSupported = 801
    StreamCaptureUnsupported = 900
    StreamCaptureInvalidated = 901
    StreamCaptureIsolation = 905
    StreamCaptureImplicit = 906
    Unknown = 999


class CudaError(Exception):
    """The C function returns `status`, and CuPy raises an exception with `message`."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status
