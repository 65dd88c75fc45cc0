"""LFAMF's most expensive convolutions with fewer multiplications, for CPUs, where multiplications dominate the time.

They add memory traffic, which on a GPU would outweigh the saving. INT8 quantization replaces them with standard ones.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..fusing import Convolution

TAP_COUNT = 3
MAX_SEGMENT_LENGTH = 4  # views per polynomial; each additional view would about triple the rounding error
MAX_CHUNK_ELEMENTS = 2**25  # pixels are processed in chunks, since the transformed views are over twice as large


class CrossConvolution(Convolution):
    """A per-view 3x3 convolution with zero corners, computed as a 3x1 plus a 1x3."""

    def forward(self, x: Tensor, dilation: Sequence[int] | None = None) -> Tensor:
        kernel = self.weight.squeeze(2)
        column = kernel[..., 1:2]
        row = kernel[..., 1:2, :] * kernel.new_tensor([1, 0, 1])  # the column includes the center tap
        # ONNX Runtime uses its blocked layout, and fuses the sum, only for 2-D convolutions.
        views = x.transpose(1, 2).flatten(0, 1)
        views = F.conv2d(views, column, self.bias, padding=(1, 0)) + F.conv2d(views, row, padding=(0, 1))
        return views.unflatten(0, (len(x), -1)).transpose(1, 2)


class GridConvolution(Convolution):
    """A 3x3xk convolution on [batch, channel, u, v, pixel], by the Winograd (Toom-Cook) method along u and v.

    It needs 121 channel matmuls instead of 441 on 7x7 views, and 16 instead of 36 on 2x2 views.
    """

    def forward(self, x: Tensor, dilation: Sequence[int] | None = None) -> Tensor:
        input_transform, filter_transform, output_transform = map(x.new_tensor, compute_winograd_matrices(x.shape[2]))
        point_count = len(input_transform)
        kernels = _transform_grid(filter_transform, self.weight.permute(2, 3, 0, 1, 4).flatten(2, 3)[None])
        kernels = kernels.reshape(-1, self.weight.shape[1], self.weight.shape[4])
        halo = self.padding[2]
        batch, channels, _, _, pixels = x.shape
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // (batch * point_count**2 * channels))

        chunks = []
        for start in range(0, pixels, chunk_size):
            before = min(start, halo)
            values = _transform_grid(input_transform, x[..., start - before : start + chunk_size + halo].movedim(1, 3))
            products = F.conv1d(values.flatten(1, 3), kernels, padding=halo, groups=point_count**2)
            views = _transform_grid(output_transform, products.unflatten(1, (point_count, point_count, -1)))
            chunks.append(views[..., before : before + chunk_size].movedim(3, 1))
        y = torch.cat(chunks, -1)
        return y if self.bias is None else y + self.bias.reshape(-1, 1, 1, 1)


def compute_winograd_matrices(view_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the input, filter and output transforms (B, G, A) for `view_count` views and 3 taps.

    `A @ ((B @ x) * (G @ w))` is the correlation of x with w. A convolution is a polynomial product: each segment of
    views, and the taps, are evaluated at as many points as their product has coefficients. The pointwise products are
    interpolated, and the segments are combined by overlap-add.
    """
    input_transform, filter_transform, output_transform = [], [], []
    for segment in np.array_split(np.arange(view_count), math.ceil(view_count / MAX_SEGMENT_LENGTH)):
        point_count = len(segment) + TAP_COUNT - 1
        before, after = segment[0], view_count - 1 - segment[-1]
        input_transform.append(np.pad(_compute_vandermonde(point_count, len(segment)), [(0, 0), (before, after)]))
        filter_transform.append(_compute_vandermonde(point_count, TAP_COUNT)[:, ::-1])
        interpolation = np.linalg.inv(_compute_vandermonde(point_count, point_count))
        # The first and last outputs are outside the grid.
        output_transform.append(np.pad(interpolation, [(before, after), (0, 0)])[1:-1])
    return np.vstack(input_transform), np.vstack(filter_transform), np.hstack(output_transform)


def _compute_vandermonde(point_count: int, coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a homogeneous polynomial at `point_count` points on a half circle.

    These points give less rounding error than any on a line.
    """
    angles = np.linspace(0, np.pi, point_count, endpoint=False)[:, None]
    powers = np.arange(coefficient_count)
    return np.cos(angles) ** powers[::-1] * np.sin(angles) ** powers


def _transform_grid(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply `matrix` along the u and v axes of `x`, [batch, u, v, channel, pixel]."""
    batch, rows, columns, channels, pixels = x.shape
    x = matrix @ x.reshape(batch, rows, -1)
    x = matrix @ x.reshape(batch * len(matrix), columns, -1)
    return x.reshape(batch, len(matrix), len(matrix), channels, pixels)
