"""Video I/O through PyAV. MP4 and MOV are written as H.264; MKV and AVI as lossless FFV1."""

import contextlib
import itertools
import logging
import struct
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import av.filter
import av.logging
import numpy as np

from runtime.errors import InputError
from runtime.image import check_size
from runtime.io.atomic_write import OutputFile
from runtime.io.common import DecodedImage, convert_to_integers, wrap_decoder_errors
from runtime.io.display import ORIENTATIONS, UNSPECIFIED, DisplayMetadata

from .config import COLOR_MATRICES

# The container format is never probed, so a file cannot act as a playlist that opens other files or URLs.
CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".avi": "avi"}
LOSSLESS_SUFFIXES = (".mkv", ".avi")
# Without B-frames, packets are in presentation order. Without look-ahead, an encoder holds one reference frame.
H264_OPTIONS = {"crf": "14", "bf": "0", "x264-params": "rc-lookahead=0:sync-lookahead=0:mbtree=0:ref=1:weightp=0"}
DECODER_OPTIONS = {"err_detect": "crccheck+bitstream+buffer+explode"}  # raise, instead of concealing an error
SWSCALE_FLAGS = 0x4 | 0x2000 | 0x40000  # BICUBIC, FULL_CHR_H_INT and ACCURATE_RND, which PyAV 17 does not name
MIN_HD_HEIGHT = 720
BT2020_PRIMARIES, LIMITED_RANGE = 9, 1
MATRIX_ONE = 1 << 16  # FFmpeg's display matrix is in 16.16 fixed point, and its last column in 2.30
TIMESTAMP_PRECISION = Fraction(1, 1000)  # Matroska's, in seconds
VARIABLE_RATE_TIME_BASE = Fraction(1, 90_000)
AVI_TIME_BASE = Fraction(1, 600)  # AVI stores a placeholder for every tick without a frame

# FFmpeg reports some corruption only in its log, which PyAV discards by default.
av.logging.set_level(av.logging.ERROR)
av.logging.set_skip_repeated(False)
logging.getLogger("libav").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class VideoInfo:
    path: Path
    timestamps: list[Fraction]  # of each frame, in seconds
    frame_rate: Fraction | None  # as PyAV returns it, since journals hash its repr
    comment: str
    display: DisplayMetadata
    assumed_matrix: str | None  # a key of COLOR_MATRICES, if the frames are YCbCr without a tag


def probe_video(path: Path, video_count: int) -> VideoInfo:
    """Read the timestamps and metadata of `path`. Reject it if `video_count` of its frames exceed the size limit."""
    with wrap_decoder_errors(path), av.logging.Capture() as messages, _open_container(path, "r") as container:
        stream = container.streams.video[0]
        check_size((video_count, stream.codec_context.height, stream.codec_context.width, 3), path)
        packets = [
            (packet.pts if _has_presentation_times(path) else packet.dts, packet.is_keyframe, packet.is_discard)
            for packet in container.demux(stream)
            if packet.size
        ]
        # Matroska's demuxer skips what it cannot parse, and only logs that. The others flag the packet.
        if errors := [text.strip() for _, source, text in messages if source.startswith("matroska")]:
            raise InputError(f"{path} is corrupt ({errors[0]}); copy it again, or remux its intact frames")
        # A video that was cut without re-encoding may start with frames whose references are gone.
        start = next((time for time, is_keyframe, _ in packets if is_keyframe), 0)
        times = sorted(time for time, _, is_discarded in packets if time >= start and not is_discarded)
        if not times:
            raise InputError(f"{path} has no frames; copy or export it again")
        timestamps = [time * _convert_to_fraction(stream.time_base) for time in times]
        comment = {key.lower(): text for key, text in container.metadata.items()}.get("comment", "")
        frame_rate, pixel_aspect = stream.guessed_rate, _convert_to_fraction(stream.sample_aspect_ratio or 1)

    with contextlib.closing(_decode_frames(path, timestamps, thread_count=1)) as frames:
        frame = next(frames)
    icc_profile = frame.side_data.get("ICC_PROFILE")
    display = DisplayMetadata(
        orientation=_read_orientation(frame),
        pixel_aspect=pixel_aspect,
        primaries=int(frame.color_primaries) or UNSPECIFIED,
        transfer=int(frame.color_trc) or UNSPECIFIED,
        icc_profile=bytes(icc_profile) if icc_profile else b"",
    )
    is_untagged = _is_ycbcr(frame) and frame.colorspace == UNSPECIFIED
    assumed_matrix = ("bt709" if frame.height >= MIN_HD_HEIGHT else "bt601") if is_untagged else None
    return VideoInfo(path, timestamps, frame_rate, comment, display, assumed_matrix)


