"""Run an engine on a live camera: python examples/camera_loop.py build/l2fmamba_x4"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from runtime import Engine, read_lightfield


def simulate_camera(scene: np.ndarray, frame_count: int = 20, frame_rate: float = 30) -> Iterator[np.ndarray]:
    """Yield shifted copies of `scene` as a camera driver would: in one reused buffer, at a fixed `frame_rate`."""
    buffer = np.empty_like(scene)
    for index in range(frame_count):
        time.sleep(1 / frame_rate)
        buffer[...] = np.roll(scene, index, axis=3)
        yield buffer


def main(bundle: Path) -> None:
    scene = read_lightfield(bundle / "demo")
    with Engine(bundle) as engine, engine.stream(simulate_camera(scene), drop_oldest=True) as results:
        for result in results:
            print(f"{result.shape} {result.dtype}, {results.dropped} dropped so far")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
