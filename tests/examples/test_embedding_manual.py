"""Steps 2 to 5 of docs/embedding.md, as they are written, with video files for the cameras."""

import re
import shlex

from lftrt.cli.main import main
from tests.support.camera_array import CameraArray, write_video


def test_manual_leads_from_raw_cameras_to_stream(tiny_lfamf_bundle, pytestconfig, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "build").mkdir()
    (tmp_path / "build/lfamf_7x7").symlink_to(tiny_lfamf_bundle)
    frame = CameraArray(size=(64, 72), focal_length=100, max_disparity=6).render_frame()
    for index, view in zip((0, 2, 4, 6), frame.reshape(4, *frame.shape[2:]), strict=True):
        write_video(f"video{index}.mkv", [view] * 3, "FFV1")

    manual = (pytestconfig.rootpath / "docs/embedding.md").read_text()
    steps, variables = manual[manual.index("## 2.") : manual.index("## 6.")], {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", steps, re.DOTALL):
        if language == "python":
            exec(code.replace("/dev/video{index}", "video{index}.mkv"), variables)
        else:
            assert all(main(shlex.split(line)[1:]) == 0 for line in code.splitlines())
    assert variables["views"].shape == (7, 7, 64, 72, 3) and (tmp_path / "views_sweep.gif").exists()
    assert (variables["center"] == variables["views"][3, 3]).all()
    assert "frames_in=1, frames_out=1" in capsys.readouterr().out
