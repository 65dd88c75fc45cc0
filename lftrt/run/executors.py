"""Runs frames through the bundles' engines, with a bounded number read and computed ahead of the one being written."""

import contextlib
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from tqdm import tqdm

from runtime.errors import LftrtError
from runtime.io.writer import Encoding, ViewIndex
from runtime.tiling.plan import Progress
from runtime.validation.view_order import reorder_views

from ..terminal import escape_controls
from .config import FrameTask, RunConfig

FRAMES_PER_ENGINE = 2  # one is computed while the other is uploaded or downloaded
Item = TypeVar("Item")


@dataclass(frozen=True)
class FrameResult:
    views: np.ndarray  # in the user's order; selected views form one row
    disparity: np.ndarray | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.views.shape

    @property
    def dtype(self) -> np.dtype:
        return self.views.dtype

    def write_files(self, staged_path: Path, encoding: Encoding) -> None:
        encoding.encode_lightfield(staged_path, self.views)


@dataclass(frozen=True)
class EncodedResult:
    """A result as the bytes of its files, so that encoding is distributed over a cluster's workers."""

    shape: tuple[int, ...]
    dtype: np.dtype
    files: dict[str, bytes]  # keyed by the name in the directory, or by "." for a single file
    disparity: np.ndarray | None

    @classmethod
    def from_result(cls, result: FrameResult, encoding: Encoding) -> "EncodedResult":
        with tempfile.TemporaryDirectory() as directory:
            output = Path(directory, f"result{encoding.suffix}")
            result.write_files(output, encoding)
            paths = output.iterdir() if encoding.per_view else [output]
            files = {str(path.relative_to(output)): path.read_bytes() for path in paths}
        return cls(shape=result.shape, dtype=result.dtype, files=files, disparity=result.disparity)

    def write_files(self, staged_path: Path, encoding: Encoding) -> None:
        for name, content in self.files.items():
            (staged_path / name).parent.mkdir(exist_ok=True)
            (staged_path / name).write_bytes(content)


ResultGetter = Callable[[], FrameResult | EncodedResult]  # blocks until a submitted task is complete


class EnginePipeline(contextlib.ExitStack):
    """One engine per bundle, applied in order."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__()
        self._write_disparity = config.write_disparity
        self._engines = [
            self.enter_context(config.engine_options.open_engine(bundle, None if index else config.engine_rig))
            for index, bundle in enumerate(config.bundles)
        ]

    def run_task(self, task: FrameTask, progress: Progress = iter) -> FrameResult:
        try:
            return self._run_engines(task, progress)
        except LftrtError as error:
            raise type(error)(f"{task.label}: {error}") from error

    def _run_engines(self, task: FrameTask, progress: Progress) -> FrameResult:
        frame, disparity = task.frame, None
        for engine in self._engines:
            views = _map_to_network_order(task) if task.selected_views and engine is self._engines[-1] else None
            if self._write_disparity and engine is self._engines[0]:
                frame, disparity = engine.with_disparity(frame, views=views, progress=progress)
            else:
                frame = engine(frame, views=views, progress=progress)
        output = frame[None] if task.selected_views else reorder_views(frame, task.inverse_transforms)
        return FrameResult(output, disparity)


def _map_to_network_order(task: FrameTask) -> list[ViewIndex]:
    """Return the network's indices of `task.selected_views`, by applying the inverse transforms to an index grid."""
    network_grid = reorder_views(np.empty(task.output_grid), task.inverse_transforms[::-1]).shape
    indices = reorder_views(np.moveaxis(np.indices(network_grid), 0, -1), task.inverse_transforms)
    return [tuple(indices[view].tolist()) for view in task.selected_views or ()]


class Executor(Protocol):
    worker_count: int

    def submit_task(self, task: FrameTask, encoding: Encoding | None, show_progress: bool = False) -> ResultGetter:
        """Start `task`, from any thread. With an `encoding`, the result may be an `EncodedResult`."""


class LocalExecutor(contextlib.ExitStack):
    """Runs one pipeline in this process."""

    worker_count = 1

    def __init__(self, config: RunConfig) -> None:
        super().__init__()
        self._pipeline = self.enter_context(EnginePipeline(config))
        self._pool = self.enter_context(ThreadPoolExecutor(FRAMES_PER_ENGINE, "lftrt-compute"))
        self._closing = threading.Event()
        self.callback(self._closing.set)

    def submit_task(self, task: FrameTask, encoding: Encoding | None, show_progress: bool = False) -> ResultGetter:
        def track_progress(batches: range) -> Iterator[int]:
            label = escape_controls(task.label)
            for batch in tqdm(batches, label, unit="batch", leave=False, disable=None if show_progress else True):
                if self._closing.is_set():  # so that Ctrl-C does not wait for the rest of the frame
                    raise CancelledError
                yield batch

        return self._pool.submit(self._pipeline.run_task, task, track_progress).result


def prefetch_items(items: Iterator[Item], depth: int) -> Generator[Item, None, None]:
    """Yield `items`, while a background thread fetches up to `depth` more. With a `depth` of 0, use no thread.

    An exception from `items` is raised after the items that precede it. No item may be None. Close the generator to
    stop the thread.
    """
    if not depth:
        yield from items
        return
    pool = ThreadPoolExecutor(1, "lftrt-read")
    try:
        futures = deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := futures.popleft().result()) is not None:
            futures.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
