import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from lftrt.cli.main import main
from lftrt.profiling import chart


def measure_bar_widths(image, color):
    """Return the width in pixels of each bar of `color` in `image`, from top to bottom."""
    row_widths = (np.asarray(image) == color).all(-1).sum(1)
    return [width for width, _ in itertools.groupby(row_widths) if width]


def test_profile_writes_table_json_and_chart(tiny_bundle, tmp_path, capsys):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    assert main(["profile", str(bundle), "--seconds", "0", "--frame", "9x20"]) == 0
    printed, report = capsys.readouterr().out, json.loads((bundle / "profile/profile.json").read_text())
    assert "ONNX Runtime's profiler (trtexec takes TensorRT plans" in printed and "p99 ms" in printed
    assert (report["frame_shape"], report["batches_per_frame"]) == ([5, 5, 9, 20, 3], 3)
    assert report["peak_memory"]["gpu_mb"] is None and report["network"]["without_cuda_graph"] is None

    *network_stages, processing_stage = report["stages_ms"].items()
    assert set(dict(network_stages)) == {"scan", "MLP", "convolutions", "upsampler", "other layers"}
    assert processing_stage[0] == "outside the network"
    assert sum(dict(network_stages).values()) == pytest.approx(3 * report["network"]["latency"]["median_ms"])
    assert "layers.1/scan_outputs/Recurrence (Scan)" in report["network"]["layers_ms"]

    image = Image.open(bundle / "profile/profile.png")
    stage_times = np.array(list(report["stages_ms"].values()))
    *network_widths, processing_width = chart.MAX_BAR_WIDTH * stage_times / stage_times.max()
    assert measure_bar_widths(image, chart.NETWORK_COLOR) == pytest.approx(network_widths, abs=2)
    assert measure_bar_widths(image, chart.PRE_POST_PROCESSING_COLOR) == pytest.approx([processing_width], abs=2)


def test_profile_reports_lfamf_stages(tiny_lfamf_bundle, tmp_path, capsys):
    assert main(["profile", str(tiny_lfamf_bundle), "--seconds", "0", "-o", str(tmp_path), "--json"]) == 0
    stages = json.loads(capsys.readouterr().out)["stages_ms"]
    assert set(stages) == {"convolutions", "warp", "attention", "other layers", "outside the network"}


def test_only_previous_profile_is_overwritten_by_default(tiny_bundle, tmp_path, capsys):
    (tmp_path / "profile.png").write_text("user data")
    command = ["profile", str(tiny_bundle), "--seconds", "0", "-o", str(tmp_path)]
    assert main(command) == 1 and (tmp_path / "profile.png").read_text() == "user data"
    assert main([*command, "--overwrite"]) == 0
    assert main(command) == 0


@pytest.mark.parametrize(
    ("options", "message"), [(["--frame", "0"], "at least 1x1"), (["--frame", "99999"], "over the limit")]
)
def test_invalid_frame_size_writes_nothing(tiny_bundle, tmp_path, capsys, options, message):
    assert main(["profile", str(tiny_bundle), "-o", str(tmp_path / "out"), *options]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_missing_bundle_creates_no_directory(tmp_path, capsys):
    assert main(["profile", str(tmp_path / "nowhere")]) == 1
    assert "not a bundle" in capsys.readouterr().err and not list(tmp_path.iterdir())
