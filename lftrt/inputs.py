"""Reads the input light fields of all commands, with the options that they share."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.exposure import measure_level
from runtime.geometry import Geometry, crop_central_views
from runtime.io.common import BenchmarkPair, LayoutHints, MosaicSpec, format_shape, rescale_to_full_range
from runtime.io.directory import find_view_series
from runtime.io.filenames import list_visible_entries
from runtime.io.formats import get_file_kind
from runtime.io.reader import find_benchmark_pair, read_frame
from runtime.manifest import MANIFEST_FILE, Manifest
from runtime.validation.view_order import VIEW_TRANSFORMS, describe_order_errors, diagnose_grid, reorder_views

log = logging.getLogger("lftrt")

KEEP = "keep"  # the --view-order that skips validation
MAX_SENSOR_BITS = 14
SERPENTINE_AXES = {"unsnake-columns": 0, "unsnake-rows": 1}  # the axis that each transform mirrors


@dataclass(frozen=True, kw_only=True)
class ReadOptions(LayoutHints):
    """The layout hints for the readers, and the view order to apply to what they read."""

    view_order: str | None = None  # comma-separated names of view transforms

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := [name for name in self.transforms if name not in VIEW_TRANSFORMS]:
            raise InputError(
                f"unknown --view-order '{unknown[0]}'; choose from {', '.join(VIEW_TRANSFORMS)}, or {KEEP}"
            )
        if KEEP in (self.view_order or "").split(","):
            object.__setattr__(self, "validate_grid", False)

    @property
    def transforms(self) -> list[str]:
        return [name for name in self.view_order.split(",") if name != KEEP] if self.view_order else []

    def validate_order(self, views: np.ndarray, source: object) -> bool:
        """Raise unless `view_order` puts `views` in order. Return False if their parallax is inconclusive."""
        if not self.validate_grid:
            return True
        diagnosis = diagnose_grid(reorder_views(views, self.transforms))
        if not (diagnosis.error or diagnosis.transforms):
            return diagnosis.transforms is not None
        original = diagnose_grid(views) if self.transforms else diagnosis  # it names cameras in the user's order
        if reason := original.error or diagnosis.error:
            raise InputError(f"{source}: {reason} (--view-order {KEEP} skips this check)")
        if not (required := original.transforms):
            raise InputError(f"{source}: by the parallax, the views were already in order; omit --view-order")
        raise InputError(
            f"{source}: {describe_order_errors(required)}; "
            f"use --view-order {','.join(required)} (or {KEEP}, to skip this check)"
        )

    def apply_order(self, views: np.ndarray, source: object) -> np.ndarray:
        """Validate `view_order`, and return `views` in the network's order."""
        self.validate_order(views, source)
        return reorder_views(views, self.transforms)

    def crop_grid(self, lightfield: np.ndarray, size: int, source: object) -> np.ndarray:
        """Return the central `size` x `size` views of `lightfield`, still in the user's order."""
        try:
            views = crop_central_views(lightfield, size)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        if any(
            name in self.transforms and (lightfield.shape[axis] - size) % 2 for name, axis in SERPENTINE_AXES.items()
        ):
            raise InputError(
                f"{source}: {format_shape(lightfield.shape[:2])} views in serpentine order have no central "
                f"{size}x{size}; reorder them first"
            )
        return views


def find_scenes(paths: Iterable[Path], options: ReadOptions | None = None) -> list[Path]:
    """Return `paths`, with each directory of light fields recursively replaced by those light fields."""
    hints = options or LayoutHints()

    def expand_path(path: Path, ancestors: list[Path]) -> list[Path]:
        if not path.is_dir() or find_view_series(path, hints):
            return [path]
        if any(map(path.samefile, ancestors)):
            raise InputError(f"{path} links to one of its parent directories; remove the link")
        entries = [entry for entry in list_visible_entries(path) if entry.is_dir() or get_file_kind(entry)]
        return [scene for entry in entries for scene in expand_path(entry, [*ancestors, path])] or [path]

    return [scene for path in paths for scene in expand_path(path, [])]


