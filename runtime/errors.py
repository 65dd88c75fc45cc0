"""Errors that a user can fix. Each message states the cause and the fix."""


class LftrtError(Exception):
    tag: object = None  # of the frame that caused the error, in a tagged stream


class InputError(LftrtError, ValueError):
    """An invalid frame, file, checkpoint or option."""


class BundleError(LftrtError):
    """A bundle that is missing, corrupt, or built for another machine."""


class BackendError(LftrtError):
    """A backend that is not installed, or cannot build or run on this machine."""


class StreamTimeoutError(LftrtError, TimeoutError):
    """A stream whose next result did not arrive in time. The stream stays usable."""


class ParityError(LftrtError):
    """An engine whose output differs from PyTorch's by more than the tolerance."""
