"""`lftrt run` loses and mixes no files, through overwrites, interruptions and concurrent runs."""

import errno
import itertools
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from lftrt.run import executors, sequence_reader, sequence_writer, video
from lftrt.run.journal import JOURNAL_FILE, Journal
from runtime import InputError, read_lightfield
from runtime.io.atomic_write import OutputWriter
from runtime.io.mosaic import join_views
from tests.support.fake_networks import render_textured_surface
from tests.support.sequences import FRAMES, get_mtimes, read_sequence, run_cli, save_arrays, save_images, save_video


@pytest.fixture
def run(tiny_lfamf_bundle, identity_pipeline):
    return lambda *arguments: run_cli("run", tiny_lfamf_bundle, *arguments)


def call_before(patch, owner, name, hook):
    """Make the function `name` of `owner` first call `hook` with its arguments."""
    original = getattr(owner, name)

    def call_both(*arguments, **options):
        hook(*arguments)
        return original(*arguments, **options)

    patch.setattr(owner, name, call_both)


def test_overwrite_keeps_other_frames(run, tmp_path, capsys):
    out, reshoot = tmp_path / "out", tmp_path / "reshoot"
    assert run(save_arrays(tmp_path / "in"), "-o", out, "--format", "npy") == 0
    (save_arrays(reshoot, 255 - FRAMES[:3]) / "shot8.npy").unlink()
    assert run(reshoot, "-o", out, "--format", "npy") == 1
    assert run(reshoot, "-o", out, "--format", "npy", "--overwrite") == 0
    assert "keeps what another run wrote: shot11.npy, shot12.npy, shot8.npy" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"frames from different runs, like shot8\.npy and shot9\.npy"):
        read_sequence(out)
    (out / JOURNAL_FILE).unlink()
    assert np.array_equal(read_sequence(out), [FRAMES[0], *(255 - FRAMES[1:3]), *FRAMES[3:]])


@pytest.mark.parametrize("formats", [("npy", "mosaic"), ("png", "tif")])
def test_second_format_keeps_the_first(run, tmp_path, identity_pipeline, formats):
    command = save_arrays(tmp_path / "in"), "-o", tmp_path / "out", "--overwrite", "--format"
    assert run(*command, formats[0]) == 0
    before = get_mtimes(tmp_path / "out")
    assert run(*command, formats[1]) == run(*command, formats[0]) == 0 and len(identity_pipeline) == 10
    after = get_mtimes(tmp_path / "out")
    assert before.items() < after.items() and len(after) == 2 * len(before)


def test_copied_stale_frames_are_not_read_as_one_sequence(run, tmp_path, capsys):
    assert run(save_arrays(tmp_path / "old"), "-o", tmp_path / "first") == 0
    out = shutil.copytree(tmp_path / "first", tmp_path / "out", copy_function=shutil.copyfile)
    assert run(save_arrays(tmp_path / "new", 255 - FRAMES[:3]), "-o", out, "--overwrite") == 0
    assert "keeps what another run wrote: shot11/, shot12/" in capsys.readouterr().err
    assert run(out, "-o", tmp_path / "both.mkv") == 1 and "from different runs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "output"), [("in", "out.mkv"), ("in", "out"), ("in/shot8.npy", "out.npy"), ("in/shot8.npy", "out")]
)
def test_second_run_is_locked_out(run, tmp_path, monkeypatch, capsys, source, output):
    save_arrays(tmp_path / "in")
    command, statuses = (tmp_path / source, "-o", tmp_path / output, "--overwrite"), []

    def start_second_run(*arguments):
        monkeypatch.setattr(OutputWriter, "stage_output", stage_output)
        statuses.append(run(*command))

    stage_output = OutputWriter.stage_output
    call_before(monkeypatch, OutputWriter, "stage_output", start_second_run)
    assert (run(*command), statuses) == (0, [1]) and "another run is writing" in capsys.readouterr().err
    assert run(*command) == 0 and not list(tmp_path.rglob("*.lock"))


