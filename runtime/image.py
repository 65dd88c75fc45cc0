"""Light fields in memory: validation, channel layout, intensity scaling, color conversion and bicubic resizing."""

import functools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .errors import InputError

Array = Any  # a NumPy or CuPy array
ToHost = Callable[[Array], np.ndarray]

MAX_ELEMENT_COUNT = 2**32  # 5x5 RGB views of 7,500 x 7,500 pixels
FLOAT_RANGE = (-0.5, 2.0)  # allows for a filter's overshoot; beyond it, the scale is wrong
# The slice of each channel order that gives R, G and B.
CHANNEL_ORDERS = {"rgb": slice(0, 3), "rgba": slice(0, 3), "bgr": slice(2, None, -1), "bgra": slice(2, None, -1)}
# YCbCr as MATLAB's rgb2ycbcr defines it, on a scale of 0 to 1.
RGB_TO_YCBCR = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112.0], [112.0, -93.786, -18.214]]) / 255
YCBCR_OFFSETS = np.array([16, 128, 128]) / 255
NEUTRAL_CHROMA = 128 / 255
YCBCR_TO_RGB = np.linalg.inv(RGB_TO_YCBCR)
RGB_OFFSETS = -YCBCR_TO_RGB @ YCBCR_OFFSETS


class ColorSpace(NamedTuple):
    """A color's stored values as `matrix` @ RGB + `black`."""

    matrix: tuple[tuple[float, ...], ...] = ((1, 0, 0), (0, 1, 0), (0, 0, 1))
    black: tuple[float, ...] = (0, 0, 0)


class SubsampledChroma(NamedTuple):
    """The chroma of a 4:2:0 frame."""

    planes: Array  # (U, V, H / 2, W / 2, 2)
    origin: tuple[float, float]  # the luma coordinates (y, x) of the first sample
    color_space: ColorSpace


def check_size(shape: tuple[int, ...], label: object) -> None:
    if math.prod(shape) > MAX_ELEMENT_COUNT:
        raise InputError(f"{label} would be {'x'.join(map(str, shape))}, over the limit of 2^32 values; crop the input")


def check_lightfield(frame: Array, label: object = "the frame") -> None:
    if frame.shape[4:] not in ((), (3,)) or frame.ndim < 4 or 0 in frame.shape:
        raise InputError(f"{label} has shape {frame.shape}; expected (U, V, H, W) luma or (U, V, H, W, 3) RGB")
    if frame.dtype.kind != "f" and frame.dtype.name not in ("uint8", "uint16"):
        raise InputError(f"{label} has dtype {frame.dtype}; convert it to uint8, uint16, or float in [0, 1]")
    if frame.dtype.kind == "f":
        low, high = float(frame.min()), float(frame.max())
        if not math.isfinite(low + high):
            raise InputError(f"{label} contains NaN or infinity; replace those pixels")
        if low < FLOAT_RANGE[0] or high > FLOAT_RANGE[1]:
            raise InputError(
                f"{label} has range [{low:g}, {high:g}], but floats must be in [0, 1]; rescale it (/ 255?)"
            )


def validate_frame(frame: Array, channel_order: str) -> Array:
    """Raise unless `frame` is a valid light field in `channel_order`. Return it as `select_color_channels` does."""
    pixels = select_color_channels(frame, channel_order)
    check_lightfield(squeeze_gray_channel(pixels))
    return pixels


def select_color_channels(frame: Array, channel_order: str) -> Array:
    """Return `frame`, without a copy, in the engine's layout: (U, V, H, W, C) with one gray channel, or R, G and B."""
    if frame.ndim == 4:
        return frame[..., None]
    if frame.ndim != 5 or frame.shape[4] not in (1, len(channel_order)):
        hint = "; for a fourth channel, pass channels='bgra' or 'rgba'" if frame.shape[4:] == (4,) else ""
        raise InputError(
            f"the frame has shape {frame.shape}; "
            f"expected (U, V, H, W) luma or (U, V, H, W, {len(channel_order)}) {channel_order.upper()}{hint}"
        )
    return frame if frame.shape[4] == 1 else frame[..., CHANNEL_ORDERS[channel_order]]


def squeeze_gray_channel(pixels: Array) -> Array:
    return pixels[..., 0] if pixels.shape[4] == 1 else pixels


def flatten_views(frame: Any) -> list[Any]:
    """Return the arrays in `frame`, which is one array, or a flat or nested list of views."""
    return [view for item in frame for view in flatten_views(item)] if isinstance(frame, list | tuple) else [frame]


