"""The GPU's counterpart of warp.py. Tile extraction reads the raw views, so rectification is no pass of its own."""

from collections.abc import Mapping
from typing import Any

from ..environment import import_optional
from ..exposure import IntensityRange
from ..image import Array
from .cuda import (
    EXTRACTION_PARAMETERS,
    LOCATE_TILE_PIXEL,
    STORE_TILE_PIXEL,
    CudaTileProcessor,
    KernelSource,
    create_kernel,
    upload_tables,
)
from .plan import Tiling, ViewWindow
from .processor import Levels, TileProcessor
from .warp import PHASE_COUNT, TAP_COUNT, RectifiedViews

PREAMBLE = (
    f"const int TAP_COUNT = {TAP_COUNT}, PHASE_COUNT = {PHASE_COUNT};"
    + """
// Camera.project, for a row `c` of the coefficients.
__device__ float2 project(const float *c, float x, float y) {
    float w = c[6] * x + c[7] * y + c[8];
    float a = (c[0] * x + c[1] * y + c[2]) / w, b = (c[3] * x + c[4] * y + c[5]) / w, r2 = a * a + b * b;
    float k1 = c[9], k2 = c[10], p1 = c[11], p2 = c[12], k3 = c[13], k4 = c[14], k5 = c[15], k6 = c[16];
    float radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)));
    x = a * radial + 2 * p1 * a * b + p2 * (r2 + 2 * a * a);
    y = b * radial + p1 * (r2 + 2 * b * b) + 2 * p2 * a * b;
    return make_float2(c[17] * x + c[18] * y + c[19], c[21] * y + c[22]);
}

template <typename Frame>
__device__ float3 interpolate_lanczos(Frame &frame, const float *taps, int u, int v, float y, float x) {
    int last_y = frame.shape()[2] - 1, last_x = frame.shape()[3] - 1;
    y = fminf(fmaxf(y, 0), last_y), x = fminf(fmaxf(x, 0), last_x);
    int top = y, left = x;
    const float *y_weights = taps + TAP_COUNT * (int)rintf((y - top) * PHASE_COUNT);
    const float *x_weights = taps + TAP_COUNT * (int)rintf((x - left) * PHASE_COUNT);
    float3 sum = make_float3(0, 0, 0);
    #pragma unroll 1
    for (int tap_y = 0; tap_y < TAP_COUNT; ++tap_y) {
        for (int tap_x = 0; tap_x < TAP_COUNT; ++tap_x) {
            int sample_y = min(max(top + tap_y + 1 - TAP_COUNT / 2, 0), last_y);
            int sample_x = min(max(left + tap_x + 1 - TAP_COUNT / 2, 0), last_x);
            sum = add(sum, multiply(load_pixel(frame, u, v, sample_y, sample_x), y_weights[tap_y] * x_weights[tap_x]));
        }
    }
    return sum;
}
"""
)

RIG_PARAMETERS = (
    "raw T pixels, raw T subsampled, float32 chroma_top, float32 chroma_left, bool is_subsampled, "
    "raw float32 coefficients, raw float32 offsets, raw float32 gains, raw int32 neighbors, raw float32 taps, "
    "float32 max_value, bool is_integer"
)
# Sets `rectified` to the channels of the pixel (y, x) in the view of `camera`.
RECTIFY_PIXEL = """
int camera_count = neighbors.shape()[1], source;
float2 point;
for (int rank = 0; rank <= camera_count; ++rank) {
    source = at(neighbors, camera, rank < camera_count ? rank : 0);
    point = project(&at(coefficients, source, 0), x - at(offsets, source, 1), y - at(offsets, source, 0));
    bool is_within_width = point.x >= -0.5f && point.x <= pixels.shape()[3] - 0.5f;
    if (is_within_width && point.y >= -0.5f && point.y <= pixels.shape()[2] - 0.5f) break;
}
unsigned source_u = source;
int source_v = pop_axis(source_u, pixels.shape()[1]);
float3 value = interpolate_lanczos(pixels, &taps[0], source_u, source_v, point.y, point.x);
if (is_subsampled) {
    float chroma_y = (point.y - chroma_top) / 2, chroma_x = (point.x - chroma_left) / 2;
    float3 pair = interpolate_lanczos(subsampled, &taps[0], source_u, source_v, chroma_y, chroma_x);
    value = make_float3(value.x, pair.x, pair.y);
}
T rectified[3];
for (int index = 0; index < 3; ++index) {
    const float *gain = &at(gains, source, index, 0);
    float sum = gain[0] * value.x + gain[1] * value.y + gain[2] * value.z + gain[3];
    rectified[index] = (T)quantize(sum, max_value, is_integer);
}
"""
# Overlapping tiles write equal values to `frame`, from which the result takes its chroma and its input views.
KEEP_PIXEL = """
for (int channel = 0; channel < 3; ++channel) {
    if (channel < frame.shape()[4]) at(frame, u, v, y, x, channel) = rectified[channel];
}
float3 p = make_float3(rectified[0], rectified[1], rectified[2]);
"""

EXTRACT_KERNEL = KernelSource(
    "extract_rectified_tiles",
    f"{RIG_PARAMETERS}, int32 first_camera, {EXTRACTION_PARAMETERS}",
    "raw float32 luma, raw float32 chroma, raw T frame",
    f"{LOCATE_TILE_PIXEL} int camera = first_camera + u * pixels.shape()[1] + v;"
    f"{RECTIFY_PIXEL} {KEEP_PIXEL} {STORE_TILE_PIXEL}",
    PREAMBLE,
)
GATHER_KERNEL = KernelSource(
    "gather_rectified",
    f"{RIG_PARAMETERS}, int32 camera, int32 y, int32 x, int32 channel",
    "T result",
    f"{RECTIFY_PIXEL} result = channel == 0 ? rectified[0] : channel == 1 ? rectified[1] : rectified[2];",
    PREAMBLE,
)


class CudaRectifiedViews(RectifiedViews):
    def list_kernel_arguments(self) -> list[Any]:
        """Return the values of `RIG_PARAMETERS`."""
        planes, origin = self.chroma[:2] if self.chroma else (self.pixels, (0, 0))
        tables = vars(upload_tables(self.tables)).values()
        return [self.pixels, planes, *origin, bool(self.chroma), *tables, self.max_value, self.dtype.kind != "f"]

    def gather_values(self, u: Array, v: Array, y: Array, x: Array, channel: Array) -> Array:
        indices = map(import_optional("cupy").asarray, (u * self.rig.grid[1] + v, y, x, channel))
        return create_kernel(GATHER_KERNEL)(*self.list_kernel_arguments(), *indices)

    def create_processor(
        self,
        window: ViewWindow,
        intensity_range: IntensityRange,
        tiling: Tiling,
        planes: Mapping[str, Array],
        ycbcr_levels: Levels | None,
    ) -> TileProcessor:
        grid = self.pixels[window.rows, window.columns].shape[:2]
        frame = import_optional("cupy").empty((*grid, *self.shape[2:4], self.channel_count), self.dtype)
        first_camera = window.rows.start * self.rig.grid[1] + window.columns.start
        sources = [*self.list_kernel_arguments(), first_camera]
        return _RectifyingTileProcessor(sources, frame, intensity_range, tiling, planes, ycbcr_levels)


class _RectifyingTileProcessor(CudaTileProcessor):
    def __init__(self, sources: list[Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sources = sources

    def extract_tiles(self, tiles: range, inputs: Mapping[str, Array]) -> None:
        self.launch_extraction(EXTRACT_KERNEL, self._sources, tiles, inputs, self.frame)
