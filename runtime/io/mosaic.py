"""Mosaics, which hold all views in one image: side by side, (u h) by (v w), or as macro-pixels, (h u) by (w v)."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..errors import InputError
from .atomic_write import FileMarker
from .common import LayoutHints, MosaicSpec, ReadResult, format_shape

LAYOUTS = {"views": "side by side in a mosaic", "macropixels": "as macro-pixels"}
MOSAIC_MARKER = FileMarker("mosaic")
LYTRO_ESLF = MosaicSpec("macropixels", (14, 14))
TOOLBOX_ESLF_SIZE = 15  # views per axis in an export from the Light Field Toolbox
VIEW_COUNTS = range(2, 33)  # the candidates along each axis
MIN_VIEW_SIZE = 8
MAX_MACROPIXEL_SIZE = 17
MIN_LENSLET_SIZE, MAX_RIM_BRIGHTNESS = 8, 0.75  # pixels; the brightness is relative to the lenslet's middle
SAMPLED_LINE_COUNT = 256
SCORE_THRESHOLD = 2.0


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise InputError(f"mosaic must be {' or '.join(LAYOUTS)}, got '{layout}'")


def unpack_mosaic(image: np.ndarray, source: Path, hints: LayoutHints, comment: str = "") -> ReadResult:
    """Split `image` by the layout that `hints` and `comment` declare, or else by the detected or default one."""
    if spec := get_declared_spec(image, hints, comment):
        return ReadResult(split_mosaic(image, spec, source), LAYOUTS[spec.layout], mosaic_spec=spec)
    spec = detect_spec(image, hints) or _get_default_spec(image, source, hints)
    if spec is None:
        raise InputError(
            f"{source} has no detectable mosaic layout; "
            "pass --mosaic views or --mosaic macropixels, and --views N (in Python, mosaic= and views=)"
        )
    if not hints.views and spec.grid[0] != spec.grid[1] and spec != hints.default_mosaic:
        raise InputError(
            f"{source} appears to have {format_shape(spec.grid)} views, but a periodic texture can appear the same; "
            f"specify its rows and columns, as in --views {format_shape(spec.grid)}"
        )
    return ReadResult(split_mosaic(image, spec, source), LAYOUTS[spec.layout], is_grid_inferred=True, mosaic_spec=spec)


def split_mosaic(image: np.ndarray, spec: MosaicSpec, source: Path) -> np.ndarray:
    rows, columns = spec.grid
    if image.shape[0] % rows or image.shape[1] % columns:
        raise InputError(
            f"{source} is {format_shape(image.shape[:2])}, which is not {rows}x{columns} equal views; check --views"
        )
    height, width, channels = image.shape[0] // rows, image.shape[1] // columns, image.shape[2:]
    if spec.layout == "views":
        return np.moveaxis(image.reshape(rows, height, columns, width, *channels), 2, 1)
    return np.moveaxis(image.reshape(height, rows, width, columns, *channels), (1, 3), (0, 1))


def join_views(lightfield: np.ndarray, layout: str) -> np.ndarray:
    rows, columns, height, width, *channels = lightfield.shape
    image = np.moveaxis(lightfield, 1, 2) if layout == "views" else np.moveaxis(lightfield, (0, 1), (1, 3))
    return image.reshape(rows * height, columns * width, *channels)


def format_mosaic_comment(lightfield: np.ndarray, layout: str) -> str:
    """Return the comment that records `layout`. It includes the view size, so that cropping invalidates it."""
    return f"{MOSAIC_MARKER.text}: {format_shape(lightfield.shape[:4])} {layout}"


def get_declared_spec(image: np.ndarray, hints: LayoutHints, comment: str) -> MosaicSpec | None:
    """Return the layout and grid in `hints`, completed from the `comment` that lftrt wrote in the file."""
    layout, grid = hints.mosaic, hints.views
    if match := re.search(rf"{MOSAIC_MARKER.text}: (\d+)x(\d+)x(\d+)x(\d+) ({'|'.join(LAYOUTS)})", comment):
        rows, columns, height, width = map(int, match.groups()[:4])
        if image.shape[:2] == (rows * height, columns * width):
            layout, grid = layout or match[5], grid or (rows, columns)
    return MosaicSpec(layout, grid) if layout and grid else None


def detect_spec(image: np.ndarray, hints: LayoutHints) -> MosaicSpec | None:
    """Detect the layout and grid of `image`, one axis at a time. Return None unless exactly one layout matches."""
    gray = image[..., 1] if image.ndim == 3 else image
    vertical, horizontal = (
        lines[:: max(1, len(lines) // SAMPLED_LINE_COUNT) | 1].astype(np.float32) for lines in (gray.T, gray)
    )
    row_counts, column_counts = ([count] for count in hints.views) if hints.views else (VIEW_COUNTS, VIEW_COUNTS)
    candidates = []
    for layout, compute_score in (("views", _score_periodicity), ("macropixels", _score_macropixels)):
        if hints.mosaic in (None, layout):
            rows = _detect_view_count(vertical, list(row_counts), compute_score)
            columns = _detect_view_count(horizontal, list(column_counts), compute_score)
            if rows and columns:
                candidates.append(MosaicSpec(layout, (rows, columns)))
    return candidates[0] if len(candidates) == 1 else None


def is_lytro(source: Path) -> bool:
    return "eslf" in source.name.lower()


def _get_default_spec(image: np.ndarray, source: Path, hints: LayoutHints) -> MosaicSpec | None:
    if is_lytro(source) and not hints.views and not any(length % TOOLBOX_ESLF_SIZE for length in image.shape[:2]):
        return None  # the name fits both grids
    default = LYTRO_ESLF if is_lytro(source) else hints.default_mosaic
    return default and MosaicSpec(hints.mosaic or default.layout, hints.views or default.grid)


def _detect_view_count(
    lines: np.ndarray, counts: list[int], compute_score: Callable[[np.ndarray, int], float]
) -> int | None:
    """Select the view count along `lines` from `counts`. 8 views also score as 4, so take the largest multiple."""
    length = lines.shape[1]
    divisors = [count for count in counts if count > 1 and length % count == 0]
    scores = {count: compute_score(lines, count) for count in divisors if length // count >= max(MIN_VIEW_SIZE, count)}
    significant = [count for count, score in scores.items() if score > SCORE_THRESHOLD]
    if not significant:
        return None
    best = max(significant, key=scores.__getitem__)
    return max(count for count in significant if count % best == 0)


def _score_periodicity(lines: np.ndarray, view_count: int) -> float:
    """Return the self-matching cost of `lines` at a shift of 1/2 to 3/4 of a view, over that at one whole view."""

    def compute_cost(shift: int) -> float:
        return float(np.abs(lines[:, shift:] - lines[:, :-shift]).mean())

    period = lines.shape[1] // view_count
    period_cost = compute_cost(period) + 1e-9
    shifts = range(period * 3 // 4, (period - 1) // 2, -1)
    if compute_cost(shifts[0]) < SCORE_THRESHOLD * period_cost:
        return 0
    # Macro-pixels match at every multiple of their size, and one of these shifts is such a multiple.
    return min(map(compute_cost, shifts[:MAX_MACROPIXEL_SIZE])) / period_cost


def _score_macropixels(lines: np.ndarray, view_count: int) -> float:
    return max(_score_macropixel_edges(lines, view_count), _score_lenslet_rims(lines, view_count))


def _score_lenslet_rims(lines: np.ndarray, view_count: int) -> float:
    """Return the drop in brightness from a macro-pixel's middle to its ends, over its variation between macro-pixels.

    Dark rims hide the edges between macro-pixels.
    """
    profiles = lines.mean(0).reshape(-1, view_count)
    profiles = profiles / (np.abs(profiles).mean(1, keepdims=True) + 1e-9)
    profile, margin = np.median(profiles, 0), view_count // 4
    middle, rim = profile[margin : view_count - margin].min(), profile[[0, -1]].max()
    if view_count < MIN_LENSLET_SIZE or rim > MAX_RIM_BRIGHTNESS * middle:
        return 0
    return float((middle - rim) / ((profiles - profile).std() + 1e-9))


def _score_macropixel_edges(lines: np.ndarray, view_count: int) -> float:
    """Return the gradient of `lines` between macro-pixels, over the largest gradient within one."""
    gradients = np.abs(np.diff(lines)).mean(0)
    *within, between = (np.median(gradients[phase::view_count]) for phase in range(view_count))
    return float(between / (max(within) + 1e-9))
