import sys

import pytest

from lftrt.cli import doctor
from lftrt.cli.main import main
from runtime import environment


@pytest.mark.gpu
def test_doctor_compares_nvrtc_with_driver(monkeypatch, capsys):
    import cupy

    major, minor = cupy.cuda.nvrtc.getVersion()
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "GPU 0" in report and f"{major}.{minor}; it compiles" in report and "tensorrt-cu" in report

    monkeypatch.setattr(doctor, "get_cuda_version", lambda: major - 1)
    assert main(["doctor"]) == 0
    assert f"whose kernels a CUDA {major - 1} driver cannot load" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("library", "cuda", "is_jetson", "installed", "expected"),
    [
        ("tensorrt", 13, False, {"lftrt", "torch"}, "pip install 'lftrt[tensorrt-cu13]'"),
        ("tensorrt", 12, False, set(), "pip install '.[tensorrt-cu12]' in lftrt's source directory"),
        ("tensorrt", 12, False, {"lftrt", "torch"}, "'lftrt[export,tensorrt-cu12]'"),
        ("torch", 12, False, {"lftrt", "cupy-cuda12x"}, "'lftrt[export,cu12]'"),
        ("torch", None, False, {"lftrt"}, "'lftrt[export]'"),
        ("cupy", 12, True, {"lftrt"}, "'lftrt[jetpack6]'"),
        ("tensorrt", 12, True, {"lftrt"}, "--system-site-packages"),
    ],
)
def test_install_command_keeps_cuda_version(monkeypatch, tmp_path, library, cuda, is_jetson, installed, expected):
    monkeypatch.setattr(environment, "get_cuda_version", lambda: cuda)
    monkeypatch.setattr(environment, "is_installed", installed.__contains__)
    monkeypatch.setattr(environment, "JETSON_RELEASE_FILE", tmp_path if is_jetson else tmp_path / "absent")
    assert expected in environment.get_install_command(library)
