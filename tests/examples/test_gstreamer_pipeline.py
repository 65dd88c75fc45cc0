"""The GStreamer example on the real GStreamer. FFmpeg writes its inputs and reads its output."""

import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest

from runtime import Engine
from runtime.rig import Camera, Rig
from tests.support.fake_networks import render_textured_surface

HEIGHT, WIDTH = 16, 14  # GStreamer pads rows to 16 bytes; FFmpeg does not, so the files are 16 or 8 wide
TIMESTAMPS_MS = [1000, 1040, 1080, 1130, 1160, 1200]
MISSING_FRAMES = {(1, 0), (2, 3)}  # (camera, frame)
RIG = Rig(size=(HEIGHT, WIDTH), cameras=[[Camera(homography=np.eye(3), gain=(1.2, 1, 1), lens=None)] * 2] * 2)


def render_nv12_views(seed):
    views = render_textured_surface(0, (HEIGHT * 3 // 2, WIDTH), views=2, seed=seed).reshape(4, -1, WIDTH)
    return (60 + 120 * views).astype(np.uint8)


def write_video(path, images_by_timestamp):
    with av.open(path, "w") as container:
        stream = container.add_stream("rawvideo", 25, width=16, height=HEIGHT, pix_fmt="yuv420p")
        stream.codec_context.time_base, stream.codec_context.codec_tag = Fraction(1, 1000), "I420"
        for timestamp, image in images_by_timestamp.items():
            frame = av.VideoFrame.from_ndarray(np.pad(image, [(0, 0), (0, 2)]), "nv12").reformat(format="yuv420p")
            frame.pts, frame.time_base = timestamp, Fraction(1, 1000)
            container.mux(stream.encode(frame))


@pytest.fixture
def run_example(examples_venv, tiny_lfamf_bundle, pytestconfig, tmp_path):
    def run_command(*arguments):
        script = pytestconfig.rootpath / "examples/gstreamer_pipeline.py"
        command = [examples_venv / "bin/python", script, tiny_lfamf_bundle, "-o", "out put.mkv", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run_command


def test_keeps_timestamps_and_skips_incomplete_moments(run_example, tiny_lfamf_bundle, tmp_path):
    frames = [render_nv12_views(seed) for seed in range(len(TIMESTAMPS_MS))]
    for camera in range(4):
        indices = [index for index in range(len(frames)) if (camera, index) not in MISSING_FRAMES]
        jitter_ms = camera % 2
        write_video(tmp_path / f"{camera}.mkv", {TIMESTAMPS_MS[i] + jitter_ms: frames[i][camera] for i in indices})
    RIG.write(tmp_path / "rig.json")
    caps = "video/x-raw,format=I420,colorimetry=bt709,chroma-site=mpeg2"
    encoder = f"{caps} ! videocrop right={WIDTH - 8}"
    sources = [
        f"filesrc location={camera}.mkv ! matroskademux ! capssetter caps={caps} ! videocrop right=2"
        for camera in range(4)
    ]
    process = run_example("--rig", "rig.json", "--encoder", encoder, *sources)
    assert process.returncode == 0, process.stderr
    assert "camera 1 has no frame at 1.000 s" in process.stderr and "camera 2 has no frame at 1.130 s" in process.stderr

    with av.open(tmp_path / "out put.mkv") as container:
        results = {round(frame.time * 1000): frame.to_ndarray(format="nv12") for frame in container.decode(video=0)}
    assert list(results) == [1040, 1080, 1160, 1200]
    options = {"channels": "nv12", "color_matrix": "bt709", "color_range": "limited"}
    with Engine(tiny_lfamf_bundle, threads=1, rig=RIG, **options) as engine:
        for timestamp, result in results.items():
            expected = engine(list(frames[TIMESTAMPS_MS.index(timestamp)]), views=[(3, 3)])[0]
            assert np.abs(result - expected[:, :8].astype(int)).max() <= 1

    assert "exists" in run_example(*sources).stderr


def test_live_sources_drop_frames_and_keep_color(run_example, tiny_lfamf_bundle, tmp_path):
    source = (
        "videotestsrc is-live=true num-buffers=100 pattern=solid-color foreground-color=0xff28c83c "
        "! video/x-raw,format=NV12,colorimetry=bt709,width=16,height=16,framerate=10000/1"
    )
    process = run_example(*[source] * 4, "--tolerance-ms", "10000")
    assert process.returncode == 0, process.stderr
    assert "frames_in=100," in process.stdout and "frames_dropped=0," not in process.stdout
    with av.open(tmp_path / "out put.mkv") as container:
        image = next(container.decode(video=0)).to_ndarray(format="rgb24")
    with Engine(tiny_lfamf_bundle, threads=1) as engine:
        expected = engine(np.full((2, 2, 16, 16, 3), (0x28, 0xC8, 0x3C), np.uint8), views=[(3, 3)])[0]
    assert np.abs(image.mean((0, 1)) - expected.mean((0, 1))).max() < 5


def test_reports_failed_source(run_example, tmp_path):
    process = run_example(*["videotestsrc"] * 3, "filesrc location=missing.mkv ! matroskademux")
    assert process.returncode == 1 and "missing.mkv" in process.stderr and "Traceback" not in process.stderr
    assert not (tmp_path / "out put.mkv").exists()
