"""Calibration options. This module does not import PyTorch, so that `--help` can list their choices."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from runtime.geometry import Geometry

from .record import Calibration
from .search import DEFAULT_BUDGET_DB

RANGE_METHODS = ("best", "minmax", "percentile", "entropy", "mse")  # `best` tries each of the others


@dataclass(frozen=True)
class CalibrationOptions:
    load_scenes: Callable[[Geometry], Iterable[np.ndarray]] | None = None  # yields each light field's central views
    precomputed: Calibration | None = None  # used unchanged, instead of calibrating
    budget: float = DEFAULT_BUDGET_DB
    range_method: str = "best"
