"""Draws a rig's residuals before and after rectification."""

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from runtime.image import to_float
from runtime.rig import Camera

from ..previews import BACKGROUND_COLOR, CAPTION_HEIGHT, MARGIN, TEXT_COLOR, to_pil_image
from .estimation import RigEstimate

PANEL_SIZE = 760  # pixels on the longer side
MAX_DRAWN_RESIDUALS = 1500
ERROR_COLORS = {0.25: "lime", 1.0: "yellow", np.inf: "red"}  # keyed by the upper limit in pixels
LEGEND = "Background: the mean of all views. Lines: residuals, to scale. Green: under 0.25 px. Yellow: under 1 px."
UNCORRECTED = Camera(homography=np.eye(3).tolist(), gain=(1, 1, 1), lens=None)


def describe_residuals(residuals: np.ndarray) -> str:
    median, percentile_90 = np.nanquantile(np.linalg.norm(residuals, axis=-1), [0.5, 0.9])
    return f"median {median:.2f} px, 90th percentile {percentile_90:.2f} px"


def draw_residuals(estimate: RigEstimate, lightfield: np.ndarray) -> Image.Image:
    """Draw the raw and the rectified `lightfield` side by side, with a line from each point to where it should be."""
    zoom = PANEL_SIZE / max(estimate.rig.size)
    height, width = (max(1, round(length * zoom)) for length in estimate.rig.size)
    views = [
        cv2.resize(to_float(view), (width, height), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
        for row in lightfield
        for view in row
    ]
    panels = {
        "before": ([UNCORRECTED] * len(views), estimate.residuals_before),
        "after": ([camera for row in estimate.rig.cameras for camera in row], estimate.residuals_after),
    }
    image = Image.new("RGB", (2 * width + 3 * MARGIN, height + 2 * CAPTION_HEIGHT), BACKGROUND_COLOR)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    draw.text((MARGIN, CAPTION_HEIGHT + height + 6), LEGEND, TEXT_COLOR, font)
    for index, (name, (cameras, residuals)) in enumerate(panels.items()):
        panel = to_pil_image(_average_views(views, cameras, zoom)).convert("RGB")
        _draw_vectors(panel, estimate.tracks.positions, residuals, zoom)
        left = MARGIN + index * (width + MARGIN)
        image.paste(panel, (left, CAPTION_HEIGHT))
        draw.text((left, 6), f"{name}: {describe_residuals(residuals)}", TEXT_COLOR, font)
    return image


def _average_views(views: list[np.ndarray], cameras: list[Camera], zoom: float) -> np.ndarray:
    """Return the mean of `views`, which are scaled by `zoom`, as `cameras` rectify them."""
    y, x = (np.indices(views[0].shape[:2], np.float32) + 0.5) / zoom - 0.5
    total = np.zeros_like(views[0])
    for view, camera in zip(views, cameras, strict=True):
        map_x, map_y = ((coordinate + 0.5) * zoom - 0.5 for coordinate in camera.project(x, y))
        warped = cv2.remap(view, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        total += warped * np.array(camera.gain if view.ndim == 3 else camera.gain[1], np.float32)
    return total / max(total.max(), 1e-12)


def _draw_vectors(panel: Image.Image, positions: np.ndarray, residuals: np.ndarray, zoom: float) -> None:
    is_seen = np.isfinite(residuals[..., 0])
    sample = np.random.default_rng(0).permutation(int(is_seen.sum()))[:MAX_DRAWN_RESIDUALS]
    draw = ImageDraw.Draw(panel)
    for position, residual in zip(positions[is_seen][sample], residuals[is_seen][sample], strict=True):
        color = next(color for limit, color in ERROR_COLORS.items() if np.hypot(*residual) < limit)
        start, end = ((position + 0.5) * zoom).tolist(), ((position - residual + 0.5) * zoom).tolist()
        draw.line([*start, *end], color)
        draw.circle(start, 1.5, color)
