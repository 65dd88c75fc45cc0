"""Runs inputs that are single light fields. A failed input does not stop the others."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import InputError, LftrtError
from runtime.io.atomic_write import OutputFile, OutputWriter
from runtime.io.common import format_shape
from runtime.io.reader import read_frame
from runtime.tiling.warp import rectify_views
from runtime.validation.cache import ValidationCache
from runtime.validation.view_order import reorder_views

from .config import FrameTask, RunConfig
from .executors import FRAMES_PER_ENGINE, Executor, FrameResult, ResultGetter, prefetch_items
from .outputs import DISPARITY_SUFFIX, Destination, check_empty_directory, write_disparity_map

log = logging.getLogger("lftrt")

PREVIEW_ENDING, SWEEP_ENDING, DISPARITY_ENDING = "_preview.png", "_sweep.gif", f"_disparity{DISPARITY_SUFFIX}"


@dataclass(frozen=True)
class SingleFrameJob:
    config: RunConfig
    destinations: Mapping[Path, Destination]  # keyed by input
    output_writer: OutputWriter
    preview: bool

    def check_outputs(self) -> None:
        """Raise if any output may not be written. Call this before `run_frames`."""
        result_paths = {destination.path for destination in self.destinations.values()}
        for destination in self.destinations.values():
            destination.encoding.reject_video()
            if destination.encoding.per_view:
                check_empty_directory(destination.path, self.output_writer)
            else:
                self.output_writer.check_file(destination.path)
            for path in self._list_sidecar_paths(destination):
                self.output_writer.check_file(path)
                if path in result_paths:
                    raise InputError(f"two results would both be written to {path}; rename one of the inputs")

    def run_frames(self, executor: Executor) -> int:
        """Run every input on `executor`, and return how many failed."""
        written_count = 0
        prefetch_depth = FRAMES_PER_ENGINE * (executor.worker_count - 1)  # 0 for one worker: a frame may be very large
        with (
            contextlib.ExitStack() as locks,
            contextlib.closing(prefetch_items(self._submit_frames(executor, locks), prefetch_depth)) as submitted,
        ):
            for task, destination, get_result, lock in submitted:
                try:
                    with lock:
                        self._write_outputs(task, destination, get_result)
                    written_count += 1
                except LftrtError as error:
                    log.error("lftrt: %s", error)
        return len(self.destinations) - written_count

    def _submit_frames(
        self, executor: Executor, locks: contextlib.ExitStack
    ) -> Iterator[tuple[FrameTask, Destination, ResultGetter, contextlib.ExitStack]]:
        """Yield each submitted task with the lock on its output, which `locks` releases at the latest."""
        has_logged_hint = False
        for source, destination in self.destinations.items():
            try:
                read_result = read_frame(source, self.config.read_options)
                task = self.config.create_task(read_result, str(source), ValidationCache(enabled=False))
                del read_result  # the task may hold only a few of its views
                log.info("%s: %s", source, task.description)
                if not has_logged_hint and (hint := self.config.get_performance_hint(task)):
                    log.info("%s", hint)
                    has_logged_hint = True
                encoding = task.get_encoding(destination.encoding)
                encoding.check_output(destination.path, task.result_shape, task.frame.dtype, self.output_writer)
                if warning := encoding.describe_display_loss():
                    log.warning("%s: %s", source, warning)
                lock = locks.enter_context(contextlib.ExitStack())
                lock.enter_context(self.output_writer.lock_output(destination.path))
            except LftrtError as error:
                log.error("lftrt: %s", error)
                continue
            get_result = executor.submit_task(task, None if self.preview else encoding, show_progress=True)
            yield task, Destination(destination.path, encoding), get_result, lock

    def _write_outputs(self, task: FrameTask, destination: Destination, get_result: ResultGetter) -> None:
        result, encoding = get_result(), destination.encoding
        encoding.check_output(destination.path, result.shape, result.dtype, self.output_writer)
        with self.output_writer.stage_output(destination.path) as staged_path:
            result.write_files(staged_path, encoding)
        print(f"{destination.path}: {format_shape(result.shape)} {result.dtype}")
        if self.config.write_disparity:
            with self.output_writer.stage_output(destination.get_sidecar_path(DISPARITY_ENDING)) as staged_path:
                write_disparity_map(staged_path, result.disparity, task.display)
        if self.preview:
            assert isinstance(result, FrameResult), "the task was submitted without an encoding"
            self._write_previews(task, result, destination)
        for path in self._list_sidecar_paths(destination):
            print(path)

    def _write_previews(self, task: FrameTask, result: FrameResult, destination: Destination) -> None:
        from ..previews import draw_comparison, save_view_animation  # imports Pillow, which other runs may not need

        views = reorder_views(result.views, task.inverse_transforms[::-1])
        baseline = rectify_views(task.frame, rig) if (rig := self.config.engine_rig) else task.frame
        for geometry in self.config.geometries:
            baseline = geometry.interpolate_baseline(baseline)
        views, baseline = (task.display.apply_orientation(array, as_mosaic=True)[0] for array in (views, baseline))
        caption = ", then ".join(manifest.caption for manifest in self.config.manifests)
        with (
            self.output_writer.stage_output(destination.get_sidecar_path(PREVIEW_ENDING)) as staged_path,
            OutputFile(staged_path) as file,
        ):
            draw_comparison({"interpolated": baseline, caption: views}).save(file)
        with (
            self.output_writer.stage_output(destination.get_sidecar_path(SWEEP_ENDING)) as staged_path,
            OutputFile(staged_path) as file,
        ):
            save_view_animation(views, file)

    def _list_sidecar_paths(self, destination: Destination) -> list[Path]:
        endings = [DISPARITY_ENDING] if self.config.write_disparity else []
        if self.preview:
            endings += [PREVIEW_ENDING, SWEEP_ENDING]
        return [destination.get_sidecar_path(ending) for ending in endings]
