"""Build options, the configuration that they resolve to, and the schema of a bundle's export.json.

An export holds everything that a machine without PyTorch needs to build and validate an engine.
"""

import hashlib
from dataclasses import dataclass, fields
from pathlib import Path

from calibration.record import Calibration
from export.builders import BUILDERS
from export.builders.base import BuildStrategy
from export.models import MODELS
from export.models.source import ModelSource, NetworkSource
from runtime import __version__
from runtime.backends import get_runner_class
from runtime.errors import BundleError
from runtime.gpu import Gpu
from runtime.manifest import (
    EXPORT_FILE,
    NETWORK_FILE,
    WEIGHTS_FILE,
    BuildConfig,
    EngineSignature,
    ResolvedConfig,
    Shapes,
    VersionedJson,
    validate_config,
    validate_file_names,
)

AUTO_BACKEND = "auto"
MAX_BATCH = 256
NETWORK_VERSION_KEY = "network"  # in `versions`: the hash of a recorded network, which is stored in NETWORK_FILE

# The variants of the network in an export. Each value is the subdirectory that holds the variant's graphs.
MAIN_NETWORK = "."
TEST_NETWORK = "gate/witness"  # with random weights, below FP32
FP16_BASELINE = "gate/without_int8"  # for INT8 on a GPU, to measure the speedup

INPUTS_FILE = "gate/inputs.json"
RAW_INPUT_FILE = "gate/{name}.bin"  # the same inputs, for trtexec
OUTPUTS_FILES = {MAIN_NETWORK: "gate/outputs.json", TEST_NETWORK: "gate/witness_outputs.json"}
DEMO_SCENE_FILE = "gate/demo_scene.npz"
TIMING_CACHE_FILE = "timing.cache"  # not exported: each build on the target passes it to the next

SOURCE_ROOT = Path(__file__).parents[2]
SOURCE_SUFFIXES = (".py", ".cpp", ".h")
# Path prefixes of the sources that affect an engine. They cover whole packages, so a new file is hashed by default.
HASHED_PREFIXES = ("export/", "plugins/", "calibration/", "runtime/backends/tensorrt_plugin.py")
EXCLUDED_PREFIXES = (
    "export/gpus.py",
    "export/memory.py",
    "export/models/training",
    "export/models/{family}/training",
    "plugins/scan_backward/",
)


@dataclass(frozen=True)
class BuildOptions:
    """What the user requested. A field that is None is resolved from the model and the machine."""

    backend: str = AUTO_BACKEND
    precision: str | None = None
    plugins: str | None = None
    tile: tuple[int, int] | None = None
    batch: int | None = None
    frame: tuple[int, int] | None = None  # instead of `tile` and `batch`: optimize them for this frame size
    memory_gb: float | None = None  # the engine's memory limit, with `frame`
    weights_key: str | None = None  # selects among a checkpoint's sets of weights


@dataclass(frozen=True)
class FrameConstraint:
    """The inputs of the search that chose the tile and the batch."""

    size: list[int]
    memory_gb: float
    scenes_sha256: str  # of the scenes on which the tile's quality was checked


@dataclass(frozen=True, kw_only=True)
class ExportConfig(ResolvedConfig):
    """The configuration of an export, stored as `specification` in export.json."""

    graph_files: list[str]
    frame: FrameConstraint | None = None

    def to_build_config(self, strategy: BuildStrategy, gpu: Gpu | None) -> BuildConfig:
        """Return the configuration of the engine that `strategy` builds from this export, on this machine's `gpu`."""
        library = BUILDERS[strategy.backend].get_library_name(strategy)
        versions = get_runner_class(strategy.backend).get_versions(library) | {
            "lftrt": compute_source_digest(self.model)
        }
        values = {field.name: getattr(self, field.name) for field in fields(ResolvedConfig)}
        values.update(backend=strategy.backend, plugins=strategy.plugins, gpu=gpu, versions=self.versions | versions)
        return BuildConfig(library=library, **values)


