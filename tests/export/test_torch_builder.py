"""Builds, loads and captures a real AOTInductor package on the null driver: `make test-torch-backend`.

No values are computed, but every tensor has the strides that it would have on a GPU, and the package checks them
against the compiled ones.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
from torch._subclasses import FakeTensorMode

from benchmarks.engines import create_placeholder_manifest
from export.builders import BUILDERS
from export.builders.base import BuildInputs
from export.models import find_model
from runtime.backends import open_runner
from runtime.gpu import find_gpu
from runtime.manifest import EngineSignature
from tests.support import null_driver, software_gpu

pytestmark = pytest.mark.null_driver


@pytest.fixture
def run_on_null_driver(run_in_fresh_process, monkeypatch, tmp_path_factory):
    for name, value in null_driver.build_environment(tmp_path_factory.mktemp("cuda")).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AOTI_RUNTIME_CHECK_INPUTS", "1")
    return run_in_fresh_process


def build_and_replay(model_name, output_directory):
    """Build and run the test network, which has every layer type. Return the actual and the declared output shapes."""
    software_gpu.redirect_cuda_functions()  # for CuPy, which allocates the runner's inputs and its stream
    software_gpu.gpu.is_enabled = True
    model = find_model(model_name)
    network = model.create_test_network(model.load()[0])
    builder = BUILDERS["torch"]
    graph = EngineSignature(builder.engine_file, *network.get_graph_shapes(1, model.tile, model.tile))
    config = replace(
        create_placeholder_manifest(model, graph, "fp16", find_gpu()).recipe, backend="torch", library="torch"
    )

    builder.check_software(builder.strategies[0], config.gpu)
    builder.build(BuildInputs(output_directory, graph, partial(model.fuse, network)), config)
    runner = open_runner(output_directory, config, graph)
    with runner.device.use_compute_stream():
        runner.execute()
    return {name: list(output.shape) for name, output in runner.outputs.items()}, graph.outputs


def build_with_stale_strides(model_name, output_directory):
    with mock.patch.object(FakeTensorMode, "cache_clear"):
        build_and_replay(model_name, output_directory)


@pytest.mark.parametrize("model_name", ["l2fmamba_x4", "lfamf_7x7"])
def test_package_builds_and_replays_with_expected_strides(run_on_null_driver, tmp_path, model_name):
    shapes, declared = run_on_null_driver(build_and_replay, model_name, tmp_path)
    assert shapes == declared


def test_stale_cached_strides_are_detected(run_on_null_driver, tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)expected size .* stride .*aten\.convolution"):
        run_on_null_driver(build_with_stale_strides, "l2fmamba_x4", tmp_path)
