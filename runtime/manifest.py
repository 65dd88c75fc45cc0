"""The schema of a bundle's manifest.json, and the versioned JSON serialization that other records share.

Dataclass field names are the JSON keys, so renaming a field changes the file format.
"""

import hashlib
import json
import shlex
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath
from typing import Any, Generic, TypeVar

from .errors import BundleError, LftrtError
from .geometry import Geometry
from .gpu import Gpu

MANIFEST_FILE = "manifest.json"
EXPORT_FILE = "export.json"
WEIGHTS_FILE = "weights.safetensors"
NETWORK_FILE = "network.safetensors"  # the recorded graph of a user's network
PRECISIONS = ("fp32", "fp16", "int8")
STARTER_WEIGHTS = "starter"
PACKAGED_WEIGHTS = {
    STARTER_WEIGHTS: "lftrt's starter weights, briefly trained on rendered scenes: not the paper's",
    "small": "lftrt's small weights, a narrower network trained on rendered scenes: not the paper's",
}

Record = TypeVar("Record")
Fields = dict[str, Any]
Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class _Header:
    format: int


@dataclass(frozen=True)
class VersionedJson(Generic[Record]):
    """A versioned JSON format for `record_type`, which rejects invalid values with ValueError in `__post_init__`."""

    record_type: type[Record]
    format: int
    error_type: type[LftrtError]
    migrate: Callable[[Fields], Fields] = dict  # from any earlier format to this one

    def write(self, path: Path, record: Any) -> None:
        path.write_text(json.dumps({"format": self.format, **asdict(record)}, indent=2) + "\n")

    def read(self, path: Path, hint: str) -> Record:
        """Deserialize `path`. The error for a corrupt file names the invalid field, and ends with `hint`."""
        import msgspec

        try:
            fields = json.loads(path.read_bytes())
            file_format = msgspec.convert(fields, _Header).format
            if file_format <= self.format:
                return msgspec.convert(self.migrate(fields), self.record_type)
        except (ValueError, msgspec.ValidationError) as error:
            raise self.error_type(f"{path} is corrupt ({error}); {hint}") from error
        raise self.error_type(f"{path} has format {file_format}, expected at most {self.format}; upgrade lftrt")


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """Everything that determines an export or an engine. Those with equal configurations are interchangeable."""

    model: str
    weights_sha256: str
    tile: list[int]
    batch: int
    precision: str
    backend: str
    plugins: str | None  # None in an export, unless --plugins was given
    gpu: Gpu | None
    versions: dict[str, str]
    calibration_sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class BuildConfig(ResolvedConfig):
    """The configuration of one engine, stored as `recipe` in manifest.json."""

    plugins: str
    library: str  # the module that runs the engine: `tensorrt` or `tensorrt_rtx` for a TensorRT plan

    @property
    def platform(self) -> str:
        return f"{self.library} {self.versions[self.library]} on {self.gpu.name if self.gpu else 'the CPU'}"

    @property
    def description(self) -> str:
        return f"{self.model} in {self.precision}, with {self.platform}"


@dataclass(frozen=True)
class Parity:
    """An engine's error against PyTorch FP32, for values in [0, 1]."""

    psnr: float
    max_error: float


