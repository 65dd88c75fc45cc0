"""Markers for optional hardware and libraries, and the fixtures that several test files share."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import hypothesis
import pytest
import torch

from runtime.gpu import find_gpu
from tests.support import null_driver
from tests.support import software_gpu as software
from tests.support.processes import call_in_process, start_fork_server
from tests.support.session_artifacts import build_once

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support import interpreter

    interpreter.cast_masks_to_bool()
    interpreter.patch_once_per_launch()
    interpreter.disable_overflow_checks()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses: every core already has a worker

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")

HAS_REAL_GPU = find_gpu() is not None
HAS_SOFTWARE_GPU = not HAS_REAL_GPU and software.is_available()
if HAS_SOFTWARE_GPU:
    software.redirect_cuda_functions()  # before any test imports CuPy

MARKER_REQUIREMENTS = {
    "gpu": ("CuPy, on an NVIDIA GPU or else the software one", lambda: importlib.util.find_spec("cupy")),
    "real_gpu": ("an NVIDIA GPU: the software one would take too long", lambda: HAS_REAL_GPU),
    "torch_cuda": ("an NVIDIA GPU that PyTorch can use, which the software GPU is not", torch.cuda.is_available),
    "null_driver": ("the environment of `make test-torch-backend`", null_driver.is_available),
    "tensorrt": ("full TensorRT and a GPU", lambda: HAS_REAL_GPU and importlib.util.find_spec("tensorrt")),
    "bindings": ("TensorRT's Python bindings", lambda: importlib.util.find_spec("tensorrt_bindings")),
    "rtx": ("TensorRT-RTX", lambda: importlib.util.find_spec("tensorrt_rtx")),
    "jetpack": ("the environment of `make test-jetpack`", lambda: os.environ.get("JETPACK_VENV")),
    "scenes": ("LF_DATA, a directory of real light fields", lambda: os.environ.get("LF_DATA")),
}


def pytest_configure(config):
    for marker, (requirement, _) in MARKER_REQUIREMENTS.items():
        config.addinivalue_line("markers", f"{marker}: needs {requirement}")


def pytest_collection_modifyitems(items):
    """Start the longest tests first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_wheel.py", "test_whole_graph.py"))


def pytest_runtest_setup(item):
    for marker, (requirement, is_met) in MARKER_REQUIREMENTS.items():
        if item.get_closest_marker(marker) and not is_met():
            pytest.skip(f"needs {requirement}")


@pytest.fixture
def software_gpu():
    """Enable the software GPU, and return its `Machine`. Skip if there is a real GPU, which CuPy would use."""
    if not HAS_SOFTWARE_GPU:
        pytest.skip("needs the software GPU, which needs CuPy 14.3 and a machine without a GPU")
    with software.enable_software_gpu() as machine:
        yield machine


@pytest.fixture(autouse=True)
def _enable_gpu_if_marked(request):
    if request.node.get_closest_marker("gpu") and not HAS_REAL_GPU:
        request.getfixturevalue("software_gpu")


@pytest.fixture
def make_gpu_bundle(software_gpu, tmp_path_factory):
    """Return a function that converts a CPU bundle into one for the real TensorRT runner and the fake TensorRT."""
    from tests.support.software_gpu import plans, tensorrt

    with tensorrt.install_fake_tensorrt():
        yield lambda bundle, **options: plans.write_gpu_bundle(bundle, tmp_path_factory.mktemp("gpu") / "b", **options)


@pytest.fixture
def builder_faults(make_gpu_bundle, monkeypatch):
    """Use the fake TensorRT builder. Return a dictionary from values of `--plugins` to the faults to inject."""
    from lftrt.build import isolation, validation
    from tests.support.fake_builder import call_with_faults

    injected = {}
    monkeypatch.setattr(
        validation, "run_in_subprocess", partial(isolation.run_in_subprocess, call_with_faults, injected)
    )
    return injected


@pytest.fixture
def set_header_version(tmp_path_factory, monkeypatch):
    """Hide TensorRT's headers from g++. Return a function that writes only the version header, from (major, minor)."""
    include_directory = tmp_path_factory.mktemp("include")
    monkeypatch.setenv("CXXFLAGS", "-nostdinc")
    monkeypatch.setenv("TENSORRT_INCLUDE", str(include_directory))

    def write_header(version):
        if version:
            macros = "#define NV_TENSORRT_MAJOR {}\n#define NV_TENSORRT_MINOR {}\n".format(*version)
            (include_directory / "NvInferVersion.h").write_text(macros)

    return write_header


