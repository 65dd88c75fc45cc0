"""Reduces a frame to what the checks measure: one channel, sparse samples, and filtered or downsampled views."""

import math

import numpy as np

from ..exposure import measure_view_levels
from ..image import Array, ToHost

SAMPLE_COUNT = 32  # along each axis of a view
GREEN_PREFERENCE = np.array([1, 3, 1])  # another channel is used only if it has this many times the contrast


def sample_views(frame: Array, to_host: ToHost = np.asarray) -> tuple[np.ndarray, int]:
    """Return FP32 (U, V, y, x) samples of `frame`, (U, V, H, W[, C]), and the index of the channel they are from."""
    stride_y, stride_x = (math.ceil(length / SAMPLE_COUNT) for length in frame.shape[2:4])
    samples = to_host(frame[:, :, ::stride_y, ::stride_x])
    planes = np.moveaxis(samples.reshape(*samples.shape[:4], -1), 4, 0).astype(np.float32, order="C")
    channel = int((GREEN_PREFERENCE * list(map(measure_contrast, planes))).argmax()) if len(planes) == 3 else 0
    return planes[channel], channel


def measure_contrast(samples: np.ndarray) -> float:
    return float(np.abs(samples - samples.mean()).mean()) + 1e-12


def extract_gray(lightfield: np.ndarray) -> np.ndarray:
    """Return one channel of `lightfield`, with hot pixels clipped, since one can outweigh all of a dim view."""
    gray = np.ascontiguousarray(lightfield if lightfield.ndim == 4 else lightfield[..., sample_views(lightfield)[1]])
    limit = 2 * max(measure_view_levels(gray))
    return np.minimum(gray, gray.dtype.type(limit)) if 0 < limit < gray.max() else gray


def compute_block_means(images: np.ndarray, size: int) -> np.ndarray:
    """Average the last two axes of `images` in `size` x `size` blocks, as FP32. Incomplete blocks are discarded."""
    if size == 1:
        return images.astype(np.float32)
    outer = images.shape[:-2]
    rows, columns = (length // size for length in images.shape[-2:])
    row_sums = images[..., : rows * size, : columns * size].reshape(*outer, rows, size, -1).sum(-2, np.float32)
    means = row_sums.reshape(-1, size) @ np.full(size, 1 / size**2, np.float32)
    return means.reshape(*outer, rows, columns)


def smooth_images(images: np.ndarray) -> np.ndarray:
    """Filter the last two axes of `images` with [1, 2, 1] / 4, which removes one pixel from each edge."""
    images = images[..., :-2] + 2 * images[..., 1:-1] + images[..., 2:]
    return (images[..., :-2, :] + 2 * images[..., 1:-1, :] + images[..., 2:, :]) / 16
