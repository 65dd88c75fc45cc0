"""`Engine`, the inference API that applications embed."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .backends import open_bundle
from .backends.base import Runner
from .device import CudaDevice, DeviceTransfer, HostTransfer, copy_frame, create_transfer
from .environment import annotate_stage, leak_after_fork
from .errors import BackendError, InputError
from .exposure import IntensityRange
from .image import CHANNEL_ORDERS, Array, check_size, select_color_channels, squeeze_gray_channel, validate_frame
from .manifest import Manifest
from .tiling.inference import TiledInference
from .tiling.plan import (
    NO_SHIFT,
    DisparityShift,
    Progress,
    Tiling,
    View,
    get_output_grid,
    plan_view_windows,
    validate_views,
)
from .validation.view_order import ViewOrderValidator, check_view_order

# These are imported where they are used, so that an application loads only what it needs.
if TYPE_CHECKING:
    from .nv12 import Nv12Format
    from .rig import Rig
    from .stream import FrameRunner, ResultStream
    from .tiling.warp import RectifiedViews
    from .validation.disparity import DisparityEstimate, DisparityEstimator

log = logging.getLogger("lftrt")

EngineType = TypeVar("EngineType", bound="Engine")

MIN_LOGGED_TILE_RATIO = 1.4  # tile count with the disparity shift's padding, over the count without it


@dataclass(frozen=True)
class _PreparedFrame:
    """A frame that has been validated and uploaded."""

    transfer: HostTransfer | DeviceTransfer
    inference: TiledInference
    result_shape: tuple[int, ...]
    has_selected_views: bool
    estimate: "DisparityEstimate | None"


class Engine:
    """Runs a bundle on light fields of any size. It is thread-safe."""

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        device: int = 0,
        *,
        threads: int | None = None,
        channels: str = "rgb",
        bits: int | None = None,
        check_view_order: bool = True,
        check_disparity: bool = True,
        unrelated_frames: bool = False,
        rig: "Rig | str | os.PathLike[str] | None" = None,
        color_matrix: str | None = None,
        color_range: str | None = None,
        chroma_location: str = "left",
    ) -> None:
        """Open `bundle` on the GPU with index `device`, or on `threads` CPU threads (default: one per usable CPU).

        `channels` is the channel order of color frames, or "nv12", which needs `color_matrix` and `color_range`.
        `bits` is the sensor's bit depth, if known. `rig`, a `Rig` or its file, rectifies raw frames.
        The checks' results are cached, unless `unrelated_frames` says that each frame may come from another camera.
        """
        manifest = Manifest.read(Path(bundle))
        runner = open_bundle(Path(bundle), manifest, device, threads)
        checks = check_view_order, check_disparity, unrelated_frames
        self._initialize(manifest, runner, channels, bits, *checks, rig, color_matrix, color_range, chroma_location)

    @classmethod
    def from_runner(cls: type[EngineType], manifest: Manifest, runner: Runner, **options: Any) -> EngineType:
        """Create an engine from an open `runner`. `options` are the constructor's arguments from `channels` on."""
        engine = cls.__new__(cls)
        engine._initialize(manifest, runner, **options)
        return engine

    def _initialize(
        self,
        manifest: Manifest,
        runner: Runner,
        channels: str = "rgb",
        bits: int | None = None,
        check_view_order: bool = True,
        check_disparity: bool = True,
        unrelated_frames: bool = False,
        rig: "Rig | str | os.PathLike[str] | None" = None,
        color_matrix: str | None = None,
        color_range: str | None = None,
        chroma_location: str = "left",
    ) -> None:
        self._nv12: Nv12Format | None = None
        if channels == "nv12":
            from . import nv12

            self._nv12 = nv12.Nv12Format(color_matrix, color_range, chroma_location)
            if bits not in (None, 8):
                raise InputError(f"bits={bits} does not apply to NV12, which has 8; omit it")
        elif channels not in CHANNEL_ORDERS:
            choices = ", ".join(CHANNEL_ORDERS)
            raise InputError(f"channels='{channels}' is not a channel order; choose from {choices}, or nv12")
        elif color_matrix or color_range:
            raise InputError(f"color_matrix and color_range describe NV12, but channels='{channels}'; pass 'nv12'")
        if bits is not None and bits not in range(1, 17):
            raise InputError(f"bits={bits} is not a valid bit depth; pass 1 to 16, or omit it")
        self.manifest, self.tiling = manifest, Tiling.from_manifest(manifest)
        self._geometry = manifest.graph.geometry
        self._channels, self._bits = channels, bits
        self._rig = None if rig is None else self._load_rig(rig)
        self._runner: Runner | None = runner
        self._device = runner.device
        to_host, cache_result = runner.device.to_host, not unrelated_frames
        self._order_validator = ViewOrderValidator(to_host, check_view_order, cache_result)
        self._estimator: DisparityEstimator | None = None
        # The shift and its validation need a disparity map of the central view, between four corners.
        has_corners = self._geometry.is_angular and (self._geometry.views_in, self._geometry.scale) == (2, 1)
        if has_corners and "disparity" in manifest.graph.outputs:
            from .validation import disparity

            max_view_offset = self._geometry.views_out - 1
            self._estimator = disparity.DisparityEstimator(to_host, max_view_offset, check_disparity, cache_result)
        self._has_logged_padding_cost = False
        self._lock = threading.RLock()  # reentrant, since a progress callback may close the engine
        self._pid = os.getpid()
        leak_after_fork(runner)

    def _load_rig(self, source: "Rig | str | os.PathLike[str]") -> "Rig":
        from .rig import Rig

        rig = source if isinstance(source, Rig) else Rig.read(source)
        get_output_grid(self._geometry, rig.grid, self.manifest.recipe.model, "the rig")
        return rig

    @property
    def runner(self) -> Runner:
        if os.getpid() != self._pid:
            raise BackendError("an engine cannot be used after a fork; create a new Engine in this process")
        if self._runner is None:
            raise BackendError("this engine is closed; create a new Engine")
        return self._runner

    def __call__(
        self,
        frame: Any,
        *,
        out: Any = None,
        stream: Any = None,
        views: Sequence[View] | None = None,
        progress: Progress = iter,
    ) -> Array:
        """Super-resolve `frame`, (U, V, H, W) luma, (U, V, H, W, 3) color or (U, V, H * 3 / 2, W) NV12, and wait.

        The result has the frame's dtype and memory space. It is written to `out` if given, or else to a new array.
        `stream` is the CUDA stream that fills a GPU frame, for arrays that do not report it. `views`, a list of
        (row, column), selects output views: (len(views), H, W[, 3]). `progress` wraps the batches, as `tqdm` does.
        """
        return self._run_frame(self._prepare_frame(frame, out, stream, views), progress)[0]

    def with_disparity(
        self,
        frame: Any,
        *,
        out: Any = None,
        stream: Any = None,
        views: Sequence[View] | None = None,
        progress: Progress = iter,
    ) -> tuple[Array, Array]:
        """Return the result of `__call__`, and LFAMF's FP32 (H, W) disparity map in pixels per view."""
        if "disparity" not in self.manifest.graph.outputs:
            raise InputError(f"{self.manifest.recipe.model} estimates no disparity; the LFAMF models do")
        result, disparity = self._run_frame(self._prepare_frame(frame, out, stream, views, True), progress)
        return result, disparity

    def stream(
        self,
        frames: Iterable[Any],
        *,
        queue_size: int | None = None,
        drop_oldest: bool = False,
        tagged: bool = False,
        timeout: float | None = None,
        stream: Any = None,
        views: Sequence[View] | None = None,
    ) -> "ResultStream":
        """Return an iterator over the results. A background thread reads `frames`, and copies each one immediately.

        Up to `queue_size` frames wait: by default 2, or 1 with `drop_oldest`. A full queue blocks the source, or with
        `drop_oldest` drops a frame. With `tagged`, `frames` yields (tag, frame), and the iterator (tag, result).
        `next` raises StreamTimeoutError after `timeout` seconds. `stream` is the CUDA stream that fills GPU frames;
        without it, each copy synchronizes the device.
        """
        from .stream import ResultStream, StreamOptions

        def copy_source_frame(frame: Any) -> Any:
            with annotate_stage("copy"):
                return copy_frame(self._device, frame, stream)

        def prepare_frame(copy: Any) -> "FrameRunner":
            prepare = partial(self._prepare_frame, copy, None, self._device.upload_stream, views)
            # On a CPU, checking a frame that may yet be dropped would take time from the network.
            prepared = None if drop_oldest and not isinstance(self._device, CudaDevice) else prepare()
            return lambda on_computed: self._run_frame(prepared or prepare(), iter, on_computed)[0]

        if queue_size is None:
            queue_size = 1 if drop_oldest else 2
        options = StreamOptions(queue_size=queue_size, drop_oldest=drop_oldest, tagged=tagged, timeout=timeout)
        return ResultStream(prepare_frame, copy_source_frame, frames, options, self._device.set_current_device)

    def check_view_order(self, frame: Any) -> None:
        """Raise if the parallax in `frame` shows a wrong view order. The first frame is checked automatically."""
        device = self._device
        transfer = create_transfer(device, copy_frame(device, frame), None, device.upload_stream)
        with device.use_upload_stream():
            pixels = self._validate_frame(transfer.frame)
            if self._rig:
                pixels = self._rectify_frame(transfer.upload_frame(), self._measure_intensity(pixels))
            check_view_order(squeeze_gray_channel(device.to_host(pixels[:])))

    def output_shape(self, shape: tuple[int, ...], views: Sequence[View] | None = None) -> tuple[int, ...]:
        grid = get_output_grid(self._geometry, shape[:2], self.manifest.recipe.model)
        view_shape = shape[2] * self._geometry.scale, shape[3] * self._geometry.scale, *shape[4:]
        check_size((*grid, *view_shape), "the result")
        return (*grid, *view_shape) if views is None else (len(validate_views(views, grid)), *view_shape)

    def close(self) -> None:
        """Wait for the frame in progress, then free the engine."""
        if os.getpid() != self._pid:
            return
        with self._lock, self._device.use_compute_stream():
            self._device.synchronize()
            self._runner = None
            self._device.close()

    def __enter__(self: EngineType) -> EngineType:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _validate_frame(self, frame: Array) -> Array:
        """Return the raw pixels of `frame` as (U, V, H, W, C), with one luma channel, or R, G and B."""
        pixels = self._nv12.split_planes(frame)[0] if self._nv12 else validate_frame(frame, self._channels)
        has_nv12_shape = frame.ndim == 4 and frame.shape[2] % 3 == frame.shape[3] % 2 == 0
        if has_nv12_shape and frame.dtype == np.uint8 and not self._nv12:
            from .nv12 import reject_undeclared_nv12

            reject_undeclared_nv12(frame, self._device.to_host)
        if self._rig:
            self._rig.check_frame_shape(pixels.shape)
        return pixels

    def _measure_intensity(self, pixels: Array) -> IntensityRange:
        """Return the normalization for the raw `pixels`, allowing for a rig's gains."""
        raw = IntensityRange.from_frame(pixels, self._bits)
        if not self._rig:
            return raw
        return replace(raw, white_level=min(raw.white_level * self._rig.median_gain, raw.max_value))

    def _rectify_frame(self, frame: Array, intensity_range: IntensityRange) -> "RectifiedViews | None":
        """Return the rectified views for the checks. `frame` is in the engine's memory, and nothing is computed yet."""
        if not self._rig:
            return None
        if isinstance(self._device, CudaDevice):
            from .tiling.cuda_warp import CudaRectifiedViews as RectifiedViews
        else:
            from .tiling.warp import RectifiedViews  # type: ignore[assignment]
        if self._nv12:
            pixels, chroma = self._nv12.split_planes(frame)
        else:
            pixels, chroma = select_color_channels(frame, self._channels), None
        return RectifiedViews(self._rig, pixels, intensity_range.max_value, chroma, borrow_pixels=False)

    def _prepare_frame(
        self, frame: Any, out: Any, stream: Any, views: Sequence[View] | None, return_disparity: bool = False
    ) -> _PreparedFrame:
        device = self.runner.device
        transfer = create_transfer(device, frame, out, stream)
        with device.use_upload_stream():
            with annotate_stage("upload"):
                pixels = self._validate_frame(transfer.frame)
                result_shape = self.output_shape(transfer.frame.shape, views)
                frame = transfer.upload_frame()
            with annotate_stage("check"):
                intensity_range = self._measure_intensity(pixels)
                rectified = self._rectify_frame(frame, intensity_range)
                self._order_validator.validate_order(rectified or pixels, intensity_range)
                estimator = self._estimator
                estimate = estimator.estimate_disparity(rectified or pixels, intensity_range) if estimator else None

        shift = DisparityShift(estimate.center_disparity, self._geometry.views_out - 1) if estimate else NO_SHIFT
        if shift.padding and not self._has_logged_padding_cost:
            self._log_padding_cost(pixels.shape[2:4], shift)

        create_inference: Callable[..., TiledInference] = TiledInference
        if self._nv12:
            from .tiling.nv12 import Nv12Inference

            create_inference = partial(Nv12Inference, nv12=self._nv12)
        inference = create_inference(
            geometry=self._geometry,
            frame=frame,
            channel_order=self._channels,
            intensity_range=intensity_range,
            rectified=rectified and replace(rectified, shift=shift, borrow_pixels=True),
            windows=plan_view_windows(self._geometry, self.output_shape(frame.shape)[:2], views),
            shift=shift,
            return_disparity=return_disparity or bool(estimate and estimate.cost_volume),
        )
        return _PreparedFrame(transfer, inference, result_shape, views is not None, estimate)

    def _run_frame(
        self, prepared: _PreparedFrame, progress: Progress, on_computed: Callable[[], None] | None = None
    ) -> list[Array]:
        """Return the result, followed by the disparity map if it was requested or validation needs it."""
        device, result = self.runner.device, prepared.transfer.allocate_result(prepared.result_shape)
        with self._lock, device.use_compute_stream():
            try:
                device.wait_for_uploads()
                result_grid = result[None] if prepared.has_selected_views else result
                overflow_flag, maps = prepared.inference.run(self.runner, self.tiling, result_grid, progress)
                event = device.record_event()
            except BaseException:
                device.synchronize()  # enqueued work still reads the caller's frame, and writes to `out`
                raise
        if on_computed:
            device.wait_for_event(event)
            on_computed()
        with annotate_stage("download"):
            result, *maps = prepared.transfer.collect_outputs(event, overflow_flag, result, maps)
        if self._estimator and prepared.estimate:
            self._estimator.commit_estimate(prepared.estimate, *maps)
        return [result, *maps]

    def _log_padding_cost(self, view_size: tuple[int, ...], shift: DisparityShift) -> None:
        """Log if `shift` adds many tiles: when tiles fit `view_size` tightly, padding adds a row and column of them."""
        padded_size = [length + shift.padding for length in view_size]
        padded_count, unpadded_count = self.tiling.count_tiles(padded_size), self.tiling.count_tiles(view_size)
        if padded_count >= MIN_LOGGED_TILE_RATIO * unpadded_count:
            self._has_logged_padding_cost = True
            message = "A disparity shift of %d px/view needs %d tiles instead of %d; build with --frame %dx%d for fewer"
            log.info(message, shift.disparity, padded_count, unpadded_count, *padded_size)
