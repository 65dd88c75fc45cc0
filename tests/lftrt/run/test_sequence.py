"""`lftrt run` on sequences: input layouts, video, resuming and prefetching."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from export.scenes import SceneRenderer
from lftrt.run import executors, sequence_writer
from lftrt.run.config import PREVIOUS_RESULT_VERSION
from lftrt.run.executors import FrameResult
from lftrt.run.sequence import SequenceJob
from runtime import Engine, read_lightfield
from tests.support.fake_networks import render_textured_surface
from tests.support.sequences import (
    FRAMES,
    get_mtimes,
    read_sequence,
    run_cli,
    save_arrays,
    save_images,
    save_video,
    save_videos,
)

GRAY16_FRAMES, RGB16_FRAMES = FRAMES[..., 0].astype(np.uint16) * 257, FRAMES.astype(np.uint16) * 201
RELEASED_BUNDLE = Path(__file__).parents[2] / "released/format_2"


@pytest.fixture(scope="module")
def expected(tiny_lfamf_bundle):
    engine = Engine(tiny_lfamf_bundle, unrelated_frames=True)
    views, disparity_maps = zip(*map(engine.with_disparity, FRAMES), strict=True)
    return np.array(views), np.array(disparity_maps)


@pytest.mark.parametrize(
    "name",
    [
        "frame_{t}/view_{u}_{v}.png",
        "{t}/input_Cam{n:03}.png",
        "cam{n:02}/{t}.png",
        "camera_{u}_{v}/camera_{u}_{v}_img{t}.bmp",
        "frame{t:03}_{u}_{v}.png",
        "cam{n:02}_{t:04}.png",
        "view_{u}_{v}_t{t}.tif",
    ],
)
def test_frame_number_is_inferred_from_names(tmp_path, name):
    assert np.array_equal(read_sequence(save_images(tmp_path, name)), FRAMES)


@pytest.mark.parametrize(("name", "axes"), [("{u}_{v}_{t}.png", "UVT"), ("{n}/{t}.png", "NT")])
def test_ambiguous_frame_number_needs_axes(tmp_path, name, axes):
    with pytest.raises(ValueError, match=f"--axes.*{axes}"):
        read_sequence(save_images(tmp_path, name))
    assert np.array_equal(read_sequence(tmp_path, axes=axes), FRAMES)


@pytest.mark.parametrize("save", [save_arrays, save_videos, lambda directory: save_images(directory, "cam{n}/{t}.png")])
def test_frames_match_engine_output(tiny_lfamf_bundle, expected, tmp_path, save):
    out = tmp_path / "out"
    assert run_cli("run", tiny_lfamf_bundle, save(tmp_path / "in"), "-o", out, "--format", "npy", "--disparity") == 0
    assert np.array_equal(read_sequence(out), expected[0])
    disparity_maps = sorted((out / "disparity").iterdir(), key=lambda path: (len(path.name), path.name))
    assert np.array_equal(list(map(Image.open, disparity_maps)), expected[1])


def test_unequal_frame_counts_name_the_cameras(tiny_lfamf_bundle, tmp_path, capsys):
    (save_images(tmp_path / "images", "cam{n}/{t}.png") / "cam2/10.png").unlink()
    save_video(save_videos(tmp_path / "videos") / "cam1.mp4", FRAMES[:3, 0, 1])
    assert run_cli("run", tiny_lfamf_bundle, tmp_path / "images", tmp_path / "videos", "-o", tmp_path / "out") == 1
    messages = capsys.readouterr().err
    assert "cam2/11.png has 4, without frame 10" in messages and "cam1.mp4 has 3" in messages
    assert not (tmp_path / "out").exists()


def test_killed_run_resumes(tiny_lfamf_bundle, expected, tmp_path):
    program = """
