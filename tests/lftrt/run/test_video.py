"""Video as input and output of `lftrt run`: timestamps, corruption, color and limits."""

from fractions import Fraction

import av
import numpy as np
import pytest

from lftrt.run import sequence_writer, video
from runtime import InputError
from runtime.io.display import NO_METADATA
from tests.support.fake_networks import render_textured_surface
from tests.support.sequences import FRAMES, read_sequence, run_cli, save_arrays, save_video, save_videos

COLOR = (200, 40, 40)
LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}  # of red and blue


def save_rig(directory, ticks_by_camera, suffix=".mp4", **options):
    """Save a video per camera in which each frame has 10 times its rounded tick as its value."""
    directory.mkdir()
    for camera, ticks in enumerate(ticks_by_camera):
        images = [np.full((16, 16, 3), 10 * round(tick), np.uint8) for tick in ticks]
        save_video(directory / f"cam{camera}{suffix}", images, ticks, **options)
    return directory


def create_ycbcr_frame(matrix, height, bit_depth=8):
    """Return a frame of `COLOR` in the limited range, by the standards' formulas."""
    (red, green, blue), (red_weight, blue_weight) = np.array(COLOR) / 255, LUMA_WEIGHTS[matrix]
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    values = 16 + 219 * luma, 128 + 112 * (blue - luma) / (1 - blue_weight), 128 + 112 * (red - luma) / (1 - red_weight)
    frame, dtype = (
        av.VideoFrame(16, height, "yuv420p" if bit_depth == 8 else "yuv420p10le"),
        "u1" if bit_depth == 8 else "<u2",
    )
    for plane, value in zip(frame.planes, values, strict=True):
        plane.update(np.full(plane.buffer_size // np.dtype(dtype).itemsize, round(value * 2 ** (bit_depth - 8)), dtype))
    return frame


def decode_frames(path):
    with av.open(path) as container:
        return list(container.decode())


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".mp4", {"codec": "libx264", "options": {"crf": "1", "bf": "2", "b_strategy": "0"}, "pix_fmt": "yuv420p"}),
        (".mkv", {}),
        (".avi", {"codec": "ffv1", "options": {}, "pix_fmt": "bgr0"}),
    ],
)
def test_dropped_frames_are_reported(tiny_lfamf_bundle, tmp_path, identity_pipeline, capsys, suffix, options):
    ticks = [[tick for tick in range(10) if tick != dropped] for dropped in (7, 2, 8, 3)]
    source, out = save_rig(tmp_path / "in", ticks, suffix, **options), tmp_path / "out"
    assert run_cli("run", tiny_lfamf_bundle, source, "-o", out, "--format", "npy") == 0
    assert f"skipped frames 2 (0.080 s), missing from cam1{suffix}" in capsys.readouterr().err
    moments = {path.name: set(np.rint(np.load(path) / 10).flat) for path in out.glob("*.npy")}
    assert moments == {f"frame_{tick:06}.npy": {tick} for tick in (0, 1, 4, 5, 6, 9)}


def test_cameras_may_start_apart_and_jitter(tiny_lfamf_bundle, tmp_path, identity_pipeline, capsys):
    ticks = [range(8), range(3, 11), [tick + 0.1 * (tick % 3) for tick in range(8)], range(8)]
    assert run_cli("run", tiny_lfamf_bundle, save_rig(tmp_path / "in", ticks, ".mkv"), "-o", tmp_path / "out.mkv") == 0
    messages = capsys.readouterr().err
    assert "skipped frames 0 to 2 (0.000 s), missing from cam1.mkv" in messages and "by up to 8.0 ms" in messages
    frames = [
        (round(25 * frame.time), set(frame.to_ndarray(format="rgb24").flat))
        for frame in decode_frames(tmp_path / "out.mkv")
    ]
    assert frames == [(tick, {10 * tick}) for tick in range(3, 8)]


