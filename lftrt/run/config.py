"""The configuration of a run, and the preprocessing that turns a light field into an inference task."""

import hashlib
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.exposure import IntensityRange
from runtime.geometry import Geometry
from runtime.io.common import Grid, ReadResult, format_shape
from runtime.io.display import NO_METADATA, DisplayMetadata
from runtime.io.writer import Encoding, ViewIndex
from runtime.manifest import MANIFEST_FILE, Manifest
from runtime.rig import Rig
from runtime.tiling.warp import rectify_views
from runtime.validation.cache import ValidationCache
from runtime.validation.view_order import reorder_views

from ..build.tile_cost import format_frame_hint
from ..engine_options import EngineOptions
from ..inputs import SERPENTINE_AXES, ReadOptions

# The last release that changed a bundle's output for a frame. It is hashed into sequence journals, so with lftrt's own
# version here, no unfinished sequence could be resumed after an upgrade.
RESULT_VERSION = "0.6.0"
PREVIOUS_RESULT_VERSION = "0.4.0"  # its frames are kept if `RunConfig.has_previous_result`, and else computed again
COLOR_MATRICES = {"bt601": 6, "bt709": 1, "bt2020": 9}  # the ITU-T H.273 code point of each --color-matrix
VIEW_SELECTIONS = ("centre", "stereo", "row")  # the names that --only accepts


@dataclass(frozen=True)
class FrameTask:
    """One preprocessed frame."""

    label: str
    frame: np.ndarray  # in the networks' view order
    inverse_transforms: list[str]  # restore the user's view order in the result
    output_grid: Grid  # of the full result, in the user's order
    selected_views: list[ViewIndex] | None  # in the user's order
    result_shape: tuple[int, ...]  # selected views form one row
    display: DisplayMetadata
    description: str

    def get_encoding(self, encoding: Encoding) -> Encoding:
        """Return `encoding`, completed for this frame's result."""
        return replace(encoding, selected_views=self.selected_views, display=self.display)


