"""NumPy .npy files."""

from pathlib import Path
from typing import IO

import numpy as np

from ...image import check_size
from ..atomic_write import OutputFile
from ..axes import convert_array
from ..common import LayoutHints, ReadResult


def read_array(path: Path, hints: LayoutHints) -> ReadResult:
    with path.open("rb") as file:
        check_size(read_shape(file), path)
    return convert_array(np.load(path), path, hints)


def write_array(file: OutputFile, lightfield: np.ndarray) -> None:
    np.save(file, lightfield)


def read_shape(file: IO[bytes]) -> tuple[int, ...]:
    """Read the array's shape from the header of `file`."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)[0]
    return np.lib.format.read_array_header_2_0(file)[0]