def stack_views(xp: ModuleType, frame: Any, to_array: Callable[[Any], Array]) -> Array:
    """Convert `frame` to one array of the module `xp`. A flat list of views is a square grid in row-major order."""
    if not isinstance(frame, list | tuple):
        return to_array(frame)
    stacked = _stack_nested(xp, frame, to_array)
    grid_size = math.isqrt(len(stacked))
    is_flat_list = stacked.ndim == 3 or (stacked.ndim == 4 and stacked.shape[-1] in (1, 3, 4))
    if is_flat_list and grid_size * grid_size == len(stacked):
        return stacked.reshape(grid_size, grid_size, *stacked.shape[1:])
    return stacked


def _stack_nested(xp: ModuleType, views: Any, to_array: Callable[[Any], Array]) -> Array:
    if views is None:
        raise InputError("a view of the frame is None; pass an image for every camera")
    if not isinstance(views, list | tuple):
        return to_array(views)
    arrays = [_stack_nested(xp, item, to_array) for item in views]
    if len(types := sorted({f"{array.dtype} {array.shape}" for array in arrays})) != 1:
        raise InputError(f"the frame's views are {' and '.join(types) or 'missing'}; expected one dtype and shape")
    stacked = xp.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    for index, array in enumerate(arrays):
        stacked[index] = array
    return stacked


def get_full_scale(dtype: np.dtype[Any]) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def to_float(values: Array) -> Array:
    return values.astype(np.float32) / np.float32(get_full_scale(values.dtype))


def quantize_array(values: Array, dtype: np.dtype[Any]) -> Array:
    """Clip the float `values` to [0, 1], and convert them to the full range of `dtype`."""
    values = np.clip(values, 0, 1)
    return (values if dtype.kind == "f" else np.rint(values * get_full_scale(dtype))).astype(dtype, copy=False)


def extract_planes(frame: Array) -> dict[str, Array]:
    """Return the FP32 "luma", (U, V, H, W), and for an RGB `frame` also "chroma", (U, V, 2, H, W)."""
    frame = to_float(frame)
    if frame.ndim == 4:
        return {"luma": frame}
    luma, *chroma = _apply_color_matrix([frame[..., channel] for channel in range(3)], RGB_TO_YCBCR, YCBCR_OFFSETS)
    return {"luma": luma, "chroma": np.stack(chroma, -3)}


def convert_to_rgb_planes(luma: Array, chroma: Array) -> Iterator[Array]:
    return _apply_color_matrix([luma, chroma[..., 0, :, :], chroma[..., 1, :, :]], YCBCR_TO_RGB, RGB_OFFSETS)


def _apply_color_matrix(channels: list[Array], matrix: np.ndarray, offsets: np.ndarray) -> Iterator[Array]:
    for weights, offset in zip(matrix.tolist(), offsets.tolist(), strict=True):
        plane = channels[0] * weights[0]
        plane += channels[1] * weights[1]
        plane += channels[2] * weights[2]
        plane += offset
        yield plane


def upsample_bicubic(planes: Array, scale: int) -> Array:
    """Upsample the last two axes of `planes` by `scale`, as PyTorch and OpenCV do: a = -0.75, replicate padding."""
    taps = compute_upsampling_taps(scale)[..., None]
    for _ in range(2):
        # Each pass filters the second-last axis, so that the inner loops run over whole rows.
        planes = planes.swapaxes(-1, -2)
        *outer, height, width = planes.shape
        padded = planes.take(np.arange(-2, height + 2).clip(0, height - 1), -2)[..., None, :]
        planes = padded[..., :height, :, :] * taps[0]
        for tap in range(1, 5):
            planes += padded[..., tap : tap + height, :, :] * taps[tap]
        planes = planes.reshape(*outer, height * scale, width)
    return planes


def downsample_bicubic(planes: np.ndarray, scale: int) -> np.ndarray:
    """Downsample the last two axes of `planes` by `scale`: a = -0.5, antialiased, symmetric padding.

    This equals MATLAB's imresize, with which the published benchmarks make their inputs.
    """
    if scale == 1:
        return planes
    padding = 3 * scale // 2
    taps = evaluate_cubic_kernel((np.arange(-padding, scale + padding) + 0.5) / scale - 0.5, -0.5) / scale
    for _ in range(2):
        padded = np.pad(planes, [(0, 0)] * (planes.ndim - 1) + [(padding, padding)], "symmetric")
        windows = np.lib.stride_tricks.sliding_window_view(padded, len(taps), -1)[..., ::scale, :]
        planes = (windows @ taps).swapaxes(-1, -2)
    return planes


@functools.cache
def compute_upsampling_taps(scale: int) -> np.ndarray:
    """Return [tap, phase]: the weights of the five input pixels around each of a pixel's `scale` output pixels."""
    phases = (np.arange(scale) + 0.5) / scale - 0.5
    return evaluate_cubic_kernel(phases - np.arange(-2, 3)[:, None], -0.75)


def evaluate_cubic_kernel(distance: np.ndarray, a: float) -> np.ndarray:
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.select([d <= 1, d < 2], [near, far]).astype(np.float32)