@dataclass(frozen=True)
class EngineSignature:
    """An engine's file name, and the shapes of its FP32 inputs and outputs."""

    file: str
    inputs: Shapes
    outputs: Shapes

    @property
    def geometry(self) -> Geometry:
        luma, luma_out = self.inputs["luma"], self.outputs["luma_out"]
        return Geometry(views_in=luma[1], views_out=luma_out[1], scale=luma_out[-1] // luma[-1])


@dataclass(frozen=True)
class FallbackRecord:
    """A faster build strategy that was unavailable or failed."""

    backend: str
    plugins: str
    reason: str
    was_tried: bool  # False if this machine did not meet its requirements


@dataclass(frozen=True)
class Manifest:
    recipe: BuildConfig
    graph: EngineSignature
    weights_name: str
    overlap: int
    margin: int
    parity: Parity
    witness_parity: Parity | None  # of the random-weight test network, below FP32
    latency_ms: float
    fp16_latency_ms: float | None  # of the same engine without INT8, on a GPU
    sha256: dict[str, str]  # of every file that the build wrote
    steps_down: list[FallbackRecord] = field(default_factory=list)
    plugins_were_named: bool = False  # --plugins was given, so a rebuild keeps it and does not fall back
    capture_failure: str | None = None  # why the engine runs without a CUDA graph
    launch_shapes: dict[str, str] = field(default_factory=dict)  # the autotuned launch configuration of each plugin
    parameter_count: int | None = None  # of a user's network; lftrt's own are counted from their weights
    flop_count: int | None = None  # likewise, for one tile

    def __post_init__(self) -> None:
        config = self.recipe
        validate_config(config, self.graph, self.overlap, self.margin)
        validate_file_names([self.graph.file, *self.sha256])
        if config.library not in config.versions:
            raise ValueError(f"`recipe.library` is '{config.library}', expected one of {', '.join(config.versions)}")

    @property
    def weights_description(self) -> str:
        return describe_weights(self.weights_name)

    @property
    def caption(self) -> str:
        name = self.weights_name
        return f"{self.recipe.model}, {name} weights" if name in PACKAGED_WEIGHTS else f"{self.recipe.model}, {name}"

    def write(self, bundle: Path) -> None:
        _MANIFEST_JSON.write(bundle / MANIFEST_FILE, self)

    @staticmethod
    def read(bundle: Path) -> "Manifest":
        if (bundle / MANIFEST_FILE).is_file():
            return _MANIFEST_JSON.read(bundle / MANIFEST_FILE, _format_repair_hint(bundle))
        if (bundle / EXPORT_FILE).is_file():
            raise BundleError(f"{bundle} is an export, and has no engine yet; {format_rebuild_hint(bundle)}")
        raise BundleError(f"{bundle} is not a bundle: it has no {MANIFEST_FILE}; build one with `lftrt engine`")

    def has_valid_checksum(self, bundle: Path, name: str) -> bool:
        return has_sha256(bundle / name, self.sha256.get(name))


def describe_weights(name: str) -> str:
    return PACKAGED_WEIGHTS.get(name, name)


def compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def has_sha256(path: Path, expected: str | None) -> bool:
    return path.is_file() and compute_sha256(path) == expected


def format_rebuild_hint(bundle: Path) -> str:
    return f"rebuild it here with `{shlex.join(['lftrt', 'rebuild', str(bundle)])}`"


def validate_config(config: ResolvedConfig, signature: EngineSignature, overlap: int, margin: int) -> None:
    """Raise ValueError unless `config`, `overlap` and `margin` are valid for an engine with `signature`."""
    for name, shapes in (("luma", signature.inputs), ("luma_out", signature.outputs)):
        if len(shapes.get(name, ())) != 5 or min(shapes[name]) < 1:
            raise ValueError(f"the shape of `{name}` is {shapes.get(name)}, expected 5 positive dimensions")
    luma = signature.inputs["luma"]
    for name, actual, expected in (("tile", config.tile, luma[-2:]), ("batch", config.batch, luma[0])):
        if actual != expected:
            raise ValueError(f"`{name}` is {actual}, expected {expected} from the shape of `luma`")
    max_pixels = min(config.tile) // 2
    for name, pixels in (("overlap", overlap), ("margin", margin)):
        if not 0 <= pixels <= max_pixels:
            raise ValueError(f"`{name}` is {pixels}, expected 0 to {max_pixels} (half of the tile)")
    if config.precision not in PRECISIONS:
        raise ValueError(f"`precision` is '{config.precision}', expected one of {', '.join(PRECISIONS)}")


def validate_file_names(names: Iterable[str]) -> None:
    for name in names:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ValueError(f"`sha256` or `graph.file` names {name}, which is outside the bundle")


def _format_repair_hint(bundle: Path) -> str:
    if (bundle / EXPORT_FILE).is_file():
        return format_rebuild_hint(bundle)
    return f"run `lftrt engine` again with {shlex.join(['--weights', str(bundle / WEIGHTS_FILE), '--overwrite'])}"


def _migrate_manifest(fields: Fields) -> Fields:
    """Upgrade `fields` from format 1. It had no fallback, so any plugin mode other than its default was explicit."""
    config = fields.get("recipe")
    if fields["format"] == 1 and isinstance(config, dict):
        return fields | {"plugins_were_named": config.get("plugins") != "aot"}
    return fields


_MANIFEST_JSON = VersionedJson(Manifest, format=2, error_type=BundleError, migrate=_migrate_manifest)
