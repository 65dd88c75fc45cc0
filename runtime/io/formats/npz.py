"""NumPy .npz archives."""

import zipfile
from pathlib import Path

import numpy as np

from ..atomic_write import OutputFile
from ..axes import convert_array
from ..common import LayoutHints, ReadResult
from .npy import read_shape
from .variables import select_variable


def read_array(path: Path, hints: LayoutHints) -> ReadResult:
    with zipfile.ZipFile(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist() if member.endswith(".npy")}
        name = select_variable(path, {name: read_shape(archive.open(member)) for name, member in members.items()})
        return convert_array(np.lib.format.read_array(archive.open(members[name])), path, hints, name)


def write_array(file: OutputFile, lightfield: np.ndarray) -> None:
    np.savez(file, LF=lightfield)