def list_scene_files(scenes: Iterable[Path]) -> list[Path]:
    """List every file that reading `scenes` may open, so that no output overwrites one."""
    files: list[Path] = []
    for scene in scenes:
        files += filter(get_file_kind, list_visible_entries(scene)) if scene.is_dir() else [scene]
    return files


def list_bundle_files(bundle: Path) -> list[Path]:
    """List the files of `bundle`. Its directory is excluded, since reports and results may be written there."""
    return [bundle / name for name in (MANIFEST_FILE, *Manifest.read(bundle).sha256)]


def read_views(path: Path, geometry: Geometry, options: ReadOptions, bits: int | None = None) -> np.ndarray:
    """Read the central views of `path` in order, up to the model's output grid; of a benchmark file, the ground truth.

    These are for evaluation, calibration and training, so values of a sensor's `bits` are rescaled to the full range.
    """
    pair = read_benchmark_pair(path, geometry, options)
    return pair.ground_truth if pair else _read_central_views(path, geometry, options, bits)


def read_input(path: Path, geometry: Geometry, options: ReadOptions) -> np.ndarray:
    """Read the network's input views from `path`."""
    pair = read_benchmark_pair(path, geometry, options)
    return geometry.select_input_views(pair.input_views if pair else _read_central_views(path, geometry, options))


def read_ground_truth(path: Path, geometry: Geometry, options: ReadOptions) -> np.ndarray:
    """Read the model's full output grid from `path`."""
    views, size = read_views(path, geometry, options), geometry.views_out
    if len(views) < size:
        raise InputError(
            f"{path} has too few views for ground truth: {format_shape(views.shape[:2])}; "
            f"use light fields of {size}x{size} or more"
        )
    return views


def read_benchmark_pair(path: Path, geometry: Geometry, options: ReadOptions) -> BenchmarkPair | None:
    """Read the central input and ground-truth views in order, or return None unless `path` is a file with both."""
    default_mosaic = MosaicSpec("views", (geometry.views_out, geometry.views_out))
    pair = find_benchmark_pair(path, replace(options, default_mosaic=default_mosaic))
    if pair is None:
        return None
    inputs, target = (
        options.crop_grid(views, geometry.get_usable_grid_size(views), path)
        for views in (pair.input_views, pair.ground_truth)
    )
    if len(inputs) != len(target) and target.shape != pair.ground_truth.shape:
        raise InputError(
            f"the input in {path} is the corners of {format_shape(pair.ground_truth.shape[:2])} views; "
            "use the model for that grid"
        )
    return BenchmarkPair(reorder_views(inputs, options.transforms), options.apply_order(target, path))


def _read_central_views(path: Path, geometry: Geometry, options: ReadOptions, bits: int | None = None) -> np.ndarray:
    lightfield = read_frame(path, options).lightfield
    size = geometry.get_usable_grid_size(lightfield)
    views = options.crop_grid(lightfield, size, path)
    if lightfield.shape[:2] != (geometry.views_in, geometry.views_in):
        subset = "corners of the central" if geometry.is_angular else "central"
        log.info("%s has %s views: using the %s %dx%d", path, format_shape(lightfield.shape[:2]), subset, size, size)
    return _normalize_bit_depth(options.apply_order(views, path), bits, path)


def _normalize_bit_depth(views: np.ndarray, bits: int | None, path: Path) -> np.ndarray:
    """Rescale `views` from `bits` to the full range. By default, uint16 with 2 unused top bits is raw sensor data."""
    if bits is None:
        level = measure_level(views) if views.dtype == np.uint16 else 0
        bits = int(views.max(initial=0, where=views <= 2 * level)).bit_length() if level else 0  # without hot pixels
        if not 0 < bits <= MAX_SENSOR_BITS:
            return views
        log.info("%s uses %d of its 16 bits: rescaling it to the full range", path, bits)
    elif views.dtype.kind == "f" or not int(views.max()).bit_length() <= bits <= 8 * views.itemsize:
        raise InputError(
            f"{path} is {views.dtype} with maximum {views.max():g}, which is not {bits} bits; check --bits"
        )
    return rescale_to_full_range(views, white_level=2**bits - 1)
