"""`build_engine`: `lftrt engine` and `lftrt export` for an `nn.Module` in the caller's process."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import nn

from calibration.options import CalibrationOptions
from export.gpus import parse_gpu
from export.models.source import CallingConvention, NetworkSource
from runtime.errors import InputError

from .build.calibration_data import CalibrationData
from .build.config import AUTO_BACKEND, BuildOptions
from .build.workflows import OverwritePolicy, build_bundle, export_bundle
from .inputs import ReadOptions

Size = int | tuple[int, int]


def build_engine(
    module: nn.Module,
    bundle: str | os.PathLike[str],
    *,
    name: str | None = None,
    scale: int | None = None,
    input_views: int = CallingConvention.input_views,
    output_views: int | None = None,
    layout: str | None = None,
    output_layout: str | None = None,
    output_key: str | int | None = None,
    disparity_key: str | int | None = None,
    precision: str | None = None,
    backend: str = AUTO_BACKEND,
    plugins: str | None = None,
    tile: Size | None = None,
    batch: int | None = None,
    frame: Size | None = None,
    memory_gb: float | None = None,
    calibration_scenes: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    budget: float = CalibrationOptions.budget,
    export_for_gpu: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Build a verified engine from a copy of `module`, with its current weights, and return the directory `bundle`.

    `name` labels the network in reports, and defaults to that of its class. With `export_for_gpu`, a value of `--gpu`,
    write only an export, for `lftrt rebuild` on that GPU. `calibration_scenes` are the paths of `--calib`. Every
    other argument is the option of `lftrt engine` with the same name.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"`module` must be a torch.nn.Module, got {type(module).__name__}")
    output_key, disparity_key = (None if key is None else str(key) for key in (output_key, disparity_key))
    convention = CallingConvention(scale, input_views, output_views, layout, output_layout, output_key, disparity_key)
    source = NetworkSource(module, name or type(module).__name__, convention)
    options = BuildOptions(backend, precision, plugins, _to_pair(tile), batch, _to_pair(frame), memory_gb)
    paths = [calibration_scenes] if isinstance(calibration_scenes, str | os.PathLike) else calibration_scenes
    data = CalibrationData(list(map(Path, paths)), ReadOptions())
    calibration_options = data.create_options(budget)
    policy = OverwritePolicy(overwrite=overwrite, inputs=data.list_inputs())
    directory = Path(bundle)
    if export_for_gpu:
        export_bundle(source, directory, options, parse_gpu(export_for_gpu), None, calibration_options, policy)
    else:
        build_bundle(source, directory, options, None, calibration_options, policy)
    return directory


def _to_pair(size: Size | None) -> tuple[int, int] | None:
    return (size, size) if isinstance(size, int) else size
