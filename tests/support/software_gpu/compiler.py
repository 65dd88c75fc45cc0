"""Compiles C to shared libraries, with a cache on disk. It needs GCC 12 or later, for `_Float16`."""

import ctypes
import functools
import hashlib
import platform
import subprocess
import tempfile
from pathlib import Path

CACHE_DIRECTORY = Path.home() / ".cache/lftrt/software_gpu"
HEADER_DIRECTORY = Path(__file__).parent / "ptx"
# In PTX, integers wrap on overflow, and only `fma` fuses a multiplication with an addition.
ARITHMETIC_FLAGS = ["-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
# A loop over 32 lanes is fastest as vector code, and slowest as a call to memset.
OPTIMIZATION_FLAGS = ["-O2", "-march=native", "-ftree-vectorize", "-fno-tree-loop-distribute-patterns"]
FLAGS = ["-shared", "-fPIC", *ARITHMETIC_FLAGS, *OPTIMIZATION_FLAGS]


@functools.cache
def compile_and_load(source):
    key = repr((source, FLAGS, _read_headers(), platform.node()))  # -march=native depends on the host
    library = CACHE_DIRECTORY / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        # Other processes may compile the same source concurrently.
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            temporary_path = Path(directory, library.name)
            command = ["gcc", *FLAGS, "-I", HEADER_DIRECTORY, "-xc", "-", "-o", temporary_path, "-lm"]
            subprocess.run(command, input=source, text=True, check=True)
            temporary_path.replace(library)
    return ctypes.CDLL(library)


@functools.cache
def _read_headers():
    return [path.read_text() for path in sorted(HEADER_DIRECTORY.glob("*.h"))]
