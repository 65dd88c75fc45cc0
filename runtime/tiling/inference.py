"""The loop over one frame's batches of tiles, in the engine's memory. On a GPU it only enqueues the work."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..backends.base import Runner
from ..device import CudaDevice
from ..environment import annotate_stage
from ..exposure import IntensityRange
from ..geometry import Geometry
from ..image import NEUTRAL_CHROMA, Array, select_color_channels
from .host import HostTileProcessor
from .plan import DisparityShift, Progress, Tiling, ViewWindow
from .processor import Crop, Levels, TileProcessor

if TYPE_CHECKING:
    from .warp import RectifiedViews


class ChromaAdapter:
    """Gives chroma to an angular network that has only luma, by running it three times.

    Blending the input views' chroma would ignore disparity. The network instead runs on luma plus each chroma plane,
    which has the texture that it needs to match views. Gray therefore stays exactly gray.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self.device = runner, runner.device
        zeros, luma, luma_out = runner.device.xp.zeros, runner.inputs["luma"], runner.outputs["luma_out"]
        chroma, chroma_out = (zeros((*x.shape[:3], 2, *x.shape[3:]), np.float32) for x in (luma, luma_out))
        self.inputs = {"luma": zeros(luma.shape, np.float32), "chroma": chroma}
        self.outputs = {**runner.outputs, "chroma_out": chroma_out}

    def execute(self) -> None:
        luma, luma_out = self._runner.inputs["luma"], self._runner.outputs["luma_out"]
        for plane in range(2):
            luma[...] = self.inputs["luma"] + (self.inputs["chroma"][:, :, :, plane] - NEUTRAL_CHROMA)
            self._runner.execute()
            self.outputs["chroma_out"][:, :, :, plane] = luma_out
        luma[...] = self.inputs["luma"]
        self._runner.execute()
        self.outputs["chroma_out"] -= luma_out[:, :, :, None] - NEUTRAL_CHROMA


@dataclass(frozen=True, kw_only=True)
class TiledInference:
    """Inference on one frame, which has the caller's layout, with color in `channel_order`."""

    geometry: Geometry
    frame: Array
    channel_order: str
    intensity_range: IntensityRange
    rectified: "RectifiedViews | None"  # the frame through a rig, with `shift` applied
    windows: list[ViewWindow]
    shift: DisparityShift
    return_disparity: bool

    def run(self, runner: Runner, tiling: Tiling, result: Array, progress: Progress) -> tuple[Array, list[Array]]:
        """Fill `result`. Return the overflow flag, and a list that has the disparity map if it was requested."""
        xp, batch_size = runner.device.xp, len(runner.inputs["luma"])
        needs_adapter = self.geometry.is_angular and self._has_color and "chroma" not in runner.inputs
        network = ChromaAdapter(runner) if needs_adapter else runner
        views = self.rectified or self.shift.shift_corners(xp, self._get_pixels(network))
        tile_count = tiling.count_tiles(views.shape[2:4])
        batches = [range(first, min(first + batch_size, tile_count)) for first in range(0, tile_count, batch_size)]
        overflow_flag = xp.zeros(1, bool)
        if result.shape[4:] == (4,):
            result[..., 3] = self.intensity_range.max_value  # opaque alpha
        for step in progress(range(len(self.windows) * len(batches))):
            window, tiles = self.windows[step // len(batches)], batches[step % len(batches)]
            with annotate_stage("extract tiles"):
                if tiles is batches[0]:
                    processor = self._create_processor(views, window, network, tiling)
                processor.extract_tiles(tiles, network.inputs)
            with annotate_stage("network"):
                network.execute()
            with annotate_stage("blend tiles"):
                processor.blend_tiles(tiles, network.outputs)
            if tiles is batches[-1]:
                with annotate_stage("write output"):
                    self._write_views(processor, window, result, overflow_flag)
        return overflow_flag, [self._extract_disparity(processor)] if self.return_disparity else []

    @property
    def _has_color(self) -> bool:
        return self.frame.shape[4:] > (1,)

    @property
    def _ycbcr_levels(self) -> Levels | None:
        return None

    def _get_pixels(self, network: Runner | ChromaAdapter) -> Array:
        """Return the frame as (U, V, H, W, C), with the channels that `network` needs."""
        return select_color_channels(self.frame, self.channel_order)

    def _create_processor(
        self, views: Array, window: ViewWindow, network: Runner | ChromaAdapter, tiling: Tiling
    ) -> TileProcessor:
        output_names = ["luma_out"]
        if self._has_color and "chroma" in network.inputs:
            output_names.append("chroma_out")
        if self.return_disparity:
            output_names.append("disparity")
        size = [length * tiling.scale for length in views.shape[2:4]]
        xp = network.device.xp
        planes = {name: xp.zeros((*network.outputs[name].shape[1:-2], *size), np.float32) for name in output_names}
        arguments = self.intensity_range, tiling, planes, self._ycbcr_levels
        if self.rectified:
            return self.rectified.create_processor(window, *arguments)
        if not isinstance(network.device, CudaDevice):
            return HostTileProcessor(views[window.rows, window.columns], *arguments)
        from .cuda import CudaTileProcessor  # like a backend's module, it is imported only where it runs

        return CudaTileProcessor(views[window.rows, window.columns], *arguments)

    def _list_crops(self, window: ViewWindow) -> list[Crop]:
        get_offset = self.shift.get_offset
        return [Crop(u, v, get_offset(u), get_offset(v), *output_index) for (u, v), output_index in window.mappings]

    def _write_views(self, processor: TileProcessor, window: ViewWindow, result: Array, overflow_flag: Array) -> None:
        pixels = select_color_channels(result, self.channel_order)
        processor.write_output(self._list_crops(window), pixels, overflow_flag)
        height, width, channel_count = pixels.shape[2:]
        for row, column, top, left, *output_index in self._list_input_crops(window):
            view = processor.frame[row, column, top : top + height, left : left + width, :channel_count]
            pixels[tuple(output_index)] = view

    def _list_input_crops(self, window: ViewWindow) -> list[Crop]:
        """Return the crops that are input views, indexed in the input grid. They are copied, to be bit-exact."""
        if not self.geometry.is_angular or self.geometry.scale > 1:
            return []
        step = self.geometry.view_step
        inputs = (crop for crop in self._list_crops(window) if crop.row % step == crop.column % step == 0)
        return [crop._replace(row=crop.row // step, column=crop.column // step) for crop in inputs]

    def _extract_disparity(self, processor: TileProcessor) -> Array:
        """Return the central view's disparity map, with `shift` undone."""
        disparity, start = processor.planes["disparity"], self.shift.get_offset(self.shift.max_view_offset / 2)
        height, width = (length - self.shift.padding for length in disparity.shape)
        return disparity[start : start + height, start : start + width] + self.shift.disparity
