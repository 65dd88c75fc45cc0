"""Bundle adjustment of a camera grid, by Gauss-Newton with the points eliminated through the Schur complement.

A point at (x, y) with disparity d appears in a rectified camera at (x, y) + d * offset, where `offset` is the camera's
position in the grid. The camera's homography and radial distortion then give the raw position. Coordinates are
relative to the image center, in units of half the longer side.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

# Each camera parameter's prior standard deviation: between the cameras, and of their mean. No frame shows a common
# translation or scale, so those means are 0. A plane added to all disparities is invisible too, but it needs aspect
# and shear, which a rotated camera does not have.
HOMOGRAPHY_PRIORS = {
    "x": (0.5, 0),
    "y": (0.5, 0),
    "scale": (0.05, 0),
    "roll": (0.1, 0.01),
    "aspect": (0.001, 0),
    "shear": (0.001, 0),
    "perspective_x": (0.03, 0.005),
    "perspective_y": (0.03, 0.005),
}
DISTORTION_PRIORS = {"k1": (0, 0.1), "k2": (0, 0.01), "center_x": (0.02, 0), "center_y": (0.02, 0)}
PARAMETER_COUNT = len(HOMOGRAPHY_PRIORS) + len(DISTORTION_PRIORS)
CAUCHY_SCALE = 2.0  # in median residuals
MIN_NOISE, CONVERGED_STEP = 0.02, 0.003  # pixels
MAX_ITERATION_COUNT = 30
INDEPENDENT_POINT_COUNT = 200  # neighboring points share their tracking errors, so more points count as this many
DERIVATIVE_STEP = 1e-7


@dataclass(frozen=True)
class GridModel:
    """The cameras and the scene points, with the observations that they explain."""

    observations: np.ndarray  # [camera, point, xy]; NaN where the camera does not see the point
    offsets: np.ndarray  # [camera, xy], in views
    pixel_size: float
    cameras: np.ndarray  # [camera, parameter], in the order of the priors
    points: np.ndarray  # [point, (x, y, disparity)]

    @classmethod
    def from_observations(cls, observations: np.ndarray, offsets: np.ndarray, pixel_size: float) -> GridModel:
        """Return the model of a rig that needs no correction, with the points fitted by least squares."""
        points = np.pad(np.nanmean(observations, 0), [(0, 0), (0, 1)])
        model = cls(observations, offsets, pixel_size, np.zeros((len(offsets), PARAMETER_COUNT)), points)
        system = _NormalEquations(model, np.isfinite(observations[..., 0]).astype(float))
        return replace(model, points=points + system.solve_points(np.zeros(model.cameras.size)))

    @property
    def homographies(self) -> np.ndarray:
        """[camera, 3, 3], from rectified to undistorted coordinates."""
        x, y, scale, roll, aspect, shear, perspective_x, perspective_y = self.cameras.T[: len(HOMOGRAPHY_PRIORS)]
        rows = [
            [1 + scale + aspect, shear - roll, x],
            [shear + roll, 1 + scale - aspect, y],
            [perspective_x, perspective_y, np.ones_like(x)],
        ]
        return np.array(rows).transpose(2, 0, 1)

    @property
    def distortions(self) -> np.ndarray:
        """[camera, (k1, k2, center_x, center_y)]"""
        return self.cameras[:, len(HOMOGRAPHY_PRIORS) :]

    def project_points(self) -> np.ndarray:
        """Return the raw position of every point in every camera: [camera, point, xy]."""
        x, y = (self.points[:, axis] + self.offsets[:, axis, None] * self.points[:, 2] for axis in (0, 1))
        x, y, depth = (row[0] * x + row[1] * y + row[2] for row in self.homographies.transpose(1, 2, 0)[..., None])
        k1, k2, center_x, center_y = self.distortions.T[..., None]
        x, y = x / depth - center_x, y / depth - center_y
        radius_squared = x * x + y * y
        factor = 1 + radius_squared * (k1 + radius_squared * k2)
        return np.stack([x * factor + center_x, y * factor + center_y], -1)

    def compute_residuals(self) -> np.ndarray:
        """Return [camera, point, xy], in pixels; NaN where the camera does not see the point."""
        return (self.observations - self.project_points()) / self.pixel_size

    def compute_errors(self) -> np.ndarray:
        """Return the length of each residual: [camera, point]."""
        return np.linalg.norm(self.compute_residuals(), axis=-1)

    def compute_median_error(self) -> float:
        return float(np.nanmedian(self.compute_errors()))


def adjust_model(model: GridModel, *, with_distortion: bool) -> GridModel:
    """Fit the cameras and the points of `model` to its observations, under a Cauchy loss."""
    prior = _Prior(len(model.cameras), with_distortion)
    for _ in range(MAX_ITERATION_COUNT):
        system = _NormalEquations(model, _compute_weights(model))
        target = system.camera_gradient + system.camera_matrix @ model.cameras.ravel()
        cameras = prior.solve(system.camera_matrix, target)
        points = model.points + system.solve_points(cameras - model.cameras.ravel())
        previous, model = model, replace(model, cameras=cameras.reshape(model.cameras.shape), points=points)
        if np.median(np.abs(model.project_points() - previous.project_points())) < CONVERGED_STEP * model.pixel_size:
            break
    return model


def estimate_uncertainty(model: GridModel, half_size: np.ndarray, *, with_distortion: bool) -> float:
    """Return the RMS misalignment in pixels that noise leaves over a whole frame, from -`half_size` to `half_size`.

    It is large if the points are few, or cover only a part of the frame.
    """
    x, y = np.meshgrid(*(np.linspace(-length, length, 9) for length in half_size))
    probes = replace(model, points=np.stack([x.ravel(), y.ravel(), np.full(x.size, np.median(model.points[:, 2]))], 1))
    probes = replace(probes, observations=probes.project_points())
    sensitivity = _NormalEquations(probes, np.ones(probes.observations.shape[:2])).camera_matrix
    information = _NormalEquations(model, _compute_weights(model)).camera_matrix
    squared_error = np.trace(_Prior(len(model.cameras), with_distortion).solve(information, sensitivity))
    return float(np.sqrt(squared_error / (x.size * len(model.cameras))) / model.pixel_size)


def _compute_weights(model: GridModel) -> np.ndarray:
    """Return the inverse variance of each observation, [camera, point], with outliers weighted down."""
    errors = model.compute_errors()
    noise = max(float(np.nanmedian(errors)), MIN_NOISE)
    redundancy = max(1, len(model.points) / INDEPENDENT_POINT_COUNT)
    return (
        np.nan_to_num(1 / (1 + (errors / (CAUCHY_SCALE * noise)) ** 2)) / (noise * model.pixel_size) ** 2 / redundancy
    )


class _Prior:
    """The zero-mean Gaussian prior of the camera parameters. It uses no inverse, so that a deviation may be 0."""

    def __init__(self, camera_count: int, with_distortion: bool) -> None:
        deviations = np.array([*HOMOGRAPHY_PRIORS.values(), *DISTORTION_PRIORS.values()])
        deviations[len(HOMOGRAPHY_PRIORS) :] *= with_distortion
        self._between, self._common = (deviations * (1, np.sqrt(camera_count))).T[..., None]

    def solve(self, information: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return the posterior covariance for the data's `information` matrix, times `target`."""
        matrix = self._multiply_by_root(self._multiply_by_root(information).T) + np.eye(len(information))
        return self._multiply_by_root(
            scipy.linalg.lu_solve(scipy.linalg.lu_factor(matrix), self._multiply_by_root(target))
        )

    def _multiply_by_root(self, matrix: np.ndarray) -> np.ndarray:
        """Multiply `matrix` by the symmetric square root of the prior's covariance."""
        blocks = matrix.reshape(len(matrix) // PARAMETER_COUNT, PARAMETER_COUNT, -1)
        mean = blocks.mean(0)
        return ((blocks - mean) * self._between + mean * self._common).reshape(matrix.shape)


class _NormalEquations:
    """`model`, linearized: `camera_matrix` @ step = `camera_gradient`, once the points are eliminated."""

    def __init__(self, model: GridModel, weights: np.ndarray) -> None:
        projected, scale = model.project_points(), np.sqrt(weights)[..., None]

        def differentiate(field: str) -> np.ndarray:
            """Return [camera, point, xy, column]. A projection depends on one row of `field`, so all move at once."""
            values = getattr(model, field)
            moved = [replace(model, **{field: values + step}) for step in DERIVATIVE_STEP * np.eye(values.shape[1])]
            return np.stack([(other.project_points() - projected) * (scale / DERIVATIVE_STEP) for other in moved], -1)

        by_camera, by_point = differentiate("cameras"), differentiate("points")
        residuals = np.nan_to_num(model.observations - projected) * scale
        point_matrices = np.einsum("cnik,cnil->nkl", by_point, by_point, optimize=True)
        # With each point's parameters whitened, its block of the matrix is the identity.
        self._whitening = np.linalg.inv(np.linalg.cholesky(point_matrices)).swapaxes(1, 2)
        by_point = by_point @ self._whitening
        self._coupling = (by_camera.swapaxes(2, 3) @ by_point).swapaxes(1, 2).reshape(model.cameras.size, -1)
        self._point_gradient = np.einsum("cnik,cni->nk", by_point, residuals).ravel()

        blocks = by_camera.reshape(len(by_camera), -1, PARAMETER_COUNT)
        self.camera_matrix = scipy.linalg.block_diag(*(block.T @ block for block in blocks))
        self.camera_matrix -= self._coupling @ self._coupling.T
        self.camera_gradient = np.einsum("cnik,cni->ck", by_camera, residuals).ravel()
        self.camera_gradient -= self._coupling @ self._point_gradient

    def solve_points(self, camera_step: np.ndarray) -> np.ndarray:
        """Return the step of the points, [point, 3], that goes with `camera_step`."""
        return (self._whitening @ (self._point_gradient - camera_step @ self._coupling).reshape(-1, 3, 1))[..., 0]
