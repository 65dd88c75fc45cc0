"""MATLAB files. Version 7.3 is HDF5, with the axes reversed."""

from pathlib import Path

import h5py
import numpy as np
import scipy.io

from ..atomic_write import OutputFile
from ..axes import convert_array
from ..common import LayoutHints, ReadResult
from .variables import DEFAULT_VARIABLE, select_variable


def read_array(path: Path, hints: LayoutHints) -> ReadResult:
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            shapes = {name: item.shape for name, item in file.items() if isinstance(item, h5py.Dataset)}
            name = select_variable(path, shapes)
            return convert_array(np.asarray(file[name]).T, path, hints, name)
    name = select_variable(path, {name: shape for name, shape, _ in scipy.io.whosmat(path)})
    return convert_array(scipy.io.loadmat(path, variable_names=[name], mat_dtype=True)[name], path, hints, name)


def write_array(file: OutputFile, lightfield: np.ndarray) -> None:
    scipy.io.savemat(file, {DEFAULT_VARIABLE: lightfield})
