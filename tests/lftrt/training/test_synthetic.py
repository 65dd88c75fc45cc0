import numpy as np
import torch
from scipy.ndimage import map_coordinates

from lftrt.training import synthetic


def test_true_disparity_warps_between_views(generator):
    """In LFAMF's convention, view (u, v) at (h, w) is view (0, 0) at (h + d u, w + d v)."""
    errors_by_sign = {1: [], -1: [], 0: []}
    scenes = (x.numpy() for x in generator.render(8, range(0, 7, 3), 48, 2, np.random.default_rng(0)))
    for luma, disparity in zip(*scenes, strict=True):
        h, w = np.indices((48, 48))
        for sign, errors in errors_by_sign.items():
            d = sign * disparity[1, 2]
            difference = (map_coordinates(luma[0, 0], [h + 3 * d, w + 6 * d]) - luma[1, 2])[12:-12, 12:-12]
            errors.append(np.median(np.abs(difference - np.median(difference))))
    assert 4 * np.mean(errors_by_sign[1]) < min(np.mean(errors_by_sign[-1]), np.mean(errors_by_sign[0]))


def test_zero_disparity_views_differ_only_when_miscalibrated(generator, monkeypatch):
    monkeypatch.setattr(synthetic, "_simulate_camera", lambda luma, sampler: luma)
    monkeypatch.setattr(synthetic._Surface, "compute_disparity", lambda surface, points: 0 * points[0])
    monkeypatch.setattr(synthetic, "SPECULAR_PROBABILITY", 0)
    calibrated, miscalibrated = (
        generator.render(1, range(3), 24, 0, np.random.default_rng(0), fraction)[0][0] for fraction in (0, 1)
    )
    assert torch.equal(calibrated[0, 0], calibrated[2, 1])
    assert 0 < (miscalibrated[0, 0] - miscalibrated[2, 1]).std() < miscalibrated[0, 0].diff().std() / 2