@pytest.mark.parametrize(
    ("last_ticks", "message"),
    [([0.5, 1.5, 2.5, 3.5], "no timestamp in common"), (range(7), "may not have started together.*cam3.mkv has 7")],
)
def test_unsynchronized_cameras_are_rejected(tmp_path, last_ticks, message):
    with pytest.raises(InputError, match=message):
        read_sequence(save_rig(tmp_path / "in", [*[range(4)] * 3, last_ticks], ".mkv"))


@pytest.mark.parametrize("ticks", [[0, 1, 2, 3, 7, 11, 15, 19], [0, 1.25, 2, 3.5, 7]])
@pytest.mark.parametrize("output", ["out.mp4", "out.mkv", "out.avi"])
def test_timestamps_are_kept(tiny_lfamf_bundle, tmp_path, identity_pipeline, monkeypatch, ticks, output):
    monkeypatch.setattr(sequence_writer, "VIDEO_SEGMENT_FRAMES", 3)
    command = "run", tiny_lfamf_bundle, save_rig(tmp_path / "in", [ticks] * 4), "-o", tmp_path / output
    assert run_cli(*command) == 0
    assert [frame.time for frame in decode_frames(tmp_path / output)] == pytest.approx(np.array(ticks) / 25, abs=1e-3)
    assert run_cli(*command, "--fps", 50, "--overwrite") == 0
    assert [frame.time for frame in decode_frames(tmp_path / output)] == pytest.approx(np.arange(len(ticks)) / 50)


