"""`make gpu-check` continues after any failure, and its report gives each check's result."""

import importlib
import os
import pickle
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.gpu_check import cli, networks, streams
from benchmarks.gpu_check.check import Check, CheckContext, CheckSkipped
from benchmarks.gpu_check.stages import Stage, list_default_stages, list_frame_stages
from runtime.device import CudaDevice
from runtime.manifest import WEIGHTS_FILE, Manifest, compute_sha256
from tests.support.software_gpu import gpu_check

FAKE_CHECKS = """
import os, time
from benchmarks.gpu_check.check import CheckSkipped

def fail(context): print("partial output"); raise ValueError("a | b")
def crash(context): os.abort()
def skip(context): raise CheckSkipped("no such library")
def hang(context): time.sleep(600)
def read(context, path): print("pending checks:", open(path).read().count("not run"))
"""


def test_run_continues_after_failure_crash_and_timeout(tmp_path, monkeypatch):
    (tmp_path / "fake_checks.py").write_text(FAKE_CHECKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    report_path = tmp_path / "build" / "report.md"
    stages = [
        Stage(0, [Check("hang", "fake_checks.hang")]),
        Stage(300, [Check(name, f"fake_checks.{name}") for name in ("fail", "crash", "skip")]),
        Stage(0, [Check("read", "fake_checks.read", (str(report_path),))]),  # runs in the carried-over time
    ]

    assert cli.run_stages(stages, report_path, timeout_scale=1, is_dry_run=False).has_failures
    report = report_path.read_text()
    assert "| hang | FAILED | timed out; on a slower machine, raise PATIENCE |" in report
    assert r"| fail | FAILED | ValueError: a \| b |" in report and "partial output" in report
    assert "| crash | FAILED | terminated by SIGABRT |" in report
    assert "| skip | skipped | no such library |" in report
    assert "| read | passed |" in report and "pending checks: 1" in report


def test_make_dry_run_reports_machine_and_skipped_checks(software_gpu, tmp_path, pytestconfig):
    root = pytestconfig.rootpath
    command = ["make", "-f", root / "Makefile", "gpu-check", "GPU=software", "ONLY=training, lfamf", "PATIENCE=5"]
    environment = os.environ | {"PYTHONPATH": str(root)}  # without the fixture's startup hook
    subprocess.run([*command, f"PYTHON={sys.executable}", "VENV=none"], cwd=tmp_path, env=environment, check=True)

    report = (tmp_path / "build/gpu-check.md").read_text()
    assert "neither a GPU nor TensorRT" in report and "| GPU | software GPU (sm_87" in report
    assert re.findall(r"^\| (.+) \| (passed|skipped|FAILED|not run) \| (.*) \|$", report, re.MULTILINE) == [
        ("machine", "passed", ""),
        ("training, lfamf_7x7", "skipped", "PyTorch cannot use the software GPU"),
    ]


@pytest.mark.parametrize(
    ("substring", "expected_names"),
    [
        ("frame", [f"frame {step} on {backend}" for backend in ("torch", "tensorrt") for step in ("build", "engine")]),
        ("whole", ["whole plugin graph"]),
        ("build", ["torch build", "TensorRT build"]),
    ],
)
def test_options_select_checks_and_scale_timeouts(software_gpu, monkeypatch, substring, expected_names):
    calls = []
    monkeypatch.setattr(cli, "run_stages", lambda *call: calls.append(call) or SimpleNamespace(has_failures=True))
    assert gpu_check.main(["--gpu", "software", "--only", substring, "--patience", "3"]) == 1
    ((stages, _, timeout_scale, is_dry_run),) = calls
    expected = [f"{name}, {model}" for name in expected_names for model in ("l2fmamba_x4", "lfamf_7x7")]
    assert [check.name for stage in stages for check in stage.checks] == ["machine", *expected]
    assert (timeout_scale, is_dry_run) == (60, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--only", "nothing"], "no check has 'nothing'"), (["--gpu", "software"], "make gpu-check GPU=software")],
)
def test_invalid_options_are_usage_errors(software_gpu, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err


def test_dry_run_skips_torch_and_tensorrt_checks(tmp_path):
    """This also verifies each check's function path and arguments."""
    checks = [check for stage in list_default_stages() + list_frame_stages() for check in stage.checks]
    for check in checks:
        module_name, _, function_name = check.function.rpartition(".")
        function = getattr(importlib.import_module(module_name, "benchmarks.gpu_check"), function_name)
        if not check.name.startswith(("machine", "kernels", "streams", "selective scan plugins")):
            with pytest.raises(CheckSkipped, match="cannot use the software GPU"):
                function(CheckContext(tmp_path, is_dry_run=True), *check.arguments)


def test_streams_check_detects_missing_wait(software_gpu, tmp_path, monkeypatch):
    context = CheckContext(tmp_path, is_dry_run=True)
    streams.check_streams(context)
    monkeypatch.setattr(CudaDevice, "wrap_array", lambda device, array, stream: device.xp.asarray(array))
    with pytest.raises(SystemExit, match="by more than 1/255 in: GPU frames"):
        streams.check_streams(context)


def test_engine_check_times_tile_and_frame(make_gpu_bundle, tiny_bundle, tmp_path, monkeypatch, capsys):
    """A dry run skips this check, since it builds no engine. The baselines need PyTorch on a GPU."""
    bundle = make_gpu_bundle(tiny_bundle).rename(tmp_path / "l2fmamba_x2_tensorrt_tile")
    shutil.copy(tiny_bundle / WEIGHTS_FILE, bundle)
    manifest = Manifest.read(bundle)
    manifest.sha256[WEIGHTS_FILE] = compute_sha256(bundle / WEIGHTS_FILE)
    bundle.with_suffix(".pickle").write_bytes(pickle.dumps(manifest))
    monkeypatch.setattr(networks, "_require_backend", lambda context, backend: None)
    monkeypatch.setattr(networks, "DURATION_SECONDS", 0)
    monkeypatch.setitem(networks.FRAME_SIZES, "l2fmamba_x2", (9, 13))

    networks.check_engine(CheckContext(tmp_path, is_dry_run=False), "l2fmamba_x2", "tensorrt")
    output = capsys.readouterr().out
    assert "The baselines are skipped" in output and "| engine, tensorrt fp32 |" in output and "| 9x13 | 4 |" in output
