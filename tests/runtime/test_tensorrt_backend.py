"""The real TensorRT runner on the CUDA emulator, with a fake TensorRT runtime."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

from runtime import BackendError, BundleError
from runtime.backends import open_bundle
from runtime.manifest import Manifest
from tests.support.networks import generate_random_inputs
from tests.support.software_gpu import tensorrt as fake_tensorrt


def load_runner(bundle, gpu_index=0):
    return open_bundle(bundle, Manifest.read(bundle), gpu_index)


@pytest.fixture(scope="module")
def cpu_cases(tiny_bundle):
    """Two (inputs, output) pairs from ONNX Runtime. The second shows that each run reads its inputs again."""
    runner, graph = load_runner(tiny_bundle), Manifest.read(tiny_bundle).graph
    return [(inputs, runner(inputs)["luma_out"]) for inputs in (generate_random_inputs(graph, seed) for seed in (1, 2))]


def assert_matches_cpu(runner, cpu_cases):
    for inputs, expected in cpu_cases:
        np.testing.assert_allclose(runner(inputs)["luma_out"], expected, atol=1e-6)


@pytest.mark.parametrize("gpu_index", [0, 1])
def test_execute_launches_one_cuda_graph(make_gpu_bundle, software_gpu, tiny_bundle, cpu_cases, monkeypatch, gpu_index):
    runner = load_runner(make_gpu_bundle(tiny_bundle), gpu_index)
    monkeypatch.delattr(fake_tensorrt.IExecutionContext, "execute_async_v3")  # only the graph can run the plan now
    assert runner.capture_failure is None
    assert_matches_cpu(runner, cpu_cases)

    software_gpu.clear_trace()
    with runner.device.use_compute_stream():
        runner.execute()
    assert [call.device for call in software_gpu.calls if call.name == "cudaGraphLaunch"] == [gpu_index]
    assert not software_gpu.synchronizations


def test_uncapturable_plan_warns_and_runs_without_graph(make_gpu_bundle, tiny_bundle, cpu_cases, caplog):
    runner = load_runner(make_gpu_bundle(tiny_bundle, capturable=False))
    assert "a capture does not allow" in runner.capture_failure
    assert "runs without a CUDA graph" in caplog.text
    assert_matches_cpu(runner, cpu_cases)


@pytest.mark.parametrize("capturable", [True, False])
def test_runner_is_usable_after_profiling(make_gpu_bundle, tiny_bundle, cpu_cases, capturable):
    runner = load_runner(make_gpu_bundle(tiny_bundle, capturable=capturable))
    with runner.device.use_compute_stream():
        assert runner.profile_layers() == {"network": fake_tensorrt.PLACEHOLDER_MS}
    assert_matches_cpu(runner, cpu_cases)


@pytest.mark.parametrize(
    ("owner", "method", "action"),
    [
        (fake_tensorrt.Runtime, "deserialize_cuda_engine", "load"),
        (fake_tensorrt.ICudaEngine, "create_execution_context", "allocate"),
        (fake_tensorrt.IExecutionContext, "set_tensor_address", "bind 'luma'"),
        (fake_tensorrt.IExecutionContext, "execute_async_v3", "run the plan"),
    ],
)
def test_tensorrt_error_status_raises_backend_error(make_gpu_bundle, tiny_bundle, monkeypatch, owner, method, action):
    monkeypatch.setattr(owner, method, lambda *arguments: None)
    with pytest.raises(BackendError, match=f"TensorRT could not {action}"):
        load_runner(make_gpu_bundle(tiny_bundle))


def test_sm_count_mismatch_warns_or_raises(make_gpu_bundle, tiny_bundle, cpu_cases, caplog):
    bundle = make_gpu_bundle(tiny_bundle)
    manifest = Manifest.read(bundle)

    def open_with_build_sm_count(sm_count):
        gpu = replace(manifest.recipe.gpu, multiprocessors=sm_count)
        return open_bundle(bundle, replace(manifest, recipe=replace(manifest.recipe, gpu=gpu)))

    assert_matches_cpu(open_with_build_sm_count(8), cpu_cases)
    assert "now has 16, as after `nvpmodel`" in caplog.text
    with pytest.raises(BundleError, match=r"32 multiprocessors.*now has 16.*nvpmodel.*lftrt rebuild"):
        open_with_build_sm_count(32)


def find_api_differences(library):
    """Return the fake's members that `library` lacks, or whose parameters have other names in it."""
    real = __import__(library)
    differences = []
    for class_name, fake_class in inspect.getmembers(fake_tensorrt, inspect.isclass):
        if fake_class.__module__ != fake_tensorrt.__name__:
            continue
        for name in (name for name in vars(fake_class) if not name.startswith("_")):
            real_member = getattr(getattr(real, class_name), name, None)
            member = getattr(fake_class, name)
            parameters = list(inspect.signature(member).parameters)[1:] if callable(member) else []
            if real_member is None or not all(f"{parameter}: " in real_member.__doc__ for parameter in parameters):
                differences.append(f"{class_name}.{name}")
    return differences


@pytest.mark.parametrize(
    "library",
    [pytest.param("tensorrt", marks=pytest.mark.bindings), pytest.param("tensorrt_rtx", marks=pytest.mark.rtx)],
)
def test_fake_tensorrt_matches_real_api(run_with_bindings, library):
    assert run_with_bindings(find_api_differences, library) == []