@pytest.fixture(scope="module")
def textured_frames():
    views = (render_textured_surface(0.5, (64, 96), views=2) * 255).astype(np.uint8)
    return np.array([views[..., 4 * index : 4 * index + 64, None].repeat(3, -1) for index in range(8)])


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".mp4", {"codec": "libx264", "options": {"crf": "4", "g": "3", "bf": "0"}, "pix_fmt": "yuv420p"}),
        (".mkv", {"codec": "ffv1", "options": {"level": "3", "slicecrc": "1", "g": "1"}, "pix_fmt": "bgr0"}),
    ],
)
@pytest.mark.parametrize("is_truncated", [False, True])
def test_corrupt_frame_is_named(
    tiny_lfamf_bundle, textured_frames, tmp_path, identity_pipeline, capsys, suffix, options, is_truncated
):
    path = save_videos(tmp_path / "in", textured_frames, suffix, **options) / f"cam1{suffix}"
    with av.open(path) as container:
        packet = list(container.demux())[3]
    content, start = path.read_bytes(), packet.pos + packet.size // 2
    path.write_bytes(content[:start] + (b"" if is_truncated else bytes(64) + content[start + 64 :]))
    for _ in range(2):  # PyAV suppresses a repeated log message by default
        assert run_cli("run", tiny_lfamf_bundle, path.parent, "-o", tmp_path / "out", "--format", "npy") == 1
        assert f"{path} is corrupt{'' if is_truncated else ' at frame 3'}" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/*.npy"))) == (0 if is_truncated else 3)


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"x264-params": "keyint=6:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("libx265", {"x265-params": "keyint=6:bframes=3:b-adapt=0:scenecut=0:log-level=none:pools=none"}),
    ],
)
def test_video_cut_at_open_gop_is_not_corrupt(tmp_path, codec, options):
    images = [np.full((64, 64, 3), 10 * tick, np.uint8) for tick in range(16)]
    full = save_video(tmp_path / "full.mkv", images, codec=codec, options=options, pix_fmt="yuv420p")
    with av.open(full) as source, av.open(tmp_path / "cut.mkv", "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets[[index for index, packet in enumerate(packets) if packet.is_keyframe][1] :]:
            packet.stream = stream
            output.mux(packet)
    frames = read_sequence(tmp_path / "cut.mkv", mosaic="views", views=(2, 2))
    assert np.rint(frames.mean((1, 2, 3, 4, 5)) / 10).tolist() == list(range(6, 16))


@pytest.mark.parametrize(
    ("matrix", "height", "tags", "options"),
    [
        ("bt709", 720, {}, []),
        ("bt601", 716, {}, []),
        ("bt601", 720, {"colorspace": 6}, []),
        ("bt709", 16, {"colorspace": 1}, []),
        ("bt601", 720, {}, ["--color-matrix", "bt601"]),
        ("bt2020", 16, {"colorspace": 1}, ["--color-matrix", "bt2020"]),
    ],
)
def test_color_matrix(tiny_lfamf_bundle, tmp_path, identity_pipeline, capsys, matrix, height, tags, options):
    source = save_video(tmp_path / "in.mp4", [create_ycbcr_frame(matrix, height)], codec="libx264", **tags)
    command = (
        "run",
        tiny_lfamf_bundle,
        source,
        "-o",
        tmp_path / "out",
        "--format",
        "npy",
        "--mosaic",
        "views",
        "--views",
        2,
    )
    assert run_cli(*command, *options) == 0
    assert np.abs(np.load(tmp_path / "out/frame_000000.npy") - np.array(COLOR)).max() <= 1
    assert (f"assuming {matrix}" in capsys.readouterr().err) == (not tags and not options)
    assert run_cli(*command, "--color-matrix", "bt601" if matrix == "bt709" else "bt709") == 1  # not resumed


@pytest.mark.parametrize("output", ["out.mp4", "out.mkv", "out"])
def test_hdr_keeps_values_and_tags(tiny_lfamf_bundle, tmp_path, identity_pipeline, output):
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    source = save_video(
        tmp_path / "in.mp4", [create_ycbcr_frame("bt2020", 16, 10)], codec="libx264", options={"qp": "0"}, **tags
    )
    options = "--mosaic", "views", "--views", 2
    assert run_cli("run", tiny_lfamf_bundle, source, "-o", tmp_path / output, *options) == 0
    (frame,) = decode_frames(tmp_path / ("out/frame_000000/view_01_01.png" if output == "out" else output))
    assert (frame.color_primaries, frame.color_trc) == (9, 18) and frame.format.components[0].bits >= 10
    assert np.abs(frame.to_ndarray(format="rgb48le") / 257 - COLOR).max() < 1.5


def test_chroma_is_sited_left(tiny_lfamf_bundle, tmp_path, identity_pipeline):
    """H.264's default siting puts chroma sample i at luma column 2i."""
    wave = np.exp(2j * np.pi * np.arange(128) / 32)
    frames = np.full((2, 2, 2, 16, 128, 3), 128, np.uint8)
    frames[..., 2] = np.rint(128 + 100 * wave.real)
    out = tmp_path / "out"
    assert run_cli("run", tiny_lfamf_bundle, save_arrays(tmp_path / "in", frames), "-o", out, "--format", "mp4") == 0
    plane = decode_frames(out / "view_01_01.mp4")[0].planes[1]
    stored = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, 16:48].mean(0) @ wave[32:96:2]
    read_back = read_sequence(out)[0, 0, 0, :, 32:96, 2].mean(0) @ wave[32:96]
    assert np.abs(np.angle([stored, read_back]) * 32 / (2 * np.pi)).max() < 0.05


@pytest.mark.parametrize(("source", "output"), [("in", "out.mp4"), ("in/shot8.npy", "out.webp")])
def test_oversized_mosaic_is_rejected_before_inference(
    tiny_bundle, tmp_path, identity_pipeline, capsys, source, output
):
    save_arrays(tmp_path / "in", np.zeros((2, 5, 5, 8, 1640), np.uint8))
    assert run_cli("run", tiny_bundle, tmp_path / source, "-o", tmp_path / output) == 1
    assert "pixels a side, but the image is 80x16400" in capsys.readouterr().err
    assert not identity_pipeline and list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_h264_encoder_holds_no_frames(tmp_path):
    """A look-ahead delays packets, and keeps that many frames in memory for every view."""
    with video.VideoEncoder(tmp_path / "a.mp4", Fraction(25), "", NO_METADATA, thread_count=1) as encoder:
        encoder.encode_frame(FRAMES[0, 0, 0])
        frames = [av.VideoFrame.from_ndarray(image.copy()) for image in FRAMES[1:, 0, 0]]
        assert [len(encoder._stream.encode(frame)) for frame in frames] == [1] * 4
