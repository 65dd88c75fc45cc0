"""Tile processing on a GPU. The kernels index frames and results by stride, so neither is ever copied."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..environment import import_optional
from ..image import RGB_OFFSETS, RGB_TO_YCBCR, YCBCR_OFFSETS, YCBCR_TO_RGB, Array, compute_upsampling_taps
from .plan import AxisTiling
from .processor import Crop, TileProcessor

Tables = TypeVar("Tables")


class KernelSource(NamedTuple):
    """The arguments of CuPy's `ElementwiseKernel`. T is the frame's dtype."""

    name: str
    inputs: str
    outputs: str
    body: str
    preamble: str = ""


def _generate_color_conversion(name: str, matrix: np.ndarray, offsets: np.ndarray) -> str:
    """Return the source of the device function `name`, which computes `matrix` @ p + `offsets`."""
    rows = (
        f"{a:.9f}f * p.x + {b:.9f}f * p.y + {c:.9f}f * p.z + {offset:.9f}f"
        for (a, b, c), offset in zip(matrix, offsets, strict=True)
    )
    return f"__device__ float3 {name}(float3 p) {{ return make_float3({', '.join(rows)}); }}\n"


PREAMBLE = (
    _generate_color_conversion("to_ycbcr", RGB_TO_YCBCR, YCBCR_OFFSETS)
    + _generate_color_conversion("to_rgb", YCBCR_TO_RGB, RGB_OFFSETS)
    + """
// Remove the fastest-varying axis from a flat index, and return the position along it.
__device__ int pop_axis(unsigned &index, unsigned size) {
    int position = index % size;
    index /= size;
    return position;
}

// Return an element of a strided array.
template <typename Array, typename... Index>
__device__ auto &at(Array &array, Index... index) {
    const ptrdiff_t indices[] = {index...};
    return array[indices];
}

// Return three channels. If the frame has fewer, its last one is repeated.
template <typename Frame>
__device__ float3 load_pixel(Frame &frame, int u, int v, int y, int x) {
    int last = frame.shape()[4] - 1;
    return make_float3(at(frame, u, v, y, x, 0), at(frame, u, v, y, x, min(1, last)), at(frame, u, v, y, x, last));
}

__device__ float3 multiply(float3 p, float k) { return make_float3(p.x * k, p.y * k, p.z * k); }
__device__ float3 add(float3 p, float3 q) { return make_float3(p.x + q.x, p.y + q.y, p.z + q.z); }

