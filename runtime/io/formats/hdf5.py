"""HDF5: a light field as one array, or a benchmark file, whose input and ground truth are transposed luma mosaics."""

import io
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from ...errors import InputError
from ...image import (
    check_lightfield,
    check_size,
    convert_to_rgb_planes,
    downsample_bicubic,
    extract_planes,
    to_float,
    upsample_bicubic,
)
from ..atomic_write import OutputFile
from ..axes import convert_array
from ..common import BenchmarkPair, Grid, LayoutHints, MosaicSpec, ReadResult, format_shape
from ..mosaic import join_views, split_mosaic, unpack_mosaic
from .variables import select_variable

# Dataset names of the input and its ground truth: in BasicLFSR, and in DistgSSR and LFAMF.
PAIR_NAMES = {"Lr_SAI_y": "Hr_SAI_y", "data": "label"}
CHROMA_NAME = "Sr_SAI_cbcr"  # in BasicLFSR; bicubically upsampled to the ground truth's size
CORNER_GRID = (2, 2)
BACK_PROJECTION_ITERATIONS = 3


def read_array(path: Path, hints: LayoutHints) -> ReadResult:
    """Read `path`. From a benchmark file, read the network's input, or the ground truth if there is no input."""
    with h5py.File(path) as file:
        name = next((name for name in (*PAIR_NAMES, *PAIR_NAMES.values()) if _has_mosaic(file, name)), None)
        if name is None:
            return _read_dataset(file, path, hints)
        pair = _read_pair(file, path, hints)
        luma = pair.input_views if pair else _unpack_views(_read_mosaic(file, name, path), file, path, hints)
        if CHROMA_NAME in file:
            chroma = split_mosaic(_read_mosaic(file, CHROMA_NAME, path), MosaicSpec("views", luma.shape[:2]), path)
            luma = _convert_to_rgb(to_float(luma), np.moveaxis(chroma, -1, 2), path)
        return ReadResult(luma, f"from the mosaic {name}", is_grid_inferred="views" not in file.attrs)


def read_pair(path: Path, hints: LayoutHints) -> BenchmarkPair | None:
    with h5py.File(path) as file:
        return _read_pair(file, path, hints)


def write_array(file: OutputFile, lightfield: np.ndarray) -> None:
    planes = extract_planes(lightfield)
    buffer = io.BytesIO()  # HDF5 cannot close a file after a failed write
    with h5py.File(buffer, "w") as root:
        root.attrs["views"] = lightfield.shape[:2]
        root["Hr_SAI_y"] = join_views(planes.pop("luma"), "views").T
        if "chroma" in planes:
            root[CHROMA_NAME] = join_views(np.moveaxis(planes.pop("chroma"), 2, -1), "views").T
    file.write(buffer.getbuffer())


def _read_dataset(file: h5py.File, path: Path, hints: LayoutHints) -> ReadResult:
    members: list[str] = []
    file.visit(members.append)
    name = select_variable(path, {name: file[name].shape for name in members if isinstance(file[name], h5py.Dataset)})
    result = convert_array(np.asarray(file[name]), path, hints, name)
    if "ycbcr" not in name.lower() or result.lightfield.ndim == 4:
        return result
    check_lightfield(result.lightfield, path)
    planes = np.moveaxis(to_float(result.lightfield), -1, 2)
    return replace(result, lightfield=_convert_to_rgb(planes[:, :, 0], planes[:, :, 1:], path))


def _read_pair(file: h5py.File, path: Path, hints: LayoutHints) -> BenchmarkPair | None:
    names = next((pair for pair in PAIR_NAMES.items() if all(_has_mosaic(file, name) for name in pair)), None)
    if names is None:
        return None
    input_mosaic, target_mosaic = (_read_mosaic(file, name, path) for name in names)
    grid = _infer_grid_from_corners(input_mosaic, target_mosaic)
    if grid and hints.views in (None, CORNER_GRID, grid):
        corners = split_mosaic(input_mosaic, MosaicSpec("views", CORNER_GRID), path)
        return BenchmarkPair(corners, split_mosaic(target_mosaic, MosaicSpec("views", grid), path))
    target_views = _unpack_views(target_mosaic, file, path, hints)  # grid detection is more reliable on the larger one
    return BenchmarkPair(split_mosaic(input_mosaic, MosaicSpec("views", target_views.shape[:2]), path), target_views)


def _infer_grid_from_corners(input_mosaic: np.ndarray, target_mosaic: np.ndarray) -> Grid | None:
    """Return the grid of `target_mosaic` if `input_mosaic` is its 4 corner views; None if it is a downsampled copy."""
    height, width = (size // 2 for size in input_mosaic.shape)
    if target_mosaic.shape[0] % height or target_mosaic.shape[1] % width:
        return None
    first_view = np.s_[:height, :width]
    has_integer_scale = target_mosaic.shape[0] % input_mosaic.shape[0] == 0
    if has_integer_scale and (
        np.ptp(input_mosaic) == 0 or not np.allclose(input_mosaic[first_view], target_mosaic[first_view], atol=1e-4)
    ):
        return None
    return target_mosaic.shape[0] // height, target_mosaic.shape[1] // width


def _has_mosaic(file: h5py.File, name: str) -> bool:
    return name in file and file[name].ndim == 2


def _read_mosaic(file: h5py.File, name: str, path: Path) -> np.ndarray:
    check_size(file[name].shape, path)
    return np.asarray(file[name]).T


def _unpack_views(image: np.ndarray, file: h5py.File, path: Path, hints: LayoutHints) -> np.ndarray:
    stored_grid = tuple(map(int, file.attrs.get("views", ())))
    hints = replace(hints, mosaic="views", views=hints.views or stored_grid or None)  # type: ignore[arg-type]
    return unpack_mosaic(image, path, hints).lightfield


def _convert_to_rgb(luma: np.ndarray, chroma: np.ndarray, path: Path) -> np.ndarray:
    """Return RGB at the size of `luma`. It is not clipped, so that the network receives the file's exact luma."""
    scale = chroma.shape[-1] // luma.shape[-1]
    if chroma.shape[-2:] != (scale * luma.shape[-2], scale * luma.shape[-1]):
        raise InputError(
            f"{path} has chroma of {format_shape(chroma.shape[-2:])}, expected a multiple of its luma's "
            f"{format_shape(luma.shape[-2:])}; export it again"
        )
    if scale > 1:  # iterative back-projection: find the low-resolution chroma that upsamples to the stored one
        stored_chroma, chroma = chroma, downsample_bicubic(chroma, scale)
        for _ in range(BACK_PROJECTION_ITERATIONS):
            chroma += downsample_bicubic(stored_chroma - upsample_bicubic(chroma, scale), scale)
    return np.stack(list(convert_to_rgb_planes(luma, chroma)), -1)
