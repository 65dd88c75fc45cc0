"""Run an engine on pycuda's arrays and stream: python examples/pycuda_loop.py BUNDLE"""

import sys
from pathlib import Path

import numpy as np
import pycuda.autoprimaryctx  # the context that the engine uses; pycuda.autoinit would create another
import pycuda.driver
import pycuda.gpuarray

from runtime import Engine, read_lightfield


def super_resolve_frames(bundle: Path, frames: list[np.ndarray]) -> list[np.ndarray]:
    """Run `bundle` on `frames`. Each buffer is allocated once, and a result stays on the GPU until it is downloaded."""
    shape, dtype = frames[0].shape, frames[0].dtype
    stream = pycuda.driver.Stream()
    pinned_frame = pycuda.driver.pagelocked_empty(shape, dtype)
    gpu_frame = pycuda.gpuarray.empty(shape, dtype)
    results = []
    with Engine(bundle) as engine:
        gpu_result = pycuda.gpuarray.empty(engine.output_shape(shape), dtype)
        for frame in frames:
            pinned_frame[...] = frame  # where a camera's driver would write
            gpu_frame.set_async(pinned_frame, stream)
            engine(gpu_frame, out=gpu_result, stream=stream)  # waits for that copy, and then for the result
            results.append(gpu_result.get())
    return results


if __name__ == "__main__":
    bundle = Path(sys.argv[1])
    scene = read_lightfield(bundle / "demo")
    for result in super_resolve_frames(bundle, [np.roll(scene, shift, axis=3) for shift in range(5)]):
        print(result.shape, result.dtype)