@dataclass(frozen=True)
class RunConfig:
    bundles: list[Path]  # in execution order
    engine_options: EngineOptions = field(default_factory=EngineOptions)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    central_size: int | None = None  # --central
    view_selection: str | None = None  # --only
    write_disparity: bool = False
    rig: Rig | None = None  # of all the views in an input
    color_matrix: str | None = None  # overrides that of input videos

    @cached_property
    def manifests(self) -> list[Manifest]:
        return [Manifest.read(bundle) for bundle in self.bundles]

    @property
    def geometries(self) -> list[Geometry]:
        return [manifest.graph.geometry for manifest in self.manifests]

    @cached_property
    def digests(self) -> dict[str, str]:
        """For each result version, the hash of all but the frame that affects a result. Threads and checks do not.

        Journals depend on it, so keep the types and the order of the hashed values.
        """
        options = self.read_options
        layout = options.transforms, options.mosaic, options.views, options.axes
        manifests = [(bundle / MANIFEST_FILE).read_bytes() for bundle in self.bundles]
        values = manifests, layout, self.engine_options.bits, self.central_size, self.view_selection
        return {
            version: hashlib.sha256(repr((version, *values, *filter(None, [self.rig]))).encode()).hexdigest()
            for version in (RESULT_VERSION, PREVIOUS_RESULT_VERSION)
        }

    def has_previous_result(self, task: FrameTask) -> bool:
        """Return whether `PREVIOUS_RESULT_VERSION` wrote the same result for `task`.

        It had another gain for dim frames and another disparity shift, and dropped display metadata.
        """
        intensity_range = IntensityRange.from_frame(task.frame, self.engine_options.bits)
        return (
            intensity_range.white_level == intensity_range.max_value
            and not 0 < task.frame.max() <= intensity_range.max_value / 2
            and not self.geometries[0].is_angular
            and not task.display.list_differences(NO_METADATA)
        )

    @cached_property
    def engine_rig(self) -> Rig | None:
        """The rig of a task's frame, which the first engine applies."""
        return self.rig and self.rig.select_cameras(self._order_views(self._crop_views(self.rig.file_indices, "--rig")))

    def check_bundles(self) -> None:
        if any(geometry.is_angular for geometry in self.geometries[1:]):
            raise InputError(f"{self.bundles[-1]} adds views, so it must run first; pass it before the other bundle")
        if self.write_disparity and "disparity" not in self.manifests[0].graph.outputs:
            raise InputError(f"{self.manifests[0].recipe.model} estimates no disparity; --disparity needs LFAMF")

    def get_performance_hint(self, task: FrameTask) -> str | None:
        """Return a hint if a bundle built for the frame size of `task` would be much faster."""
        return format_frame_hint(self.manifests[0], (task.frame.shape[2], task.frame.shape[3]))

    def create_task(self, read_result: ReadResult, label: str, order_cache: ValidationCache | None) -> FrameTask:
        """Crop and reorder the views of `read_result` for the first engine. Errors start with `label`.

        The views are validated through `order_cache`, and without one not at all.
        """
        geometry, options, lightfield = self.geometries[0], self.read_options, read_result.lightfield
        if self.rig:
            self.rig.select_cameras(self.rig.file_indices).check_frame_shape(lightfield.shape, label)
        views = self._crop_views(lightfield, label)
        if order_cache:
            order_cache.run_check(views, lambda: options.validate_order(self._rectify_for_validation(views), label))

        frame = self._order_views(views)
        inverse_transforms = options.transforms[::-1]
        grid = views.shape[:2]
        if geometry.is_angular:
            grid = geometry.views_out, geometry.views_out
            if len(views) == geometry.views_in:  # four cameras numbered around a ring imply no serpentine output order
                inverse_transforms = [name for name in inverse_transforms if name not in SERPENTINE_AXES]

        description = (
            f"{format_shape(lightfield.shape[:2])} views of {format_shape(lightfield.shape[2:4])} "
            f"{'RGB' if lightfield.ndim == 5 else 'gray'} {lightfield.dtype}, {read_result.source_description}"
        )
        if frame.size < lightfield.size:
            subset = "corners of the central" if geometry.is_angular else "central"
            description += f"; using the {subset} {format_shape(views.shape[:2])}"
        selected_views = parse_view_selection(self.view_selection, grid) if self.view_selection else None
        scale = math.prod(geometry.scale for geometry in self.geometries)
        view_shape = scale * frame.shape[2], scale * frame.shape[3], *frame.shape[4:]
        return FrameTask(
            label=label,
            frame=np.ascontiguousarray(frame),
            inverse_transforms=inverse_transforms,
            output_grid=grid,
            selected_views=selected_views,
            result_shape=(1, len(selected_views), *view_shape) if selected_views else (*grid, *view_shape),
            display=read_result.display,
            description=description,
        )

    def _crop_views(self, views: np.ndarray, label: str) -> np.ndarray:
        """Return the central views that the first bundle uses, in the user's order."""
        geometry, options = self.geometries[0], self.read_options
        if self.central_size:
            views = options.crop_grid(views, self.central_size, label)
        if geometry.is_angular or min(views.shape[:2]) < geometry.views_in:
            views = options.crop_grid(views, geometry.get_usable_grid_size(views), label)
        return views

    def _order_views(self, views: np.ndarray) -> np.ndarray:
        """Return the first engine's frame from the cropped `views`."""
        geometry, ordered = self.geometries[0], reorder_views(views, self.read_options.transforms)
        return geometry.select_input_views(ordered) if geometry.is_angular else ordered

    def _rectify_for_validation(self, views: np.ndarray) -> np.ndarray:
        """Return the cropped `views`, or with a rig their rectified green channel."""
        if not (self.rig and self.read_options.validate_grid):
            return views
        rig = self.rig.select_cameras(self._crop_views(self.rig.file_indices, "--rig"))
        return rectify_views(views[..., 1] if views.ndim == 5 else views, rig, borrow_pixels=False)


def parse_view_selection(selection: str, grid: Grid) -> list[ViewIndex]:
    """Parse `selection`: a name, or 1-based views like 3_1,3_5. The middle of an even `grid` is the higher index."""
    rows, columns = grid
    middle_row = [(rows // 2, column) for column in range(columns)]
    views_by_name = {
        "centre": [middle_row[columns // 2]],
        "center": [middle_row[columns // 2]],
        "stereo": [middle_row[0], middle_row[-1]],
        "row": middle_row,
    }
    if selection in views_by_name:
        return views_by_name[selection]
    if not re.fullmatch(r"\d{1,3}_\d{1,3}(,\d{1,3}_\d{1,3})*", selection):
        raise InputError(f"--only must be {', '.join(VIEW_SELECTIONS)}, or views such as 3_1,3_5, got '{selection}'")
    views = [(int(row) - 1, int(column) - 1) for row, column in re.findall(r"(\d+)_(\d+)", selection)]
    if not all(0 <= row < rows and 0 <= column < columns for row, column in views):
        raise InputError(f"--only must select views from 1_1 to {rows}_{columns}, the result's grid, got {selection}")
    return list(dict.fromkeys(views))
