"""Rigs with random errors, and the raw frames that they capture, rendered with OpenCV."""

import cv2
import numpy as np

from runtime.rig import Camera, Lens, Rig


def create_random_rig(grid, size, degrees=1.0, focal_length=150, distortion=None, max_gain=1.15, seed=0):
    generator, (height, width) = np.random.default_rng(seed), size
    matrix = np.array([[focal_length, 0, (width - 1) / 2], [0, focal_length, (height - 1) / 2], [0, 0, 1]])

    def create_camera():
        rotation = cv2.Rodrigues(np.radians(degrees) * generator.uniform(-1, 1, 3))[0]
        return Camera(
            homography=matrix @ rotation @ np.linalg.inv(matrix),
            gain=generator.uniform(1, max_gain, 3),
            lens=distortion and Lens(camera_matrix=matrix, distortion=distortion),
        )

    return Rig(size=size, cameras=[[create_camera() for _ in range(grid[1])] for _ in range(grid[0])])


def capture_raw_views(views, rig, margin=0):
    """Return what `rig`, which has no lenses, captures of `views`. They have `margin` more pixels on each side."""
    raw = np.empty((*rig.grid, *rig.size, *views.shape[4:]), np.float32)
    for u, v in np.ndindex(rig.grid):
        camera = rig.cameras[u][v]
        to_view = np.array([[1, 0, margin], [0, 1, margin], [0, 0, 1]]) @ camera.homography
        flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
        view = cv2.warpPerspective(np.float32(views[u, v]), to_view, rig.size[::-1], None, flags, cv2.BORDER_REFLECT)
        raw[u, v] = view / (camera.gain if view.ndim == 3 else np.dot(camera.gain, (0.299, 0.587, 0.114)))
    return (raw if views.dtype.kind == "f" else np.rint(raw).clip(0, np.iinfo(views.dtype).max)).astype(views.dtype)