def decode_video(
    info: VideoInfo, indices: Sequence[int], color_matrix: str | None = None, thread_count: int = 0
) -> Generator[DecodedImage, None, None]:
    """Yield the frames at ascending `indices`. The others are decoded too, since seeking can be inexact.

    `color_matrix` overrides the file's. A `thread_count` of 0 is one per CPU.
    """
    matrix, selected = color_matrix or info.assumed_matrix, set(indices)
    with contextlib.closing(_decode_frames(info.path, info.timestamps, thread_count)) as frames:
        for frame in (frame for index, frame in enumerate(frames) if index in selected):
            if matrix and _is_ycbcr(frame):
                frame.colorspace = COLOR_MATRICES[matrix]
            is_high_bit_depth = frame.format.components[0].bits > 8
            if frame.format.name.startswith("gray"):
                pixel_format = "gray16le" if is_high_bit_depth else "gray"
            else:
                pixel_format = "rgb48le" if is_high_bit_depth else "rgb24"
            with wrap_decoder_errors(info.path):
                pixels = frame.to_ndarray(format=pixel_format, interpolation=SWSCALE_FLAGS, threads=thread_count)
            yield DecodedImage(pixels, comment=info.comment, display=info.display)


def _decode_frames(path: Path, timestamps: Sequence[Fraction], thread_count: int) -> Generator[Any, None, None]:
    """Yield the frame at each of `timestamps`. Raise at the first that is corrupt, or that the decoder omits."""
    index = 0
    with wrap_decoder_errors(path), _open_container(path, "r") as container:
        stream = container.streams.video[0]
        stream.codec_context.options, stream.codec_context.thread_count = dict(DECODER_OPTIONS), thread_count
        time_base, has_times = _convert_to_fraction(stream.time_base), _has_presentation_times(path)
        for packet in container.demux(stream):
            time = packet.pts * time_base if has_times and packet.size else None
            if time is not None and time < timestamps[0] and not (packet.is_discard or packet.is_keyframe):
                continue
            frames, error = _decode_packet(packet)
            if error:
                raise _create_corruption_error(path, timestamps.index(time) if time in timestamps else index, error)
            for frame in frames:
                if frame.is_corrupt or (has_times and frame.pts * time_base != timestamps[index]):
                    raise _create_corruption_error(path, index, "it cannot be decoded completely")
                yield frame
                index += 1
    if index < len(timestamps):
        raise _create_corruption_error(path, index, "the video ends before it")


def _decode_packet(packet: Any) -> tuple[list[Any], str | None]:
    """Return the frames that `packet` completes, and the decoder's error if there is one."""
    if packet.is_corrupt:
        return [], "its data is incomplete"
    with av.logging.Capture() as messages:
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            return [], messages[-1][2].strip() if messages else error.strerror
    # FFV1 only logs a failed checksum. Other logged errors, such as a webcam's unknown JPEG markers, are harmless.
    return frames, next((text.strip() for _, _, text in messages if "CRC mismatch" in text), None)


def _create_corruption_error(path: Path, frame_index: int, reason: str) -> InputError:
    return InputError(
        f"{path} is corrupt at frame {frame_index} ({reason}); copy it again, or cut it before that frame"
    )


def _has_presentation_times(path: Path) -> bool:
    """AVI stores only decoding times, which sorted are the presentation times."""
    return path.suffix.lower() != ".avi"


def _is_ycbcr(frame: Any) -> bool:
    return len(frame.format.components) >= 3 and not frame.format.is_rgb


def _convert_to_fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)


def _build_display_matrix(orientation: int) -> list[int]:
    is_transposed, row_step, column_step = ORIENTATIONS[orientation]
    a, b, c, d = (0, row_step, column_step, 0) if is_transposed else (column_step, 0, 0, row_step)
    return [value * MATRIX_ONE for value in (a, b, 0, c, d, 0, 0, 0, 1 << 14)]


def _read_orientation(frame: Any) -> int:
    """Return the EXIF orientation that is closest to the display matrix of `frame`."""
    if not (side_data := frame.side_data.get("DISPLAYMATRIX")):
        return 1
    matrix = np.array(struct.unpack("9i", bytes(side_data))[:5], float)
    return max(ORIENTATIONS, key=lambda orientation: matrix @ _build_display_matrix(orientation)[:5])