__device__ float quantize(float value, float max_value, bool is_integer) {
    value = fminf(fmaxf(value, 0), max_value);
    return is_integer ? rintf(value) : value;
}
"""
)

# One thread per luma pixel, [batch_index, u, v, y, x]. Between these two parts, a kernel sets `p` to the frame's pixel.
EXTRACTION_PARAMETERS = (
    "raw int32 rows, raw int32 columns, int32 first_tile, float32 luma_unit, float32 luma_offset, "
    "float32 chroma_unit, float32 chroma_offset, bool is_rgb, bool has_chroma"
)
LOCATE_TILE_PIXEL = """
unsigned flat_index = i;
int x = pop_axis(flat_index, luma.shape()[4]), y = pop_axis(flat_index, luma.shape()[3]);
int v = pop_axis(flat_index, luma.shape()[2]), u = pop_axis(flat_index, luma.shape()[1]), batch_index = flat_index;
unsigned row = first_tile + batch_index;
int column = pop_axis(row, columns.shape()[0]);
y = at(rows, (int)row, y), x = at(columns, column, x);
"""
STORE_TILE_PIXEL = """
p = make_float3(p.x / luma_unit + luma_offset, p.y / chroma_unit + chroma_offset, p.z / chroma_unit + chroma_offset);
if (is_rgb) p = to_ycbcr(p);
luma[i] = p.x;
if (has_chroma) {
    int area = luma.shape()[3] * luma.shape()[4];
    ptrdiff_t cb_index = i + (ptrdiff_t)((unsigned)i / area) * area;
    chroma[cb_index] = p.y;
    chroma[cb_index + area] = p.z;
}
"""

# One thread per pixel of the batch's bounding box, [plane, y, x]. Each loops over the tiles, so no writes race.
BLEND_TILES = """
unsigned flat_index = i;
int x = left + pop_axis(flat_index, width), y = top + pop_axis(flat_index, height), plane = flat_index;
float sum = 0;
for (int batch_index = 0; batch_index < tile_count; ++batch_index) {
    unsigned row = first_tile + batch_index;
    int column = pop_axis(row, column_starts.size());
    int tile_y = y - row_starts[row] * scale, tile_x = x - column_starts[column] * scale;
    if (tile_y < 0 || tile_y >= outputs.shape()[2] || tile_x < 0 || tile_x >= outputs.shape()[3]) continue;
    float weight = at(row_weights, (int)row, tile_y) * at(column_weights, column, tile_x);
    sum += at(outputs, batch_index, plane, tile_y, tile_x) * weight;
}
at(planes, plane, y, x) += sum;
"""

# One thread per pixel of the result, [crop, y, x]. A row of `crops` is a Crop.
WRITE_OUTPUT = """
unsigned flat_index = i;
int x = pop_axis(flat_index, result.shape()[3]), y = pop_axis(flat_index, result.shape()[2]), crop = flat_index;
int u = at(crops, crop, 0), v = at(crops, crop, 1);
int source_y = y + at(crops, crop, 2), source_x = x + at(crops, crop, 3);
float3 p = make_float3(at(luma, u, v, source_y, source_x), 0, 0);
if (!isfinite(p.x)) overflow_flag[0] = true;
if (has_chroma) {
    p = to_rgb(make_float3(p.x, at(chroma, u, v, 0, source_y, source_x), at(chroma, u, v, 1, source_y, source_x)));
} else if (result.shape()[4] == 3) {
    // Chroma is linear in R, G and B, so upsample those instead. One of the five taps is always zero.
    int scale = taps.shape()[1], last_y = frame.shape()[2] - 1, last_x = frame.shape()[3] - 1;
    int first_tap_y = 2 * (y % scale) >= scale, first_tap_x = 2 * (x % scale) >= scale;
    float3 sum = make_float3(0, 0, 0);
    for (int tap_y = first_tap_y; tap_y < first_tap_y + 4; ++tap_y) {
        for (int tap_x = first_tap_x; tap_x < first_tap_x + 4; ++tap_x) {
            int sample_y = min(max(y / scale + tap_y - 2, 0), last_y);
            int sample_x = min(max(x / scale + tap_x - 2, 0), last_x);
            float weight = at(taps, tap_y, y % scale) * at(taps, tap_x, x % scale);
            sum = add(sum, multiply(load_pixel(frame, u, v, sample_y, sample_x), weight));
        }
    }
    sum = to_ycbcr(multiply(sum, 1 / luma_unit));
    p = to_rgb(make_float3(p.x, sum.y, sum.z));
}
const float channels[] = {p.x, p.y, p.z};
for (int channel = 0; channel < 3; ++channel) {
    if (channel >= result.shape()[4]) break;
    float value = quantize((channels[channel] - luma_offset) * luma_unit, max_value, is_integer);
    at(result, at(crops, crop, 4), at(crops, crop, 5), y, x, channel) = (T)value;
}
"""

# One thread per pair of Cb and Cr in the target, [crop, y, x]. Each is a weighted sum of 4x4 pairs in the source.
RESAMPLE_CHROMA = """
unsigned flat_index = i;
int x = pop_axis(flat_index, target.shape()[3]), y = pop_axis(flat_index, target.shape()[2]), crop = flat_index;
int u = at(crops, crop, 0), v = at(crops, crop, 1), top = at(crops, crop, 2), left = at(crops, crop, 3);
float3 sum = make_float3(0, 0, 0);
for (int tap_y = 0; tap_y < 4; ++tap_y) {
    for (int tap_x = 0; tap_x < 4; ++tap_x) {
        float3 p = load_pixel(source, u, v, top + at(rows, y, tap_y), left + at(columns, x, tap_x));
        sum = add(sum, multiply(p, at(row_weights, y, tap_y) * at(column_weights, x, tap_x)));
    }
}
at(target, at(crops, crop, 4), at(crops, crop, 5), y, x, 0) = quantize((sum.x - offset) * unit, 255, true);
at(target, at(crops, crop, 4), at(crops, crop, 5), y, x, 1) = quantize((sum.y - offset) * unit, 255, true);
"""

EXTRACT_KERNEL = KernelSource(
    "extract_tiles",
    f"raw T frame, {EXTRACTION_PARAMETERS}",
    "raw float32 luma, raw float32 chroma",
    f"{LOCATE_TILE_PIXEL} float3 p = load_pixel(frame, u, v, y, x); {STORE_TILE_PIXEL}",
)
BLEND_KERNEL = KernelSource(
    "blend_tiles",
    "raw float32 outputs, raw int32 row_starts, raw int32 column_starts, raw float32 row_weights, "
    "raw float32 column_weights, int32 scale, int32 first_tile, int32 tile_count, "
    "int32 top, int32 left, int32 height, int32 width",
    "raw float32 planes",
    BLEND_TILES,
)
WRITE_KERNEL = KernelSource(
    "write_output",
    "raw T frame, raw float32 luma, raw float32 chroma, raw int32 crops, raw float32 taps, "
    "float32 luma_unit, float32 luma_offset, float32 max_value, bool has_chroma, bool is_integer",
    "raw T result, raw bool overflow_flag",
    WRITE_OUTPUT,
)
CHROMA_KERNEL = KernelSource(
    "resample_chroma",
    "raw T source, raw int32 crops, raw int32 rows, raw float32 row_weights, raw int32 columns, "
    "raw float32 column_weights, float32 unit, float32 offset",
    "raw uint8 target",
    RESAMPLE_CHROMA,
)


class CudaTileProcessor(TileProcessor):
    def extract_tiles(self, tiles: range, inputs: Mapping[str, Array]) -> None:
        self.launch_extraction(EXTRACT_KERNEL, [self.frame], tiles, inputs)

    def launch_extraction(
        self, kernel: KernelSource, sources: Sequence[Any], tiles: range, inputs: Mapping[str, Array], *outputs: Array
    ) -> None:
        """Launch a `kernel` whose parameters are `sources`, `EXTRACTION_PARAMETERS`, luma, chroma and `outputs`."""
        luma = inputs["luma"]
        source_indices = (axis.source_indices for axis in self._upload_axes())
        scalars = tiles.start, *self.levels, self.is_rgb, "chroma_out" in self.planes
        outputs = luma, inputs.get("chroma", luma), *outputs
        create_kernel(kernel)(*sources, *source_indices, *scalars, *outputs, size=len(tiles) * luma[0].size)

    def blend_tiles(self, tiles: range, outputs: Mapping[str, Array]) -> None:
        rows, columns = self._upload_axes()
        y, x = self.get_bounding_box(tiles)
        height, width = y.stop - y.start, x.stop - x.start
        layout = rows.starts, columns.starts, rows.blend_weights, columns.blend_weights, self.scale
        batch = tiles.start, len(tiles), y.start, x.start, height, width
        for name, accumulator in self.planes.items():
            planes = accumulator.reshape(-1, *accumulator.shape[-2:])
            output = outputs[name].reshape(-1, len(planes), *outputs[name].shape[-2:])
            create_kernel(BLEND_KERNEL)(output, *layout, *batch, planes, size=len(planes) * height * width)

    def write_output(self, crops: Sequence[Crop], result: Array, overflow_flag: Array) -> None:
        luma = self.planes["luma_out"]
        chroma = self.planes.get("chroma_out", luma[:, :, None])
        tables = _upload_crops_and_taps(tuple(crops), self.scale, _get_current_gpu_index())
        levels = self.levels.luma_unit, self.levels.luma_offset, self.intensity_range.max_value
        flags = "chroma_out" in self.planes and result.shape[4] == 3, result.dtype.kind != "f"
        kernel, pixel_count = create_kernel(WRITE_KERNEL), len(crops) * result.shape[2] * result.shape[3]
        kernel(self.frame, luma, chroma, *tables, *levels, *flags, result, overflow_flag, size=pixel_count)

    def _upload_axes(self) -> list[AxisTiling]:
        return [upload_tables(axis) for axis in (self.rows, self.columns)]


def resample_chroma(source: Array, target: Array, crops: Sequence[Crop], taps: Any, unit: float, offset: float) -> None:
    """The GPU's counterpart of `resample_chroma` in nv12.py."""
    crop_table, _ = _upload_crops_and_taps(tuple(crops), 1, _get_current_gpu_index())
    size = len(crops) * target.shape[2] * target.shape[3]
    create_kernel(CHROMA_KERNEL)(
        source, crop_table, *vars(upload_tables(taps)).values(), unit, offset, target, size=size
    )


