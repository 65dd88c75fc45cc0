"""The software GPU matches NumPy, and detects missing synchronization, races and invalid accesses."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.driver import BoundKernel
from plugins.adapter.ptx import compile_ptx
from plugins.narrow_conv import narrow_conv
from runtime.gpu import Gpu, find_gpu
from tests.support.kernels import TOLERANCES, compute_relative_error

pytestmark = pytest.mark.usefixtures("software_gpu")
cupy = pytest.importorskip("cupy")
CudaError = cupy.cuda.runtime.CUDARuntimeError


def test_devices_are_visible_here_and_in_subprocess():
    assert find_gpu(0) == find_gpu(1) == Gpu("software GPU", 87, 16) and find_gpu(2) is None
    program = "import cupy, runtime.gpu; x = cupy.arange(5); print(runtime.gpu.find_gpu().capability, x.get())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "87 [0 1 2 3 4]\n"


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "int32", "int64"])
def test_arithmetic_is_bit_exact_with_numpy(dtype):
    def evaluate_formula(a, b, xp=cupy):
        return xp.where(a < b, a * b - a, xp.maximum(a, b) // b + a)

    a, b = np.random.default_rng(0).integers(-(2**40), 2**40, (2, 1001))
    if dtype.startswith("float"):
        a, b = a / 2**33, b / 2**33
    a, b = a.astype(dtype), b.astype(dtype)
    b[b == 0] = 1
    result = cupy.fuse(evaluate_formula)(cupy.asarray(a), cupy.asarray(b))
    np.testing.assert_array_equal(result.get(), evaluate_formula(a, b, np), strict=True)


def test_fp16_rounds_to_even_underflows_and_overflows():
    values = np.array([2049, 2051, 65519, 65520, 2**-24, 2**-25, 1.5 * 2**-24, np.nan], np.float32)
    expected = [2048, 2052, 65504, np.inf, 2**-24, 0, 2**-23, np.nan]
    np.testing.assert_array_equal(cupy.asarray(values).astype(np.float16).get(), expected)


@pytest.mark.parametrize(
    ("constraint", "instruction", "dtype"), [("h", "fma.rn.f16", "uint16"), ("r", "fma.rn.f16x2", "uint32")]
)
def test_fp16_fma_rounds_once(constraint, instruction, dtype):
    a, b, c = np.random.default_rng(0).integers(0, 2**16, (3, 4096), np.uint16).view(np.float16)
    # 3 * 683 is halfway between two FP16 values, and FP32 would absorb the addend that breaks the tie.
    a[:4], b[:4], c[:4] = [3, 3, -3, -3], 683, [2**-24, -(2**-24)] * 2
    with np.errstate(all="ignore"):
        expected = (a.astype(np.float64) * b + c).astype(np.float16)
    assert expected[:4].tolist() == [2050, 2048, -2048, -2050]
    source = f'asm("{instruction} %0, %1, %2, %3;" : "=X"(d) : "X"(a), "X"(b), "X"(c));'.replace("X", constraint)
    kernel = cupy.ElementwiseKernel("T a, T b, T c", "T d", source)
    result = kernel(*(cupy.asarray(values.view(dtype)) for values in (a, b, c)))
    np.testing.assert_array_equal(result.get().view(np.float16), expected)


def test_reduction_across_warps():
    values = np.random.default_rng(0).integers(-1000, 1000, (3, 777))
    assert cupy.asarray(values).sum(1).tolist() == values.sum(1).tolist()


def test_kernel_reads_through_pointer_table():
    parts = [cupy.asarray(np.full(200_000 if index == 3 else 2, index, np.int32))[:2] for index in range(12)]
    assert cupy.stack(parts).tolist() == [[index] * 2 for index in range(12)]


def test_new_allocation_is_poisoned(software_gpu):
    memory = cupy.cuda.Memory(40)
    assert np.isnan(cupy.ndarray(10, np.float32, cupy.cuda.MemoryPointer(memory, 0)).get()).all()
    assert (memory.ptr, 40) in [(item.address, item.size) for item in software_gpu.list_allocations("device")]


# Streams


@pytest.mark.parametrize("has_wait", [True, False])
def test_missing_stream_wait_gives_stale_values(has_wait):
    values = cupy.asarray(np.zeros(4, np.int64))
    cupy.cuda.Device().synchronize()
    producer, consumer = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with producer:
        values += 7
    if has_wait:
        consumer.wait_event(producer.record())
    assert values.get(consumer).tolist() == [7 if has_wait else 0] * 4


def test_default_stream_waits_only_for_blocking_streams():
    values = cupy.asarray(np.zeros(4, np.int64))
    blocking, non_blocking = cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    for stream, increment in ((blocking, 1), (non_blocking, 10)):
        with stream:
            values += increment
    assert values.tolist() == [1] * 4


def test_graph_runs_only_on_replay():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        values = cupy.asarray(np.zeros(4, np.int64))
        stream.begin_capture()
        values += 1
        graph = stream.end_capture()
        assert values.tolist() == [0] * 4
        for _ in range(3):
            graph.launch(stream)
        assert values.tolist() == [3] * 4


@pytest.mark.parametrize("unsafe_call", [cupy.cuda.runtime.deviceSynchronize, lambda: cupy.cuda.Memory(8)])
def test_unsafe_call_invalidates_capture_but_not_stream(unsafe_call):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
        with pytest.raises(CudaError, match="not permitted during a capture"):
            unsafe_call()
        with pytest.raises(CudaError, match="StreamCaptureInvalidated"):
            stream.end_capture()
        assert cupy.asarray([1, 2]).tolist() == [1, 2]


# Kernels


def run_cuda_c(body, *arguments):
    cupy.RawKernel(f'extern "C" __global__ void test(int* out) {{ {body} }}', "test")((1,), (64,), arguments)
    cupy.cuda.Device().synchronize()


def test_access_to_other_device_is_an_error():
    with cupy.cuda.Device(1):
        other_device_array = cupy.empty(64, np.int32)
    with pytest.raises(CudaError, match="out of bounds"):
        run_cuda_c("out[threadIdx.x] = 1;", np.uint64(other_device_array.data.ptr))


def test_shared_memory_race_is_detected():
    """Warp 0 runs first, so warp 1 would read the correct values even without the barrier."""
    body = "__shared__ volatile int s[64]; s[threadIdx.x] = threadIdx.x; {} out[threadIdx.x] = s[threadIdx.x % 32];"
    out = cupy.empty(64, np.int32)
    run_cuda_c(body.format("__syncthreads();"), out)
    assert out.tolist() == [*range(32)] * 2
    with pytest.raises(CudaError, match=r"missing barrier\).*thread 32 of"):
        run_cuda_c(body.format(""), out)


def test_unsupported_instruction_is_an_error():
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match=r"does not support the instruction brev\.b32"):
        run_cuda_c("out[0] = __brev(out[1]);", cupy.empty(2, np.int32))


def test_unimplemented_function_is_an_error():
    with pytest.raises(CudaError, match="does not implement cudaIpcGetMemHandle"):
        cupy.cuda.runtime.ipcGetMemHandle(cupy.empty(1).data.ptr)


def run_plugin_with_faults():
    """Run a plugin unmodified, then with each fault. Return each run's relative error, or its CUDA error message."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in [(1, 2, 5, 7, 8), (3, 3, 8, 16), (16,)])
    tensors, options = (x.half(), weight.half(), bias), {"dilation": 1, "slope": 0.1}
    (expected,) = narrow_conv.reference(*tensors, **options)
    kernel = compile_ptx(narrow_conv.specialize(*tensors, **options))

    def run_ptx(ptx, input_order):
        inputs = [tensors[index].numpy() for index in input_order]
        bound = BoundKernel(replace(kernel, ptx=ptx), inputs, [np.full(expected.shape, np.nan, np.float16)])
        try:
            return compute_relative_error(bound.compute_outputs()[0], expected)
        except CudaError as error:
            return str(error)

    without_barrier, removed_count = re.subn(r"bar\.sync\s+0;", "", kernel.ptx, count=1)
    assert removed_count
    return run_ptx(kernel.ptx, [0, 1, 2]), run_ptx(without_barrier, [0, 1, 2]), run_ptx(kernel.ptx, [1, 0, 2])


def test_plugin_missing_barrier_and_swapped_pointer_are_detected(run_in_fresh_process):
    unmodified, without_barrier, swapped = run_in_fresh_process(run_plugin_with_faults)
    assert unmodified < TOLERANCES[torch.float16]
    assert "missing barrier" in without_barrier
    assert "out of bounds" in swapped and "ld.global" in swapped
