"""The cost model that finds the tile and the batch which cover a frame with the fewest pixels. It runs no network."""

import itertools
import math
from collections.abc import Sequence

from runtime.gpu import Gpu
from runtime.manifest import Manifest
from runtime.tiling.plan import Tiling

Size = tuple[int, int]

MIN_TILE_TO_OVERLAP_RATIO = 4  # also applies to the margin
MIN_REPORTED_OVERHEAD = 1.4
PIXELS_PER_SM = 3 * 64  # three thread blocks of 64 pixels: enough warps to hide the latency of loads


def find_cheapest_tile(frame_size: Size, overlap: int, margin: int, multiple: int, max_pixels: int) -> Size | None:
    """Return the tile that computes the fewest pixels for `frame_size`, or None if every tile exceeds `max_pixels`."""
    heights, widths = (_list_tile_lengths(length, overlap, margin, multiple) for length in frame_size)

    def count_pixels(tile: Size) -> int:
        height, width = tile
        return heights[height] * height * widths[width] * width

    tiles = (tile for tile in itertools.product(heights, widths) if math.prod(tile) <= max_pixels)
    return min(tiles, key=count_pixels, default=None)


def find_largest_batch(tile_count: int, max_batch: int) -> int:
    """Return the largest batch size up to `max_batch` that divides `tile_count`, so that no batch is padded."""
    return max(batch for batch in range(1, min(tile_count, max_batch) + 1) if tile_count % batch == 0)


def compute_saturating_batch(pixels_per_tile: int, gpu: Gpu | None) -> int:
    """Return the smallest batch size that occupies every SM of `gpu`. `pixels_per_tile` counts all views."""
    return math.ceil(gpu.multiprocessors * PIXELS_PER_SM / pixels_per_tile) if gpu else 1


def compute_overhead(tiling: Tiling, batch: int, frame_size: Sequence[int]) -> float:
    """Return the ratio of computed pixels, including the padding of the last batch, to those of `frame_size`."""
    padded_tile_count = math.ceil(tiling.count_tiles(frame_size) / batch) * batch
    return padded_tile_count * math.prod(tiling.tile) / math.prod(frame_size)


def format_frame_hint(manifest: Manifest, frame_size: Sequence[int]) -> str | None:
    """Return a hint to use `--frame`, if the overhead for `frame_size` is high and a larger tile would lower it."""
    tiling = Tiling.from_manifest(manifest)
    overhead = compute_overhead(tiling, manifest.recipe.batch, frame_size)
    if overhead < MIN_REPORTED_OVERHEAD or tiling.count_tiles(frame_size) == 1:
        return None
    size = "x".join(map(str, frame_size))
    return (
        f"This bundle computes {overhead:.2f} times the pixels of a {size} frame; build with --frame {size} for fewer"
    )


def _list_tile_lengths(frame_length: int, overlap: int, margin: int, multiple: int) -> dict[int, int]:
    """Return {tile length: tile count}, with the shortest length that covers `frame_length` at each count."""
    min_length = MIN_TILE_TO_OVERLAP_RATIO * max(overlap, margin, 1)
    tile_counts: dict[int, int] = {}
    for count in itertools.count(1):
        required_length = (frame_length + 2 * margin + (count - 1) * overlap) / count
        tile_counts.setdefault(multiple * math.ceil(max(required_length, min_length) / multiple), count)
        if required_length <= min_length:
            break
    return tile_counts