import os, signal, sys
from lftrt.cli.main import main
from lftrt.run.journal import Journal
record_output = Journal.record_output
def record_and_kill(self, output, *arguments):
    record_output(self, output, *arguments)
    if output.name == "frame_000010":
        os.kill(os.getpid(), signal.SIGKILL)
Journal.record_output = record_and_kill
main(sys.argv[1:])
"""
    out = tmp_path / "out"
    command = ["run", tiny_lfamf_bundle, save_images(tmp_path / "in", "cam{n}/{t}.png"), "-o", out]
    assert subprocess.run([sys.executable, "-c", program, *command]).returncode == -signal.SIGKILL
    before = {path: mtime for path, mtime in get_mtimes(out).items() if ".lftrt" not in str(path)}
    assert len(before) == 2 * 49
    assert run_cli(*command) == 0
    assert np.array_equal(read_sequence(out), expected[0]) and before.items() < get_mtimes(out).items()
    assert not list(out.glob(".lftrt-*"))


def test_resume_reuses_only_matching_frames(tiny_lfamf_bundle, tmp_path, identity_pipeline, capsys):
    source, out = save_images(tmp_path / "in", "cam{n}/{t}.png"), tmp_path / "out"
    assert run_cli("run", tiny_lfamf_bundle, source, "-o", out) == 0
    (out / "frame_000009/view_01_02.png").unlink()
    (out / "frame_000012/notes.txt").write_text("user file")
    identity_pipeline.clear()
    assert run_cli("run", tiny_lfamf_bundle, source, "-o", out) == 0 and identity_pipeline == ["frame_000009"]

    other_bundle = shutil.copytree(tiny_lfamf_bundle, tmp_path / "bundle")
    manifest = other_bundle / "manifest.json"
    manifest.write_text(manifest.read_text().replace("tiny.pth", "other.pth"))
    other_input = save_images(tmp_path / "other", "cam{n}/{t}.png", 255 - FRAMES[:4])
    before = get_mtimes(out)
    for bundle, frames in ((other_bundle, source), (tiny_lfamf_bundle, other_input)):
        assert run_cli("run", bundle, frames, "-o", out) == 1
        assert "another input, bundle or options" in capsys.readouterr().err and get_mtimes(out) == before
    assert run_cli("run", tiny_lfamf_bundle, other_input, "-o", out, "--overwrite") == 0
    assert "keeps what another run wrote: frame_000012/" in capsys.readouterr().err
    assert get_mtimes(out / "frame_000012").items() < before.items() and len(get_mtimes(out)) == len(before)
    shutil.rmtree(out / "frame_000012")
    assert np.array_equal(read_sequence(out), 255 - FRAMES[:4])


def test_corrupt_frame_stops_after_preceding_frames(tiny_lfamf_bundle, tmp_path, identity_pipeline, capsys):
    source, out = save_arrays(tmp_path / "in"), tmp_path / "out"
    (source / "shot11.npy").write_text("corrupt")
    assert run_cli("run", tiny_lfamf_bundle, source, "-o", out, "--format", "npy") == 1
    assert "shot11.npy is corrupt" in capsys.readouterr().err and np.array_equal(read_sequence(out), FRAMES[:3])
    assert run_cli("run", tiny_lfamf_bundle, source, "-o", source, "--format", "npy", "--overwrite") == 1


@pytest.mark.parametrize(
    ("output", "options", "frames"),
    [
        *(("out.mkv", [], frames) for frames in (FRAMES, GRAY16_FRAMES, RGB16_FRAMES)),
        *(("out.avi", [], frames) for frames in (FRAMES, GRAY16_FRAMES, RGB16_FRAMES)),
        ("out", ["--format", "mkv"], RGB16_FRAMES),
    ],
)
def test_lossless_video_resumes_by_segment(
    tiny_lfamf_bundle, tmp_path, identity_pipeline, monkeypatch, output, options, frames
):
    monkeypatch.setattr(sequence_writer, "VIDEO_SEGMENT_FRAMES", 2)
    command = ["run", tiny_lfamf_bundle, save_arrays(tmp_path / "in", frames), "-o", tmp_path / output, *options]
    (tmp_path / "in/shot11.npy").write_text("corrupt")
    assert run_cli(*command) == 1
    save_arrays(tmp_path / "in", frames)
    identity_pipeline.clear()
    assert run_cli(*command) == 0 and len(identity_pipeline) == 3
    np.testing.assert_array_equal(read_sequence(tmp_path / output, mosaic="views", views=(2, 2)), frames, strict=True)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("width", [32, 33])
def test_h264_keeps_colors_order_and_frame_rate(tiny_lfamf_bundle, tmp_path, identity_pipeline, monkeypatch, width):
    monkeypatch.setattr(sequence_writer, "VIDEO_SEGMENT_FRAMES", 2)
    colors = np.array([(200, 30, 30), (30, 200, 30), (30, 30, 200), (128, 128, 128), (250, 250, 10)], np.uint8)
    frames = np.broadcast_to(colors[:, None, None, None, None], (5, 2, 2, 16, width, 3))
    source, out = save_videos(tmp_path / "in", frames), tmp_path / "out"
    assert run_cli("run", tiny_lfamf_bundle, source, "-o", out, "--format", "mp4") == 0
    np.testing.assert_allclose(read_sequence(out), frames, atol=3)
    with av.open(out / "view_01_02.mp4") as container:
        decoded = list(container.decode())
    assert [frame.time for frame in decoded] == pytest.approx(np.arange(5) / 25)
    luma = [bytes(frame.planes[0])[0] for frame in decoded]
    np.testing.assert_allclose(luma, 16 + 219 / 255 * colors @ [0.2126, 0.7152, 0.0722], atol=2)  # BT.709


def test_video_rejects_frame_size_change(tiny_lfamf_bundle, tmp_path, identity_pipeline, monkeypatch, capsys):
    monkeypatch.setattr(sequence_writer, "VIDEO_SEGMENT_FRAMES", 2)
    source = save_arrays(tmp_path / "in", [*FRAMES[:2], *FRAMES[2:, :, :, :6]])
    for _ in range(2):  # the second run resumes at the change, so it reads only one size
        assert run_cli("run", tiny_lfamf_bundle, source, "-o", tmp_path / "out.mkv") == 1
        assert "the frames change" in capsys.readouterr().err and not (tmp_path / "out.mkv").exists()


def test_view_order_is_validated_after_blank_frames(tiny_bundle, tmp_path, identity_pipeline, capsys):
    swapped = (SceneRenderer(0).render(5, 48, 48, max_disparity=1) * 255).astype(np.uint8).swapaxes(0, 1)
    source = save_images(tmp_path / "in", "cam{n}/{t}.bmp", np.array([0 * swapped, swapped]))
    assert run_cli("run", tiny_bundle, source, "-o", tmp_path / "out") == 1
    assert "frame_000009: by the parallax, the view axes are swapped" in capsys.readouterr().err


def test_camera_that_dies_mid_sequence_stops_the_run(tiny_bundle, tmp_path, identity_pipeline, capsys):
    frames = np.array([render_textured_surface(1, (64, 64), views=5) * 255] * 3, np.uint8)
    frames[2, 1, 3] = 0
    assert (
        run_cli("run", tiny_bundle, save_images(tmp_path / "in", "cam{n}/{t}.bmp", frames), "-o", tmp_path / "out") == 1
    )
    assert "shows no image" in capsys.readouterr().err and len(identity_pipeline) == 2


def test_reading_and_inference_overlap_writing(tiny_lfamf_bundle, tmp_path, identity_pipeline, monkeypatch):
    third_is_computed, overlapped = threading.Event(), []

    def run_task(self, task, progress):
        if task.label.endswith("shot10"):
            third_is_computed.set()
        return FrameResult(task.frame, None)

    def write_files(self, staged_path, encoding):
        overlapped.append(third_is_computed.wait(30))
        encoding.encode_lightfield(staged_path, self.views)

    monkeypatch.setattr(executors.EnginePipeline, "run_task", run_task)
    monkeypatch.setattr(FrameResult, "write_files", write_files)
    assert run_cli("run", tiny_lfamf_bundle, save_arrays(tmp_path / "in"), "-o", tmp_path / "out") == 0
    assert overlapped == [True] * 5


def test_memory_is_bounded(tiny_lfamf_bundle, tmp_path, identity_pipeline):
    frame = np.zeros((2, 2, 256, 256), np.float32)
    source = save_arrays(tmp_path / "in", [frame] * 60)
    tracemalloc.start()
    status = run_cli(
        "run", tiny_lfamf_bundle, source, "-o", tmp_path / "out", "--format", "npy", "--view-order", "keep"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0 and np.array_equal(read_lightfield(tmp_path / "out/shot67.npy"), frame)
    assert peak < 15 * frame.nbytes


@contextlib.contextmanager
def write_previous_version():
    """Make runs write the digests of 0.4.0 and 0.5.0, and stop before they join a video's segments."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SequenceJob._compute_digest, "__defaults__", (PREVIOUS_RESULT_VERSION,))
        patch.setattr(sequence_writer.VideoWriter, "finalize_output", lambda self: None)
        yield


