"""Tile processing in NumPy. It handles one tile or view at a time, which fits in the CPU cache."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..image import convert_to_rgb_planes, extract_planes, upsample_bicubic
from .processor import Crop, TileProcessor


class HostTileProcessor(TileProcessor):
    def extract_tiles(self, tiles: range, inputs: Mapping[str, np.ndarray]) -> None:
        for batch_index, tile in enumerate(tiles):
            row, column = divmod(tile, len(self.columns.starts))
            pixels = self.frame[:, :, self.rows.source_indices[row][:, None], self.columns.source_indices[column]]
            for name, plane in self._extract_normalized_planes(pixels).items():
                if name in inputs:
                    inputs[name][batch_index] = plane

    def blend_tiles(self, tiles: range, outputs: Mapping[str, np.ndarray]) -> None:
        for batch_index, tile in enumerate(tiles):
            row, column = divmod(tile, len(self.columns.starts))
            y, x = self.get_bounding_box(range(tile, tile + 1))
            tile_y = _shift_slice(y, -self.rows.starts[row] * self.scale)
            tile_x = _shift_slice(x, -self.columns.starts[column] * self.scale)
            weights = self.rows.blend_weights[row, tile_y, None] * self.columns.blend_weights[column, tile_x]
            for name, plane in self.planes.items():
                plane[..., y, x] += outputs[name][batch_index, ..., tile_y, tile_x] * weights

    def write_output(self, crops: Sequence[Crop], result: np.ndarray, overflow_flag: np.ndarray) -> None:
        height, width = result.shape[2:4]
        for crop in crops:
            region = crop.row, crop.column, ..., slice(crop.top, crop.top + height), slice(crop.left, crop.left + width)
            luma = self.planes["luma_out"][region]
            if not np.isfinite(luma).all():
                overflow_flag[0] = True
                return
            if result.shape[4] == 1:
                channels = [luma - np.float32(self.levels.luma_offset)]
            elif "chroma_out" in self.planes:
                channels = list(convert_to_rgb_planes(luma, self.planes["chroma_out"][region]))
            else:
                chroma = self._extract_normalized_planes(self.frame[None, None, crop.row, crop.column])["chroma"][0, 0]
                channels = list(convert_to_rgb_planes(luma, upsample_bicubic(chroma, self.scale)))
            output_view = result[crop.output_row, crop.output_column]
            for channel, plane in enumerate(channels):
                plane = np.clip(plane * np.float32(self.levels.luma_unit), 0, self.intensity_range.max_value)
                output_view[..., channel] = plane if result.dtype.kind == "f" else np.rint(plane)

    def _extract_normalized_planes(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        values, levels = pixels.astype(np.float32), self.levels
        if self.is_rgb:
            return extract_planes(values / levels.luma_unit)
        planes = {"luma": values[..., 0] / levels.luma_unit + levels.luma_offset}
        if pixels.shape[4] == 3:
            planes["chroma"] = np.moveaxis(values[..., 1:], 4, 2) / levels.chroma_unit + levels.chroma_offset
        return planes


def _shift_slice(pixels: slice, offset: int) -> slice:
    return slice(pixels.start + offset, pixels.stop + offset)
