"""calibration.json: the precision of each submodule and layer, and the inputs that determined it.

The field names of these dataclasses are the file's JSON keys.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runtime.errors import InputError
from runtime.manifest import VersionedJson

from .search import AccuracyLoss

FILE_NAME = "calibration.json"
FORMAT_2_FIELDS = ("for_cpu", "output_scale", "shares_input")


@dataclass(frozen=True)
class CalibrationKey:
    """A cache key: a build reuses a calibration only if their keys are equal."""

    weights_sha256: str
    data_sha256: str
    precision: str
    budget: float
    ranges: str  # the range method
    for_cpu: bool = False  # INT8 for ONNX Runtime's integer kernels, with FP32 between the layers


@dataclass(frozen=True)
class LayerQuantization:
    """A convolution that is eligible for INT8. `export.models.fusing.QuantizationConfig` explains the scales."""

    int8: bool
    input_scale: float
    range_method: str
    bias_correction: list[float]
    share: float  # the fraction of the network's multiply-accumulates
    parity: float  # PSNR against FP32, in dB, with only this layer in INT8
    output_scale: float | None = None
    shares_input: bool = False

    def __post_init__(self) -> None:
        for name, scale in (("input_scale", self.input_scale), ("output_scale", self.output_scale)):
            if scale is not None and not 0 < scale < math.inf:
                raise ValueError(f"`{name}` is {scale}, expected a positive finite number")


@dataclass(frozen=True)
class Calibration:
    source: CalibrationKey
    fp32_stages: list[str]  # the submodules, from the fused network's `parts`, that stay in FP32
    layers: dict[str, LayerQuantization] = field(default_factory=dict)
    score: AccuracyLoss | None = None

    @property
    def int8_layer_names(self) -> tuple[str, ...]:
        return tuple(name for name, layer in self.layers.items() if layer.int8)

    @property
    def int8_mac_fraction(self) -> float:
        return sum(self.layers[name].share for name in self.int8_layer_names)

    def serialize(self) -> bytes:
        """Encode as JSON. Use format 1 if possible, so that an old file keeps the SHA-256 that its bundle records."""
        needs_format_2 = (layer.output_scale or layer.shares_input for layer in self.layers.values())
        file_format = 2 if self.source.for_cpu or any(needs_format_2) else 1
        return json.dumps({"format": file_format, **asdict(self, dict_factory=_drop_unset_fields)}).encode()

    @staticmethod
    def read(path: Path) -> "Calibration":
        return _FILE.read(path, "it is not a valid calibration file, so calibrate again with --calib SCENE...")


def _drop_unset_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value or name not in FORMAT_2_FIELDS}


_FILE = VersionedJson(Calibration, format=2, error_type=InputError)
