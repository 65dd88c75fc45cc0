"""Preview images for inspecting a result."""

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from runtime.exposure import IntensityRange
from runtime.image import quantize_array, to_float

MIN_PANEL_WIDTH = 400
MARGIN, CAPTION_HEIGHT = 8, 28
BACKGROUND_COLOR, TEXT_COLOR = (24, 24, 24), (235, 235, 235)


def draw_comparison(panels: Mapping[str, np.ndarray]) -> Image.Image:
    """Draw the equally sized light fields in `panels` side by side, each under its caption.

    A panel shows the center view, and below it the EPI slice of its middle row. In a consistent light field, edges in
    the EPI are straight lines whose slope is the disparity.
    """
    first = next(iter(panels.values()))
    (row_count, column_count, height, width), gain = first.shape[:4], _compute_display_gain(first)
    zoom = max(1, round(MIN_PANEL_WIDTH / width))
    view_size = width * zoom, height * zoom
    epi_size = width * zoom, column_count * max(6, 3 * zoom)
    image_width = (view_size[0] + MARGIN) * len(panels) + MARGIN
    image_height = CAPTION_HEIGHT + view_size[1] + epi_size[1] + 2 * MARGIN
    image = Image.new("RGB", (image_width, image_height), BACKGROUND_COLOR)
    for index, (caption, lightfield) in enumerate(panels.items()):
        left = MARGIN + index * (view_size[0] + MARGIN)
        ImageDraw.Draw(image).text((left, 6), caption, TEXT_COLOR, ImageFont.load_default(15))
        view = to_pil_image(lightfield[row_count // 2, column_count // 2], gain)
        epi = to_pil_image(lightfield[row_count // 2, :, height // 2], gain)
        image.paste(view.resize(view_size, Image.Resampling.NEAREST), (left, CAPTION_HEIGHT))
        image.paste(epi.resize(epi_size, Image.Resampling.NEAREST), (left, CAPTION_HEIGHT + view_size[1] + MARGIN))
    return image


def save_view_animation(lightfield: np.ndarray, path: Path | BinaryIO) -> None:
    """Save to `path` an animation of the views of `lightfield` in serpentine order, forward and then in reverse.

    Incorrect views appear as jumps.
    """
    (row_count, column_count), gain = lightfield.shape[:2], _compute_display_gain(lightfield)
    views = [
        lightfield[row, column] for row in range(row_count) for column in range(column_count)[:: -1 if row % 2 else 1]
    ]
    # All frames share one palette; otherwise the colors would flicker.
    palette = to_pil_image(lightfield[row_count // 2, column_count // 2], gain).convert("RGB").quantize()
    images = (to_pil_image(view, gain).convert("RGB") for view in views)
    frames = [image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images]
    frames[0].save(path, save_all=True, append_images=frames[1:] + frames[-2:0:-1], duration=60, loop=0)


def to_pil_image(pixels: np.ndarray, gain: float = 1) -> Image.Image:
    return Image.fromarray(quantize_array(to_float(pixels) * gain, np.dtype(np.uint8)))


def _compute_display_gain(lightfield: np.ndarray) -> float:
    """Return the gain that the engine applies to `lightfield`, without which 12 bits in a uint16 would look black."""
    intensity_range = IntensityRange.from_frame(lightfield, bits=None)
    return intensity_range.max_value / intensity_range.white_level