@pytest.fixture(scope="session")
def tensorrt_headers():
    if "TENSORRT_INCLUDE" not in os.environ or not importlib.util.find_spec("tensorrt_lean_libs"):
        pytest.skip("needs TensorRT's lean runtime, and TENSORRT_INCLUDE, the directory of its headers")


@pytest.fixture(scope="session")
def host_library(tmp_path_factory, tensorrt_headers):
    from tests.support.plugin_host import compile_host

    return compile_host(tmp_path_factory.mktemp("host"))


@pytest.fixture
def gpu_plugin_library(host_library, tmp_path_factory, monkeypatch):
    """Compile the native plugin library for the real or software GPU. Builds in the test get the same flags."""
    from export.builders.plugin_library import compile_library
    from tests.support.software_gpu import native

    output_directory = tmp_path_factory.mktemp("library")
    monkeypatch.setenv(native.HOST_VARIABLE, str(host_library))
    if HAS_SOFTWARE_GPU:
        monkeypatch.setenv("CXXFLAGS", native.make_compiler_flags(output_directory))
    compile_library(output_directory / "plugins.so")
    return output_directory / "plugins.so"


@pytest.fixture(scope="session")
def plugin_graphs(tmp_path_factory):
    """Return a directory with a small graph of each network, LFAMF's also without DHWC8, and their compiled kernels."""
    command = [sys.executable, "-m", "tests.support.plugin_graphs"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return build_once(
        tmp_path_factory, "plugin_graphs", lambda path: subprocess.run([*command, path], env=environment, check=True)
    )


@pytest.fixture
def scenes():
    return Path(os.environ["LF_DATA"])


@pytest.fixture(scope="session")
def run_in_fresh_process():
    start_fork_server()
    return partial(call_in_process, "forkserver")


@pytest.fixture
def run_with_bindings(monkeypatch):
    """Return a `run_in_fresh_process` in which NVIDIA's real bindings are importable as `tensorrt`."""
    from tests.support.bindings import create_stub_libraries

    with tempfile.TemporaryDirectory() as directory:
        if not importlib.util.find_spec("tensorrt"):
            create_stub_libraries(Path(directory))
            monkeypatch.setenv("LD_LIBRARY_PATH", directory)
            monkeypatch.syspath_prepend(directory)
        yield partial(call_in_process, "spawn")  # the dynamic loader reads LD_LIBRARY_PATH only at startup


@pytest.fixture(scope="session")
def tiny_bundle(tmp_path_factory):
    """Build a one-block 2x L2FMamba for ONNX Runtime, with 8x8 tiles and batch size 2. Tests must not modify it."""
    from lftrt.build.workflows import build_bundle
    from tests.support.networks import TINY_OPTIONS, save_tiny_checkpoint

    def build(directory):
        weights_path = save_tiny_checkpoint(directory / "tiny.safetensors")
        build_bundle("l2fmamba_x2", directory / "bundle", TINY_OPTIONS, weights_path)

    return build_once(tmp_path_factory, "tiny", build) / "bundle"


@pytest.fixture(scope="session")
def tiny_lfamf_bundle(tmp_path_factory):
    """Build a narrow 7x7 LFAMF for ONNX Runtime, with 16x16 tiles. Tests must not modify it."""
    from export.models.lfamf.random_weights import create_random_lfamf
    from export.models.lfamf.reference import Config
    from lftrt.build.config import BuildOptions
    from lftrt.build.workflows import build_bundle
    from tests.support.networks import convert_to_checkpoint

    def build(directory):
        network = create_random_lfamf(Config(7, 8, 16, 1, 1))
        torch.save(convert_to_checkpoint(network, "lfamf_7x7"), directory / "tiny.pth")
        options = BuildOptions("onnxruntime", "fp32", tile=(16, 16))
        build_bundle("lfamf_7x7", directory / "bundle", options, directory / "tiny.pth")

    return build_once(tmp_path_factory, "tiny_lfamf", build) / "bundle"
