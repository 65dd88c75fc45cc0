"""The paths that `--calib` takes: light fields, directories of them, or one calibration file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibration.options import CalibrationOptions
from calibration.record import Calibration
from runtime.geometry import Geometry

from ..inputs import ReadOptions, find_scenes, read_views


@dataclass(frozen=True)
class CalibrationData:
    paths: list[Path]
    read_options: ReadOptions

    def list_inputs(self) -> list[Path]:
        return self.paths if self._is_calibration_file else find_scenes(self.paths, self.read_options)

    def create_options(self, budget: float, range_method: str = CalibrationOptions.range_method) -> CalibrationOptions:
        if self._is_calibration_file:
            return CalibrationOptions(precomputed=Calibration.read(self.paths[0]))
        return CalibrationOptions(self._read_scenes if self.paths else None, budget=budget, range_method=range_method)

    @property
    def _is_calibration_file(self) -> bool:
        return len(self.paths) == 1 and self.paths[0].suffix.lower() == ".json"

    def _read_scenes(self, geometry: Geometry) -> Iterator[np.ndarray]:
        return (read_views(path, geometry, self.read_options) for path in self.list_inputs())