class VideoEncoder(contextlib.ExitStack):
    """Encodes frames one at a time, and flushes the file when it is closed."""

    def __init__(
        self, path: Path, frame_rate: Fraction, comment: str, display: DisplayMetadata, thread_count: int
    ) -> None:
        super().__init__()
        self._container = self.enter_context(_open_container(path, "w"))
        self._container.metadata["comment"] = comment
        self._is_lossless = path.suffix.lower() in LOSSLESS_SUFFIXES
        self._frame_rate = frame_rate
        self._display = display
        self._thread_count = thread_count
        self._primaries, self._transfer = display.color_space or (UNSPECIFIED, UNSPECIFIED)
        self._matrix = "bt2020" if self._primaries == BT2020_PRIMARIES else "bt709"
        self._stream: Any = None

    def encode_frame(self, pixels: np.ndarray) -> None:
        pixels = np.ascontiguousarray(convert_to_integers(pixels))
        input_format, lossless_format = {
            (2, 1): ("gray", "gray"),
            (2, 2): ("gray16le", "gray16le"),
            (3, 1): ("rgb24", "bgr0"),
            (3, 2): ("rgb48le", "gbrp16le"),
        }[pixels.ndim, pixels.itemsize]
        frame = av.VideoFrame.from_ndarray(pixels, input_format)
        if self._is_lossless:
            frame = frame.reformat(format=lossless_format, threads=self._thread_count)
        else:
            frame = self._convert_to_ycbcr(frame, bit_depth=8 if pixels.itemsize == 1 else 10)
        if self._stream is None:
            self._add_stream(frame)
        self._container.mux(self._stream.encode(frame))

    def _convert_to_ycbcr(self, frame: av.VideoFrame, bit_depth: int) -> av.VideoFrame:
        """Convert `frame` with its chroma sited left, as H.264 specifies. Only FFmpeg's filter has that option."""
        subsampling = "420" if frame.width % 2 == frame.height % 2 == 0 else "444"
        options = f"out_color_matrix={self._matrix}:out_range=tv:out_chroma_loc=left:flags={SWSCALE_FLAGS}"
        graph = av.filter.Graph()  # per frame, so that its buffers do not stay allocated for every view
        graph.threads = self._thread_count
        graph.link_nodes(
            graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)),
            graph.add("scale", options),
            graph.add("format", f"yuv{subsampling}p{'10le' if bit_depth == 10 else ''}"),
            graph.add("buffersink"),
        ).configure()
        graph.vpush(frame)
        converted = graph.vpull()
        converted.time_base = 1 / self._frame_rate
        return converted

    def _add_stream(self, frame: av.VideoFrame) -> None:
        codec, options = ("ffv1", {}) if self._is_lossless else ("libx264", H264_OPTIONS)
        self._stream = self._container.add_stream(codec, self._frame_rate, options)
        encoder = self._stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
        encoder.thread_count = self._thread_count
        encoder.color_primaries, encoder.color_trc = self._primaries, self._transfer
        if not self._is_lossless:
            encoder.colorspace, encoder.color_range = COLOR_MATRICES[self._matrix], LIMITED_RANGE
        if self._display.pixel_aspect != 1:
            encoder.sample_aspect_ratio = self._display.pixel_aspect
        if self._display.orientation != 1:
            self._stream.set_display_matrix(_build_display_matrix(self._display.orientation))
        self.callback(lambda: self._container.mux(self._stream.encode()))


def concatenate_videos(
    segments: Sequence[Path], path: Path, frame_rate: Fraction, timestamps: Sequence[Fraction]
) -> None:
    """Remux `segments`, which `VideoEncoder` wrote, into `path`, with one of `timestamps` for each frame."""
    time_base, ticks = _quantize_timestamps(path, _convert_to_fraction(frame_rate), timestamps)
    with _open_container(path, "w") as output:
        stream, frame_index = None, 0
        for segment in segments:
            with _open_container(segment, "r") as container:
                source = container.streams.video[0]
                if stream is None:
                    output.metadata.update(container.metadata)
                    stream = output.add_stream_from_template(source)
                    stream.time_base = time_base
                if _get_frame_format(source) != _get_frame_format(stream):
                    raise InputError(
                        f"the frames change in size or bit depth at frame {frame_index}; write a directory of frames"
                    )
                for packet in (packet for packet in container.demux(source) if packet.size):
                    packet.stream = stream
                    packet.time_base = time_base
                    packet.pts = packet.dts = ticks[frame_index]
                    packet.duration = ticks[frame_index + 1] - ticks[frame_index]
                    output.mux(packet)
                    frame_index += 1


def _quantize_timestamps(
    path: Path, frame_rate: Fraction, timestamps: Sequence[Fraction]
) -> tuple[Fraction, list[int]]:
    """Return a time base for `path`, and in it the strictly increasing `timestamps`, followed by the end time."""
    origin = 0 if _has_presentation_times(path) else timestamps[0]
    times = [time - origin for time in (*timestamps, timestamps[-1] + 1 / frame_rate)]
    if all(abs(time - round(time * frame_rate) / frame_rate) <= TIMESTAMP_PRECISION for time in times):
        time_base = 1 / frame_rate
    else:
        time_base = VARIABLE_RATE_TIME_BASE if _has_presentation_times(path) else AVI_TIME_BASE
    ticks = (round(time / time_base) for time in times)
    return time_base, list(itertools.accumulate(ticks, lambda previous, tick: max(previous + 1, tick)))


def _get_frame_format(stream: Any) -> tuple[int, int, str]:
    return stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt


@contextlib.contextmanager
def _open_container(path: Path, mode: Any) -> Iterator[Any]:
    with (
        path.open("rb") if mode == "r" else OutputFile(path) as file,
        av.open(file, mode, CONTAINERS[path.suffix.lower()]) as container,
    ):
        yield container
