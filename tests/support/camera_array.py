"""A ray-cast array of pinhole cameras in OpenCV's model, as ground truth for calibration."""

import functools
from dataclasses import dataclass

import cv2
import numpy as np

LAYER_DEPTHS = (1.5, 1.2, 1.0)  # far to near; the nearer two have holes
TEXTURE_SIZE = 1024


@functools.cache
def create_layers(seed):
    generator = np.random.default_rng(seed)

    def create_noise(sigma, channel_count):
        size = TEXTURE_SIZE // sigma
        noise = generator.normal(size=(size, size, channel_count)).astype(np.float32)
        return cv2.resize(noise, (TEXTURE_SIZE, TEXTURE_SIZE), interpolation=cv2.INTER_CUBIC)

    textures = [0.45 + 0.07 * (create_noise(4, 1) + create_noise(16, 1))[..., None] for _ in LAYER_DEPTHS]
    return [(texture + 0.03 * create_noise(32, 3), create_noise(64, 1)) for texture in textures]


@dataclass
class CameraArray:
    grid: tuple = (2, 2)
    size: tuple = (160, 200)
    focal_length: float = 600
    max_degrees: float = 1
    max_gain_error: float = 0.15
    max_disparity: float = 12  # pixels between adjacent cameras, of the nearest layer
    distortion: tuple = (0, 0, 0, 0, 0)
    seed: int = 0

    def __post_init__(self):
        generator, (height, width) = np.random.default_rng(self.seed), self.size
        count = self.grid[0] * self.grid[1]
        self.matrix = np.array(
            [[self.focal_length, 0, (width - 1) / 2], [0, self.focal_length, (height - 1) / 2], [0, 0, 1]], float
        )
        self.rotation_vectors = np.radians(self.max_degrees) * generator.uniform(-1, 1, (count, 3))
        self.gains = 1 + self.max_gain_error * generator.uniform(-1, 1, (count, 3))
        self.offsets = (np.indices(self.grid).reshape(2, -1).T - (np.array(self.grid) - 1) / 2)[:, ::-1]
        self.centers = np.pad(self.offsets, [(0, 0), (0, 1)]) * self.max_disparity / self.focal_length

    def get_pose(self, index):
        rotation = cv2.Rodrigues(self.rotation_vectors[index])[0]
        return rotation, -rotation @ self.centers[index]

    def render_frame(self, scene_seed=0, depths=LAYER_DEPTHS):
        pixels = np.indices(self.size, float)[::-1].reshape(2, -1).T
        rays = cv2.undistortPoints(pixels[:, None], self.matrix, np.array(self.distortion, float)).reshape(-1, 2)
        rays = np.pad(rays, [(0, 0), (0, 1)], constant_values=1).reshape(*self.size, 3)
        views = []
        for index, center in enumerate(self.centers):
            directions, view = rays @ self.get_pose(index)[0], None
            for depth, (texture, mask) in zip(depths, create_layers(scene_seed), strict=False):
                points = center[:2] + depth * directions[..., :2] / directions[..., 2:]
                coordinates = np.float32(points * self.focal_length / depth + TEXTURE_SIZE / 2)
                color, opacity = (cv2.remap(image, coordinates, None, cv2.INTER_CUBIC) for image in (texture, mask))
                view = color if view is None else np.where(opacity[..., None] > 0.4, color, view)
            views.append(view * self.gains[index])
        return np.rint(np.clip(views, 0, 1) * 255).astype(np.uint8).reshape(*self.grid, *self.size, 3)

    def measure_rig(self, rig):
        """Return the RMS misalignment in pixels of scene points that `rig` rectifies, and their disparities."""
        generator = np.random.default_rng(1)
        directions = generator.uniform(-0.4, 0.4, (200, 2)) * self.size[::-1] / self.focal_length
        points = np.pad(directions, [(0, 0), (0, 1)], constant_values=1) * generator.choice(LAYER_DEPTHS, (200, 1))
        rectified = []
        for index, camera in enumerate(camera for row in rig.cameras for camera in row):
            pose = self.rotation_vectors[index], self.get_pose(index)[1]
            pixels = cv2.projectPoints(points, *pose, self.matrix, np.array(self.distortion, float))[0]
            if camera.lens:
                matrix = np.array(camera.lens.camera_matrix)
                pixels = cv2.undistortPoints(pixels, matrix, np.array(camera.lens.distortion), P=matrix)
            rectified.append(cv2.perspectiveTransform(pixels.reshape(-1, 1, 2), np.array(camera.homography))[:, 0])
        shifts = rectified - np.mean(rectified, 0)
        disparities = np.einsum("cni,ci->n", shifts, self.offsets) / np.square(self.offsets).sum()
        residuals = shifts - self.offsets[:, None] * disparities[:, None]
        return np.sqrt(np.square(residuals).sum(-1).mean()), disparities


def write_video(path, images, codec):
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*codec), 30, images[0].shape[1::-1])
    for image in images:
        writer.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    writer.release()