@functools.cache
def create_kernel(source: KernelSource) -> Any:
    name, inputs, outputs, body, preamble = source
    cupy = import_optional("cupy")
    return cupy.ElementwiseKernel(
        inputs, outputs, body, f"lftrt_{name}", reduce_dims=False, preamble=PREAMBLE + preamble
    )


def upload_tables(tables: Tables) -> Tables:
    """Return a cached copy on the current GPU of `tables`, a dataclass of arrays that is hashed by identity."""
    return _upload_tables(tables, _get_current_gpu_index())


def _get_current_gpu_index() -> int:
    return int(import_optional("cupy").cuda.runtime.getDevice())


@functools.lru_cache(128)
def _upload_tables(tables: Any, gpu_index: int) -> Any:
    return type(tables)(*map(_upload_table, vars(tables).values()))


@functools.lru_cache(256)
def _upload_crops_and_taps(crops: tuple[Crop, ...], scale: int, gpu_index: int) -> tuple[Array, Array]:
    return _upload_table(np.array(crops, np.int32)), _upload_table(compute_upsampling_taps(scale))


def _upload_table(values: np.ndarray) -> Array:
    """Upload `values` for use on any stream: synchronously, and outside any pool, so that a free waits for readers."""
    cupy = import_optional("cupy")
    with cupy.cuda.using_allocator(None):
        return cupy.asarray(values, blocking=True)