@pytest.mark.parametrize(
    ("options", "expected_digest"),
    [
        ("-o out", "259ebe664491db6f"),
        ("-o out --format npy --bits 8 --central 5", "8e04946184e2543f"),
        ("-o out --format macropixels --views 5 --only row", "a748b218db078a49"),
        ("-o out.mkv --fps 30000/1001 --view-order swap-axes,keep", "14fb7761a294cf8c"),
        ("-o out --format mp4 --mosaic views --only 1_1", "265687b6488e69b8"),
    ],
)
def test_journal_digest_matches_release_0_4_0(tmp_path, identity_pipeline, monkeypatch, options, expected_digest):
    """The digests are those that 0.4.0 wrote. With any other, its unfinished runs could not be resumed."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for frame, camera in np.ndindex(2, 25):
        Path(f"in/{frame}_{camera}.pgm").write_bytes(b"P5\n8 8\n255\n" + bytes(64))
    command = "run", RELEASED_BUNDLE, "in", "--axes", "tn", *options.split()
    with write_previous_version():
        assert run_cli(*command) == 0
    (journal,) = tmp_path.rglob(".lftrt_take.jsonl")
    entry = next(json.loads(line) for line in journal.read_text().splitlines() if "digest" in line)
    assert entry.keys() == {"output", "digest", "files"} and entry["digest"].startswith(expected_digest)
    assert run_cli(*command) == 0 and len(identity_pipeline) == (4 if "mp4" in options else 2)


def test_previous_version_is_recomputed_where_results_differ(tmp_path, identity_pipeline, capsys):
    """Frame 8 is dim, and frame 9 has an orientation."""
    frames = np.tile(FRAMES[:3, :1, :1], (1, 5, 5, 1, 1, 1)) // np.array([4, 1, 1], np.uint8).reshape(3, 1, 1, 1, 1, 1)
    source = save_images(tmp_path / "in", "frame{t}/{u}_{v}.png", frames)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for path in (source / "frame9").iterdir():
        Image.fromarray(frames[1, 0, 0]).save(path, exif=exif)
    command = "run", RELEASED_BUNDLE, source, "-o", tmp_path / "out"
    with write_previous_version():
        assert run_cli(*command) == 0
    identity_pipeline.clear()
    assert run_cli(*command) == 0 and sorted(identity_pipeline) == ["frame_000008", "frame_000009"]
    assert "has 2 frames of an earlier release" in capsys.readouterr().err
    assert np.array_equal(read_sequence(tmp_path / "out"), frames)
