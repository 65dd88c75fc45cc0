"""A network's input and output geometry: spatial super-resolution adds pixels, and angular adds views."""

from dataclasses import dataclass

import numpy as np

from .errors import InputError
from .image import downsample_bicubic, quantize_array, to_float, upsample_bicubic


@dataclass(frozen=True)
class Geometry:
    views_in: int
    views_out: int
    scale: int

    def __post_init__(self) -> None:
        is_valid_spatial = self.views_out == self.views_in >= 1
        is_valid_angular = self.views_out > self.views_in >= 2 and (self.views_out - 1) % (self.views_in - 1) == 0
        if self.scale < 1 or not (is_valid_spatial or is_valid_angular):
            raise InputError(
                f"{self} is not supported; expected scale >= 1, and views_out == views_in >= 1 (spatial "
                "super-resolution), or views_out - 1 a multiple of views_in - 1 (angular super-resolution from evenly "
                "spaced views that include the corners)"
            )

    @property
    def is_angular(self) -> bool:
        return self.views_out > self.views_in

    @property
    def view_step(self) -> int:
        """The difference in output view index between two adjacent input views."""
        return (self.views_out - 1) // (self.views_in - 1) if self.is_angular else 1

    def get_usable_grid_size(self, lightfield: np.ndarray) -> int:
        """Return the size of the largest central square, up to `views_out`, that has evenly spaced input views."""
        size = max(self.views_in, min(*lightfield.shape[:2], self.views_out))
        return size - (size - 1) % (self.views_in - 1) if self.is_angular else size

    def select_input_views(self, lightfield: np.ndarray) -> np.ndarray:
        """Return the views of `lightfield` that the network takes: the central square, or evenly spaced views of it."""
        grid_size = self.get_usable_grid_size(lightfield)
        step = (grid_size - 1) // (self.views_in - 1) if self.is_angular else 1
        return crop_central_views(lightfield, grid_size)[::step, ::step]

    def make_network_input(self, ground_truth: np.ndarray) -> np.ndarray:
        """Return the low-resolution input for `ground_truth`, which is FP32 with H and W divisible by `scale`."""
        planes = np.moveaxis(self.select_input_views(ground_truth), (2, 3), (-2, -1))
        return np.moveaxis(downsample_bicubic(planes, self.scale), (-2, -1), (2, 3))

    def interpolate_baseline(self, frame: np.ndarray) -> np.ndarray:
        """Upsample `frame` without a network: bicubic within each view, and bilinear between the views."""
        result = to_float(frame)
        if self.scale > 1:
            planes = upsample_bicubic(np.moveaxis(result, (2, 3), (-2, -1)), self.scale)
            result = np.moveaxis(planes, (-2, -1), (2, 3))
        if self.is_angular:
            distances = np.arange(self.views_out)[:, None] / self.view_step - np.arange(self.views_in)
            weights = np.maximum(0, 1 - np.abs(distances)).astype(np.float32)
            result = np.einsum("ua,vb,ab...->uv...", weights, weights, result, optimize=True)
        return quantize_array(result, frame.dtype)


def crop_central_views(lightfield: np.ndarray, grid_size: int) -> np.ndarray:
    rows, columns = lightfield.shape[:2]
    if min(rows, columns) < grid_size:
        raise InputError(f"the light field has {rows}x{columns} views; expected {grid_size}x{grid_size} or more")
    top, left = (rows - grid_size) // 2, (columns - grid_size) // 2
    return lightfield[top : top + grid_size, left : left + grid_size]
