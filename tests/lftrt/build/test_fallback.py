"""The build strategies that are available with given hardware and software."""

import importlib.machinery
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension

from export.gpus import parse_gpu
from lftrt.build import fallback
from lftrt.build.config import BuildOptions
from lftrt.build.fallback import resolve_local_chain
from runtime import BackendError, InputError
from runtime.backends.onnxruntime import Installation
from runtime.gpu import Gpu

L4, T4, ORIN = map(parse_gpu, ("l4", "t4", "orin"))


@pytest.fixture
def fake_machine(monkeypatch, set_header_version):
    def configure(gpu, tensorrt=None, torch_has_cuda=False, cuda_home=None, headers=None):
        set_header_version(headers)
        spec = importlib.machinery.ModuleSpec("tensorrt", None)
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt and SimpleNamespace(__version__=tensorrt, __spec__=spec))
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace())
        monkeypatch.setattr(fallback, "find_gpu", lambda: gpu)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_has_cuda)
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", cuda_home)
        for module in ("export.builders", "runtime.backends"):
            monkeypatch.setattr(f"{module}.onnxruntime.probe_installation", lambda: Installation("1.32", False))

    return configure


@pytest.mark.parametrize(
    ("gpu", "software", "strategies", "reason"),
    [
        (L4, {"tensorrt": "11.4.0.106"}, "tensorrt:aot tensorrt:aot-linear tensorrt:python tensorrt:none", None),
        (L4, {"tensorrt": "10.13.2.6"}, "tensorrt:python tensorrt:none", "need TensorRT 10.15"),
        (ORIN, {"tensorrt": "10.3.0"}, "tensorrt:python tensorrt:none", "headers, which were not found"),
        (ORIN, {"tensorrt": "10.3.0", "headers": (10, 3)}, "tensorrt:native tensorrt:python tensorrt:none", "10.15"),
        (ORIN, {"tensorrt": "10.3.0", "headers": (11, 4)}, "tensorrt:python tensorrt:none", "found are of 11.4"),
        (T4, {"tensorrt": "11.4.0", "torch_has_cuda": True, "cuda_home": "/"}, "tensorrt:none", "the GPU is t4 (sm_75"),
        (L4, {"torch_has_cuda": True, "cuda_home": "/"}, "torch:none", "tensorrt cannot be imported"),
        (L4, {"torch_has_cuda": True}, "onnxruntime:none", "set CUDA_HOME"),
        (ORIN, {"tensorrt": "8.6.2"}, "onnxruntime:none", "older than 10.3"),
        (None, {}, "onnxruntime:none", "no NVIDIA GPU"),
    ],
)
def test_chain_lists_available_strategies_and_reasons(fake_machine, gpu, software, strategies, reason):
    fake_machine(gpu, **software)
    chain = resolve_local_chain(BuildOptions())
    assert [f"{strategy.backend}:{strategy.plugins}" for strategy in chain.strategies] == strategies.split()
    assert chain.gpu == (None if strategies.startswith("onnxruntime") else gpu)
    records = chain.list_fallbacks(chain.strategies[0], {})
    assert any(reason in record.reason for record in records) if reason else not records


@pytest.mark.parametrize(
    ("gpu", "software", "options", "error", "message"),
    [
        (None, {}, BuildOptions("tensorrt"), BackendError, "no NVIDIA GPU.*--backend onnxruntime"),
        (None, {}, BuildOptions("torch"), BackendError, "no NVIDIA GPU"),
        (None, {}, BuildOptions(plugins="aot"), BackendError, "no NVIDIA GPU"),
        (None, {}, BuildOptions("onnxruntime", plugins="aot"), InputError, "does not support --plugins aot"),
        (None, {}, BuildOptions("openvino"), InputError, "choose one of tensorrt"),
        (T4, {"torch_has_cuda": True}, BuildOptions("torch"), BackendError, "sm_75"),
        (L4, {}, BuildOptions("torch"), BackendError, "cannot use the GPU"),
        (L4, {"torch_has_cuda": True}, BuildOptions("torch", "int8"), BackendError, "cannot run INT8"),
        (L4, {"tensorrt": "10.14.1"}, BuildOptions(plugins="aot"), BackendError, "10.15.*Without --plugins"),
    ],
)
def test_unavailable_explicit_option_raises(fake_machine, gpu, software, options, error, message):
    fake_machine(gpu, **software)
    with pytest.raises(error, match=message):
        resolve_local_chain(options)


def test_shadowed_onnxruntime_gpu_is_rejected(fake_machine, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    fake_machine(L4)
    with pytest.raises(BackendError, match="--force-reinstall --no-deps onnxruntime-gpu"):
        resolve_local_chain(BuildOptions("onnxruntime"))


def test_gpu_name_parsing():
    assert parse_gpu("RTX 4090") == Gpu("rtx4090", 89, 128)
    assert parse_gpu("sm_87") == Gpu("sm_87", 87, 16)
    assert parse_gpu("sm87:8") == Gpu("sm_87", 87, 8)
    assert parse_gpu("sm_130:200") == Gpu("sm_130", 130, 200)
    for invalid_name in ("sm_870", "sm_61:20", "sm_87:0", "gtx"):
        with pytest.raises(InputError, match=r"choose one of .*orin.*sm_87"):
            parse_gpu(invalid_name)


TENSORRT_BUILD_SCRIPT = """
from tests.support.software_gpu import tensorrt
from lftrt.build.fallback import resolve_local_chain
from lftrt.build.config import BuildOptions
from lftrt.cli.main import main
import lftrt.cli.engine, lftrt.cli.rebuild, lftrt.cli.run, lftrt.cli.profile, lftrt.build.exporter
with tensorrt.install_fake_tensorrt():
    print("first strategy:", resolve_local_chain(BuildOptions()).strategies[0])
    main(["doctor"])
"""


def test_onnxruntime_import_crash_does_not_affect_tensorrt(software_gpu, tmp_path):
    """ONNX Runtime 1.23.2 aborts on import on an Orin."""
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    completed = subprocess.run(
        [sys.executable, "-c", TENSORRT_BUILD_SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert "first strategy: tensorrt with aot plugins" in completed.stdout, completed.stderr
    assert "importing onnxruntime crashes with SIGABRT" in completed.stdout