@dataclass(frozen=True)
class ExportManifest:
    specification: ExportConfig
    inputs: Shapes
    outputs: Shapes
    weights_name: str
    overlap: int
    margin: int
    simulated_int8_psnr: float | None  # on the inputs of the parity check
    sha256: dict[str, str]  # of every other file of the export
    ptx_capability: int | None = None  # the minimum for its PTX; None requires exactly that of `specification.gpu`
    parameter_count: int | None = None  # as in `Manifest`
    flop_count: int | None = None
    has_kernels: bool = True  # False if the network has only standard ops, so that it needs no plugins

    def __post_init__(self) -> None:
        config = self.specification
        if config.model not in MODELS and NETWORK_FILE not in self.sha256:
            raise ValueError(f"`model` is '{config.model}', expected one of {', '.join(MODELS)}")
        validate_config(config, self.get_signature(), self.overlap, self.margin)
        validate_file_names(self.sha256)

    def get_signature(self, engine_file: str = "") -> EngineSignature:
        return EngineSignature(engine_file, self.inputs, self.outputs)

    def has_variant(self, variant: str) -> bool:
        return any(name.startswith(f"{variant}/") for name in self.sha256)

    def supports(self, strategy: BuildStrategy, gpu: Gpu | None) -> bool:
        """Return whether the export has the graph of `strategy`, with PTX for `gpu`. SM counts affect only speed."""
        if strategy.graph_file is None:
            return True
        return strategy.graph_file in self.sha256 and (not strategy.has_kernels or self._has_compatible_ptx(gpu))

    def _has_compatible_ptx(self, gpu: Gpu | None) -> bool:
        if gpu is None or self.specification.gpu is None:
            return False
        if self.ptx_capability is None:
            return gpu.capability == self.specification.gpu.capability
        return gpu.capability >= self.ptx_capability

    def write(self, bundle: Path) -> None:
        _EXPORT_JSON.write(bundle / EXPORT_FILE, self)

    @staticmethod
    def read(bundle: Path) -> "ExportManifest":
        return _EXPORT_JSON.read(bundle / EXPORT_FILE, "export the bundle again")


_EXPORT_JSON = VersionedJson(ExportManifest, format=1, error_type=BundleError)


@dataclass(frozen=True)
class StagedExport:
    """An export in the staging directory where its engine is built."""

    directory: Path
    export: ExportManifest
    calibration: Calibration | None


def get_stored_source(bundle: Path, config: ResolvedConfig) -> ModelSource:
    """Return the source from which `bundle`, which has `config`, can be exported again."""
    return (
        NetworkSource(bundle / NETWORK_FILE, config.model) if NETWORK_VERSION_KEY in config.versions else config.model
    )


def list_network_files(config: ResolvedConfig) -> list[str]:
    """Return the files that hold the network of a bundle with `config`."""
    return [WEIGHTS_FILE, NETWORK_FILE] if NETWORK_VERSION_KEY in config.versions else [WEIGHTS_FILE]


def compute_source_digest(model_name: str) -> str:
    """Return lftrt's version plus a hash of the sources that affect `model_name`, so that an edit forces a rebuild."""
    digest = hashlib.sha256()
    for name in list_hashed_sources(model_name):
        digest.update((SOURCE_ROOT / name).read_bytes())
    return f"{__version__}+{digest.hexdigest()[:12]}"


def list_hashed_sources(model_name: str) -> list[str]:
    family = MODELS[model_name][0] if model_name in MODELS else None
    other_families = {f"export/models/{other}/" for other, _ in MODELS.values() if other != family}
    if family:
        other_families.add("export/imported/")
    excluded = (*other_families, *(prefix.format(family=family) for prefix in EXCLUDED_PREFIXES))
    packages = {SOURCE_ROOT / prefix.partition("/")[0] for prefix in HASHED_PREFIXES}
    paths = (path for package in packages for path in package.rglob("*") if path.suffix in SOURCE_SUFFIXES)
    names = (path.relative_to(SOURCE_ROOT).as_posix() for path in paths)
    return sorted(name for name in names if name.startswith(HASHED_PREFIXES) and not name.startswith(excluded))
