"""Writes and reads the frame sequences of `lftrt run`'s tests."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

from lftrt.cli.main import main
from lftrt.run.sequence_reader import find_sequence
from runtime.io.common import LayoutHints

FRAMES = np.random.default_rng(0).integers(0, 255, (5, 2, 2, 8, 10, 3), np.uint8)


def run_cli(*arguments):
    return main(list(map(str, arguments)))


def save_images(directory, name, frames=FRAMES):
    for t, u, v in np.ndindex(frames.shape[:3]):
        path = directory / name.format(t=t + 8, u=u, v=v, n=u * frames.shape[2] + v)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frames[t, u, v]).save(path)
    return directory


def save_arrays(directory, frames=FRAMES):
    directory.mkdir(exist_ok=True)
    for t, frame in enumerate(frames):
        np.save(directory / f"shot{t + 8}.npy", frame)
    return directory


def save_video(path, images, ticks=None, codec="libx264rgb", options=None, configure_stream=None, **attributes):
    """Encode `images`, arrays or PyAV frames, at `ticks` of 1/25 s. By default, the encoding is lossless."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, {"crf": "0"} if options is None else options)
        frames = [
            av.VideoFrame.from_ndarray(image.copy()) if isinstance(image, np.ndarray) else image for image in images
        ]
        defaults = {"height": frames[0].height, "width": frames[0].width, "pix_fmt": frames[0].format.name}
        for name, value in (defaults | {"thread_count": 1} | attributes).items():
            setattr(stream.codec_context, name, value)
        stream.codec_context.time_base = Fraction(1, 25 if path.suffix == ".avi" else 1000)
        if configure_stream:
            configure_stream(stream)
        for frame, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame.pts, frame.time_base = round(40 * tick), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def save_videos(directory, frames=FRAMES, suffix=".mp4", **options):
    directory.mkdir(exist_ok=True)
    for n, (u, v) in enumerate(np.ndindex(frames.shape[1:3])):
        save_video(directory / f"cam{n}{suffix}", frames[:, u, v], **options)
    return directory


def read_sequence(path, **hints):
    sequence = find_sequence(path, LayoutHints(**hints))
    return np.array([result.lightfield for result in sequence.read_frames(range(len(sequence.frames)))])


def get_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("[!.]*") if path.is_file()}