@pytest.mark.parametrize(
    ("owner", "name", "status"), [(sequence_reader, "read_frame", 1), (executors.FrameResult, "write_files", 0)]
)
def test_journal_records_the_bytes_that_were_read(run, tmp_path, owner, name, status):
    source, calls = save_arrays(tmp_path / "in"), []

    def replace_input(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            for path in save_arrays(tmp_path / "new", 255 - FRAMES).glob("shot[89].npy"):
                path.replace(source / path.name)

    command = source, "-o", tmp_path / "out", "--format", "npy", "--overwrite"
    with pytest.MonkeyPatch.context() as patch:
        call_before(patch, owner, name, replace_input)
        assert run(*command) == status
    assert run(*command) == 0 and np.array_equal(read_sequence(tmp_path / "out"), [*(255 - FRAMES[:2]), *FRAMES[2:]])


def test_skipped_inputs_and_gaps_are_reported(run, tmp_path, capsys):
    renamed, scenes = save_arrays(tmp_path / "renamed"), tmp_path / "scenes"
    (renamed / "shot10.npy").rename(renamed / "shot10_fixed.npy")
    (renamed / "shot12.npy").rename(renamed / "shot12.exr")
    for path in (save_images(tmp_path / "empty", "frame{t}/{u}_{v}.png") / "frame9").iterdir():
        path.unlink()
    scenes.mkdir()
    for name in ("lego_1", "lego_2", "truck", "bunny"):
        np.save(scenes / name, FRAMES[0])
    save_images(save_images(tmp_path / "rig", "cam{n}/{t}.png"), "cam{n}_thumbnail.jpg")
    assert run(renamed, tmp_path / "empty", scenes, tmp_path / "rig", "-o", tmp_path / "out") == 0
    output, messages = capsys.readouterr()
    for expected in (
        "renamed: frames are missing between the numbers 9 and 11\n",
        "renamed: skipped, as not part of the sequence: shot10_fixed.npy, shot12.exr\n",
        "empty: frames are missing between the numbers 8 and 10\n",
        "empty: skipped, as not part of the sequence: frame9/\n",
        "scenes: skipped, as not part of the sequence: bunny.npy, truck.npy\n",
        "rig: skipped, as not part of the sequence: 4 from cam0_thumbnail.jpg to cam3_thumbnail.jpg\n",
    ):
        assert expected in messages
    assert "rig: 5 frames" in output


@pytest.mark.parametrize("is_video", [False, True])
def test_resume_at_black_mosaic(run, tmp_path, identity_pipeline, is_video):
    views = (render_textured_surface(0.3, (32, 32), views=2) * 255).astype(np.uint8)[..., None].repeat(3, -1)
    frames = np.array([0 * views, views, 0 * views, 0 * views, views])
    mosaics, source = [join_views(frame, "views") for frame in frames], tmp_path / ("in.mkv" if is_video else "in")
    if is_video:
        save_video(source, mosaics)
    else:
        source.mkdir()
        for index, mosaic in enumerate(mosaics):
            Image.fromarray(mosaic).save(source / f"frame_{index:06}.png")
    command = source, "-o", tmp_path / "out", "--format", "npy"
    assert run(*command) == 0
    (tmp_path / "out/frame_000003.npy").unlink()
    assert (
        run(*command) == 0 and len(identity_pipeline) == 6 and np.array_equal(read_sequence(tmp_path / "out"), frames)
    )


@pytest.mark.parametrize(("owner", "name"), [(video, "concatenate_videos"), (sequence_writer, "shutil")])
@pytest.mark.parametrize(("output", "options"), [("out.mkv", []), ("out", ["--format", "mkv"])])
def test_resume_after_disparity_maps_are_published(run, tmp_path, identity_pipeline, owner, name, output, options):
    def raise_full_disk(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = save_arrays(tmp_path / "in"), "-o", tmp_path / output, "--disparity", *options
    failing = raise_full_disk if owner is video else SimpleNamespace(copyfile=shutil.copyfile, rmtree=raise_full_disk)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, failing)
        assert run(*command) == 1
    assert run(*command) == 0 and len(identity_pipeline) == 5 and len(list(tmp_path.rglob("*.tif"))) == 5
    assert np.array_equal(read_sequence(tmp_path / output), FRAMES) and not list(tmp_path.rglob(".*"))


def test_directory_listings_do_not_grow_with_frame_count(run, tmp_path):
    """Listing the output directory for each frame would make a run quadratic."""
    counts = []
    for frame_count in (5, 20):
        source, out, listed = (
            save_arrays(tmp_path / f"in{frame_count}", [FRAMES[0]] * frame_count),
            tmp_path / f"out{frame_count}",
            [],
        )
        with pytest.MonkeyPatch.context() as patch:
            for name in ("glob", "iterdir"):
                call_before(patch, Path, name, lambda path, *pattern, listed=listed: listed.append(path))
            assert run(source, "-o", out, "--format", "npy") == 0
        counts.append(listed.count(out) + listed.count(source))
    assert counts[0] == counts[1] > 0


@st.composite
def draw_recording(draw):
    """Draw the ticks that each of four cameras records. All have the last tick."""
    tick_count = draw(st.integers(2, 6))
    dropped = draw(st.sets(st.tuples(st.integers(0, 3), st.integers(0, tick_count - 2)), max_size=3))
    return [[tick for tick in range(tick_count) if (camera, tick) not in dropped] for camera in range(4)]


def read_values(output):
    """Return the set of values in each frame of `output`, in order."""
    if output.is_dir():
        return [set(read_lightfield(path).flat) for path in sorted(output.glob("frame_*"))]
    with av.open(output) as container:
        return [set(frame.to_ndarray(format="rgb24").flat) for frame in container.decode()]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    output=st.sampled_from([("out",), ("out", "--format", "npy", "--disparity"), ("out.mkv",)]),
    # For each run: a new recording or None, the number of file operations before an interruption, and --overwrite.
    schedule=st.lists(st.tuples(st.none() | draw_recording(), st.integers(0, 24), st.booleans()), max_size=4),
    first_recording=draw_recording(),
)
def test_any_schedule_keeps_moments_and_other_files(
    run, tmp_path_factory, monkeypatch, output, schedule, first_recording
):
    """Each pixel's value is 10 times the number of its recording, plus its tick."""
    monkeypatch.setattr(sequence_writer, "VIDEO_SEGMENT_FRAMES", 2)
    root = tmp_path_factory.mktemp("schedule")
    source, out = root / "in", root / output[0]
    source.mkdir()

    def record_videos(ticks_by_camera, number):
        for camera, ticks in enumerate(ticks_by_camera):
            images = [np.full((8, 8, 3), 10 * number + tick, np.uint8) for tick in ticks]
            save_video(source / f"cam{camera}.mkv", images, ticks, codec="ffv1", options={}, pix_fmt="bgr0")
        ticks, all_ticks = set.intersection(*map(set, ticks_by_camera)), sorted(set().union(*ticks_by_camera))
        return {f"frame_{all_ticks.index(tick):06}": {10 * number + tick} for tick in sorted(ticks)}

    expected = record_videos(first_recording, 0)
    for number, (recording, operation_count, overwrite) in enumerate([*schedule, (None, 1000, True)], start=1):
        expected = record_videos(recording, number) if recording else expected
        if out.is_dir() and get_mtimes(out):
            (out / "notes.txt").touch()
        before, countdown = get_mtimes(root), itertools.count(operation_count, -1)

        def raise_interrupt(*arguments, countdown=countdown):
            if next(countdown) == 0:
                raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in ((Journal, "_append_record"), (Path, "replace"), (Path, "rename")):
                call_before(patch, owner, name, raise_interrupt)
            status = run(source, "-o", out, *output[1:], *["--overwrite"] * overwrite)
        assert status in (0, 130) or not overwrite

        after = get_mtimes(root)
        for path in (path for path in before if after.get(path) != before[path] and ".pieces" not in str(path)):
            assert path in after and (path == out or {path.stem, path.parent.name} & expected.keys()), path
        values = read_values(out) if out.exists() else []
        assert all(len(frame_values) == 1 for frame_values in values)
        if status == 0 and out.is_dir():
            names = [path.stem for path in sorted(out.glob("frame_*"))]
            assert expected.items() <= dict(zip(names, values, strict=True)).items()
        elif status == 0:
            assert values == list(expected.values())
        if out.is_dir() and len({min(frame_values) // 10 for frame_values in values}) > 1:
            with pytest.raises(InputError, match="from different runs"):
                read_sequence(out)
