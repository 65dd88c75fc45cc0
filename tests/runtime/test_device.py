"""`Engine` on CuPy. The CUDA emulator runs a stream only when it is awaited, so a missing wait always fails."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from lftrt.build.config import BuildOptions
from lftrt.build.workflows import build_bundle
from runtime import BackendError, Engine
from tests.support.fake_networks import render_textured_surface
from tests.support.networks import save_tiny_checkpoint
from tests.support.software_gpu import tensorrt as fake_tensorrt

cupy = pytest.importorskip("cupy")

FRAMES = np.random.default_rng(0).integers(0, 256, (4, 5, 5, 9, 11, 3), np.uint8)


@pytest.fixture
def engine(make_gpu_bundle, tiny_bundle):
    with Engine(make_gpu_bundle(tiny_bundle)) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(tiny_bundle):
    return list(map(Engine(tiny_bundle), FRAMES))


@pytest.fixture(params=["own stream", "default stream"])
def caller_stream(request, software_gpu):
    return cupy.cuda.Stream(non_blocking=True) if request.param == "own stream" else cupy.cuda.Stream.null


def assert_within_one_level(result, expected):
    result, expected = np.asarray(result), np.asarray(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert np.abs(result.astype(float) - expected).max() <= (1e-5 if result.dtype.kind == "f" else 1)


@pytest.mark.parametrize(
    ("frame", "options", "views"),
    [
        (FRAMES[0], {}, None),
        (FRAMES[0, :, :, :3, :2, 0] / np.float32(255), {}, None),
        (FRAMES[0].astype(np.uint16) * 4, {"bits": 10, "channels": "bgr"}, [(2, 2), (0, 4)]),
        (np.random.default_rng(0).integers(0, 99, (6, 7, 4, 11, 4), np.uint8), {"channels": "bgra"}, None),
    ],
)
def test_l2fmamba_matches_host(make_gpu_bundle, tiny_bundle, frame, options, views):
    result = Engine(make_gpu_bundle(tiny_bundle), **options)(frame, views=views)
    assert_within_one_level(result, Engine(tiny_bundle, **options)(frame, views=views))


@pytest.mark.parametrize(
    "frame", [FRAMES[0, :2, :2], (render_textured_surface(12, (44, 40), views=2) * 255).astype(np.uint8)]
)
def test_lfamf_matches_host(make_gpu_bundle, tiny_lfamf_bundle, frame):
    expected_outputs = Engine(tiny_lfamf_bundle).with_disparity(frame)
    # Without the cached estimate, the GPU frame goes through the disparity sweep too.
    engine = Engine(make_gpu_bundle(tiny_lfamf_bundle), unrelated_frames=True)
    for host_or_gpu_frame in (frame, cupy.asarray(frame)):
        for output, expected in zip(engine.with_disparity(host_or_gpu_frame), expected_outputs, strict=True):
            assert_within_one_level(cupy.asnumpy(output), expected)


def test_released_result_is_not_reused_during_read(engine, expected, caller_stream):
    copies = []
    for frame in list(map(cupy.asarray, FRAMES)):
        result = engine(frame)
        with caller_stream:
            copies.append(result.copy())
        del result
    caller_stream.synchronize()
    assert_within_one_level([result.get() for result in copies], expected)


def test_released_stream_result_survives_pending_read(engine, expected, caller_stream):
    frames = list(map(cupy.asarray, FRAMES))
    with caller_stream:
        copies = [result.copy() for result in engine.stream(frames * 2)]
        assert_within_one_level([result.get() for result in copies], expected * 2)


@pytest.mark.parametrize("mode", ["dlpack", "list", "named stream", "unnamed stream", "streamed", "streamed and named"])
def test_engine_waits_for_producer_stream(software_gpu, engine, expected, mode):
    source, producer = cupy.asarray(FRAMES[0]), cupy.cuda.Stream(non_blocking=True)
    frame, out = cupy.zeros_like(source), cupy.zeros(expected[0].shape, np.uint8)
    # The interfaces of pycuda's arrays and streams.
    interface_only = SimpleNamespace(__cuda_array_interface__=frame.__cuda_array_interface__ | {"stream": None})
    handle = SimpleNamespace(handle=producer.ptr)
    software_gpu.run_pending_work()
    with producer:
        frame[...] = source
        if mode in ("dlpack", "list"):
            result = engine(frame if mode == "dlpack" else list(frame.reshape(25, 9, 11, 3)), out=out)
    if mode.endswith(" stream"):
        result = engine(interface_only, out=out, stream=handle if mode == "named stream" else None)
    if mode.startswith("streamed"):
        (result,) = engine.stream([frame], stream=handle if "named" in mode else None)
    assert_within_one_level(result.get(), expected[0])


def test_cuda_array_interface_stream_is_awaited_by_event(software_gpu, engine, expected):
    source, producer = cupy.asarray(FRAMES[0]), cupy.cuda.Stream(non_blocking=True)
    frame = cupy.zeros_like(source)
    software_gpu.run_pending_work()
    with producer:
        frame[...] = source
        interface_only = SimpleNamespace(__cuda_array_interface__=frame.__cuda_array_interface__)
    assert_within_one_level(engine(interface_only).get(), expected[0])
    assert "cudaDeviceSynchronize" not in [call.name for call in software_gpu.calls]


@pytest.mark.parametrize("non_blocking", [False, True])
def test_engine_does_not_invalidate_application_capture(make_gpu_bundle, tiny_bundle, expected, non_blocking):
    """Open, call and close an engine while another thread captures in global mode."""
    bundle = make_gpu_bundle(tiny_bundle)
    capture_stream = cupy.cuda.Stream(non_blocking=non_blocking)
    with cupy.cuda.Stream(non_blocking=True) as stream, ThreadPoolExecutor(1) as other_thread:
        frames = list(map(cupy.asarray, FRAMES))
        other_thread.submit(capture_stream.begin_capture, cupy.cuda.runtime.streamCaptureModeGlobal).result()
        try:
            with Engine(bundle) as engine:
                engine(frames[3])
                results = [engine(FRAMES[0]), engine(frames[1]), *engine.stream(frames[2:], stream=stream)]
        finally:
            other_thread.submit(capture_stream.end_capture).result()
        assert_within_one_level(list(map(cupy.asnumpy, results)), expected)


def test_unknown_stream_during_application_capture_raises(engine):
    frame, capture_stream = cupy.asarray(FRAMES[0]), cupy.cuda.Stream(non_blocking=True)
    capture_stream.begin_capture()
    with pytest.raises(BackendError, match="pass the stream that fills the frame as stream="):
        next(engine.stream([frame]))
    with pytest.raises(RuntimeError, match="Invalidated"):
        capture_stream.end_capture()


def test_second_engine_captures_while_first_runs(make_gpu_bundle, tiny_bundle, engine, expected, monkeypatch):
    frame = cupy.asarray(FRAMES[0])
    execute = fake_tensorrt.IExecutionContext.execute_async_v3
    streams, results = [], []

    def execute_during_first_engine_call(context, stream_handle):
        if cupy.cuda.runtime.streamIsCapturing(stream_handle):
            streams.append(engine.stream([frame]))  # without stream=, so it must wait until the capture ends
            thread = threading.Thread(target=lambda: results.append(engine(frame)))
            thread.start()
            thread.join()
        return execute(context, stream_handle)

    monkeypatch.setattr(fake_tensorrt.IExecutionContext, "execute_async_v3", execute_during_first_engine_call)
    with Engine(make_gpu_bundle(tiny_bundle)) as second_engine:
        assert second_engine.runner.capture_failure is None
    assert_within_one_level([result.get() for result in (*results, *streams[0])], [expected[0]] * 2)


def test_released_results_are_freed(software_gpu, engine):
    frame = cupy.asarray(FRAMES[0])
    view = engine(frame)[2]
    expected_view = view.get()
    engine(frame[::-1])
    allocation_count = len(software_gpu.list_allocations("device"))
    for _ in range(3):
        engine(frame[::-1])
    assert len(software_gpu.list_allocations("device")) == allocation_count
    engine.close()
    assert np.array_equal(view.get(), expected_view)


def test_managed_memory_is_treated_as_gpu_memory(engine, expected):
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        frame = cupy.asarray(FRAMES[0])
    assert_within_one_level(engine(frame).get(), expected[0])


def test_warm_frame_synchronizes_once_without_allocating(software_gpu, engine):
    engine(FRAMES[0])
    software_gpu.clear_trace()
    engine(FRAMES[1])
    assert len(software_gpu.synchronizations) == 1
    assert not [call for call in software_gpu.calls if "alloc" in call.name.lower()]
    kernel_names = [launch.kernel.split("__")[0] for launch in software_gpu.launches]
    assert kernel_names == ["lftrt_extract_tiles", "lftrt_blend_tiles"] * 2 + ["lftrt_write_output"]


def test_close_frees_pinned_memory(software_gpu, make_gpu_bundle, tiny_bundle):
    with Engine(make_gpu_bundle(tiny_bundle)) as engine:
        engine(FRAMES[0])
        allocation_count = len(software_gpu.list_allocations("pinned"))
        result = engine(FRAMES[0])
        copy = result.copy()
    assert np.array_equal(result, copy)
    del result
    assert (
        len(software_gpu.list_allocations("pinned")) <= allocation_count - 3
    )  # the frame, the result and the overflow flag


def test_worker_threads_use_only_selected_gpu(software_gpu, make_gpu_bundle, tiny_bundle, expected):
    with Engine(make_gpu_bundle(tiny_bundle), device=1) as engine:
        software_gpu.clear_trace()
        assert_within_one_level(list(engine.stream(FRAMES)), expected)
        assert {call.device for call in software_gpu.calls if call.name == "cudaSetDevice"} == {1}


def test_checks_do_not_wait_for_inference(software_gpu, engine, expected):
    """With `drop_oldest`, a frame whose checks waited for the previous frame's inference would be stale."""
    frame, out, device = cupy.asarray(FRAMES[0]), cupy.asarray(expected[0]), engine.runner.device
    engine(frame, out=out)
    completed, was_completed = [], []
    software_gpu.enqueue(device.stream.ptr, lambda: completed.append(True))
    engine(frame, out=out, progress=lambda batches: was_completed.append(bool(completed)) or batches)
    assert was_completed == [False] and completed
    (result,) = engine.stream([frame], drop_oldest=True)
    assert_within_one_level(result.get(), expected[0])


def test_overflow_raises_backend_error(engine):
    engine.runner.execute = lambda: engine.runner.outputs["luma_out"].fill(np.nan)
    with pytest.raises(BackendError, match="overflowed"):
        engine(FRAMES[0])


@pytest.mark.torch_cuda
def test_pycuda_example_matches_host(tmp_path, expected):
    """pycuda calls the driver itself, so it needs a real GPU."""
    pytest.importorskip("pycuda.autoprimaryctx")
    from examples.pycuda_loop import super_resolve_frames

    weights = save_tiny_checkpoint(tmp_path / "tiny.safetensors")
    build_bundle("l2fmamba_x2", tmp_path / "bundle", BuildOptions(precision="fp32", tile=(8, 8), batch=2), weights)
    assert_within_one_level(super_resolve_frames(tmp_path / "bundle", list(FRAMES)), expected)
