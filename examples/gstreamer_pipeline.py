"""Run an engine between GStreamer cameras and a Matroska file, in NV12, and keep the cameras' timestamps.

python examples/gstreamer_pipeline.py build/lfamf_7x7 --rig rig.json -o center.mkv "v4l2src device=/dev/video"{0,2,4,6}
"""

import argparse
import contextlib
import logging
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gi
import numpy as np

from runtime import Engine, LftrtError

gi.require_version("Gst", "1.0")
from gi.repository import GLib, Gst  # noqa: E402

log = logging.getLogger("gstreamer_pipeline")

# videoconvert passes these frames through, and converts any others, so they always match the engine's arguments.
NV12_CAPS = "video/x-raw,format=NV12,colorimetry=bt709,chroma-site=mpeg2"
DEFAULT_ENCODER = "vp9enc deadline=1 cpu-used=8 lag-in-frames=0 max-quantizer=8"
ROW_ALIGNMENT = 4  # bytes
TIMEOUT_SECONDS = 10


class PipelineError(Exception):
    pass


def raise_bus_error(message: Any) -> None:
    if message and message.type == Gst.MessageType.ERROR:
        error, details = message.parse_error()
        raise PipelineError(f"{message.src.get_name()}: {error.message} ({details})")


class CameraSource(contextlib.ExitStack):
    """One pipeline with an appsink for each camera, so that all cameras share a clock."""

    def __init__(self, sources: Sequence[str]) -> None:
        super().__init__()
        branches = [
            f"{source} ! videoconvert ! {NV12_CAPS} ! appsink name=camera{index} sync=false max-buffers=4"
            for index, source in enumerate(sources)
        ]
        self._pipeline = Gst.parse_launch(" ".join(branches))
        self._sinks = [self._pipeline.get_by_name(f"camera{index}") for index in range(len(sources))]
        self.callback(self._pipeline.set_state, Gst.State.NULL)
        self.is_live = self._pipeline.set_state(Gst.State.PAUSED) == Gst.StateChangeReturn.NO_PREROLL
        self._pipeline.set_state(Gst.State.PLAYING)

    def read_frames(self, tolerance_ns: float) -> Iterator[tuple[Any, list[np.ndarray]]]:
        """Yield the first camera's sample and all views, for each moment that every camera captured."""
        samples = [self._pull_sample(sink) for sink in self._sinks]
        while all(samples):
            timestamps = [sample.get_buffer().pts for sample in samples]
            is_stale = [max(timestamps) - timestamp > tolerance_ns for timestamp in timestamps]
            if any(is_stale):
                missing = timestamps.index(max(timestamps))
                log.warning("camera %d has no frame at %.3f s: skipping it", missing, min(timestamps) / Gst.SECOND)
            else:
                yield samples[0], [convert_to_array(sample) for sample in samples]
            for index in np.flatnonzero(is_stale) if any(is_stale) else range(len(samples)):
                samples[index] = self._pull_sample(self._sinks[index])

    def _pull_sample(self, sink: Any) -> Any:
        """Return the next sample of `sink`, or None at the end of its stream."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (sample := sink.emit("try-pull-sample", Gst.SECOND // 10)):
            raise_bus_error(self._pipeline.get_bus().pop_filtered(Gst.MessageType.ERROR))
            if sink.get_property("eos"):
                return None
            if time.monotonic() > deadline:
                raise PipelineError(f"{sink.get_name()} delivered no frame for {TIMEOUT_SECONDS} s")
        if sample.get_buffer().pts == Gst.CLOCK_TIME_NONE:
            raise PipelineError(f"{sink.get_name()} has no timestamps; set do-timestamp=true on its source")
        return sample


def convert_to_array(sample: Any) -> np.ndarray:
    """Return the (H * 3 / 2, W) NV12 image in `sample`, without its row padding."""
    structure, buffer = sample.get_caps().get_structure(0), sample.get_buffer()
    height, width = structure.get_value("height"), structure.get_value("width")
    if height % 2 or width % 2:
        raise PipelineError(f"a camera delivers {width}x{height} pixels; NV12 needs even sizes, so add videocrop")
    rows = np.frombuffer(buffer.extract_dup(0, buffer.get_size()), np.uint8).reshape(height * 3 // 2, -1)
    return rows[:, :width]


class VideoSink(contextlib.ExitStack):
    """Encodes NV12 images to a Matroska file, and finishes the file when it is closed, even after an error."""

    def __init__(self, path: Path, encoder: str) -> None:
        super().__init__()
        self._pipeline = Gst.parse_launch(
            f"appsrc name=source format=time ! videoconvert ! {encoder} ! matroskamux ! filesink name=file"
        )
        self._pipeline.get_by_name("file").set_property("location", str(path))
        self._source = self._pipeline.get_by_name("source")
        self.callback(self._pipeline.set_state, Gst.State.NULL)

    def write_image(self, image: np.ndarray, camera_sample: Any) -> None:
        """Write `image` with the timestamp, duration and frame rate of `camera_sample`."""
        if not self._source.get_property("caps"):
            _, numerator, denominator = camera_sample.get_caps().get_structure(0).get_fraction("framerate")
            size = f"width={image.shape[1]},height={len(image) * 2 // 3}"
            caps = Gst.Caps.from_string(f"{NV12_CAPS},{size},framerate={numerator}/{denominator}")
            self._source.set_property("caps", caps)
            self._pipeline.set_state(Gst.State.PLAYING)
            self.callback(self._finish_file)
        buffer = Gst.Buffer.new_wrapped(np.pad(image, [(0, 0), (0, -image.shape[1] % ROW_ALIGNMENT)]).tobytes())
        buffer.pts, buffer.duration = camera_sample.get_buffer().pts, camera_sample.get_buffer().duration
        # Blocking in appsrc would never return after an error downstream.
        while self._source.get_property("current-level-bytes") > 4 * buffer.get_size():
            raise_bus_error(self._pipeline.get_bus().timed_pop_filtered(5 * Gst.MSECOND, Gst.MessageType.ERROR))
        self._source.emit("push-buffer", buffer)

    def _finish_file(self) -> None:
        self._source.emit("end-of-stream")
        types = Gst.MessageType.EOS | Gst.MessageType.ERROR
        if not (message := self._pipeline.get_bus().timed_pop_filtered(TIMEOUT_SECONDS * Gst.SECOND, types)):
            raise PipelineError(f"the encoder did not finish the file in {TIMEOUT_SECONDS} s")
        raise_bus_error(message)


def run_pipeline(arguments: argparse.Namespace) -> None:
    if arguments.output.exists():
        raise PipelineError(f"{arguments.output} exists; choose another output")
    Gst.init(None)
    with (
        Engine(
            arguments.bundle, rig=arguments.rig, channels="nv12", color_matrix="bt709", color_range="limited"
        ) as engine,
        VideoSink(arguments.output, arguments.encoder) as sink,
        CameraSource(arguments.sources) as cameras,
    ):
        center = max(engine.manifest.graph.geometry.views_out, math.isqrt(len(arguments.sources))) // 2
        frames = cameras.read_frames(arguments.tolerance_ms * Gst.MSECOND)
        with (
            engine.stream(frames, tagged=True, drop_oldest=cameras.is_live, views=[(center, center)]) as results,
            contextlib.suppress(KeyboardInterrupt),
        ):
            for camera_sample, result in results:
                sink.write_image(result[0], camera_sample)
        statistics = results.get_statistics()
    if not statistics.frames_in:
        raise PipelineError("the cameras have no timestamp in common; synchronize them, or raise --tolerance-ms")
    print(statistics)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the center view of an engine's results to a Matroska file.")
    add = parser.add_argument
    add("bundle", type=Path)
    add("sources", nargs="+", help="a gst-launch description of raw video for each camera, row by row")
    add("-o", "--output", type=Path, required=True)
    add("--rig", type=Path, help="the output of `lftrt rectify`")
    add("--encoder", default=DEFAULT_ENCODER, help="a gst-launch description (default: %(default)s)")
    add("--tolerance-ms", type=float, default=2, help="between the timestamps of one moment (default: %(default)s)")
    try:
        run_pipeline(parser.parse_intermixed_args())
    except (LftrtError, PipelineError, GLib.Error) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
