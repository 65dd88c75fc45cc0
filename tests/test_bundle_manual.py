"""An application that follows docs/bundles.md, without lftrt's code, reproduces the output of `Engine`."""

import json
import math
import re

import numpy as np
import onnxruntime

from runtime import Engine


def parse_color_matrix(page, rows):
    """Return the coefficients of the formulas in `page` for the three variables in `rows`."""
    matrix = np.zeros((3, 3))
    for row, name in enumerate(rows):
        formula = re.search(rf"^{name} +=(.*)", page, re.MULTILINE)[1]
        for sign, number, term in re.findall(r"([+-]?) *(\d+\.\d+) (\w+)", formula):
            matrix[row, {"R": 0, "G": 1, "B": 2, "y": 0, "cb": 1, "cr": 2}[term]] = float(sign + number)
    return matrix


def compute_tile_starts(length, tile, overlap):
    count = math.ceil((length - overlap) / (tile - overlap))
    return [0] if length == tile else [round(index * (length - tile) / (count - 1)) for index in range(count)]


def test_documented_color_and_tiling_match_engine(pytestconfig, tiny_lfamf_bundle):
    page = (pytestconfig.rootpath / "docs/bundles.md").read_text()
    manifest = json.loads((tiny_lfamf_bundle / "manifest.json").read_text())
    (tile, _), overlap, margin = manifest["recipe"]["tile"], manifest["overlap"], manifest["margin"]
    session = onnxruntime.InferenceSession(tiny_lfamf_bundle / "model.onnx")
    height, width = 5, 27  # less than a tile, and three tiles
    frame = np.broadcast_to(np.random.default_rng(0).random((height, width, 3), np.float32), (2, 2, height, width, 3))

    offsets = np.array([16, 128, 128]) / 255
    planes = np.moveaxis(frame @ parse_color_matrix(page, ["Y", "Cb", "Cr"]).T / 255 + offsets, -1, 2).astype(
        np.float32
    )
    padding = [(margin, max(margin, tile - length - margin)) for length in (height, width)]
    planes = np.pad(planes, [(0, 0)] * 3 + padding, "symmetric")
    position = np.arange(tile) + 0.5
    weights = np.outer(*[np.minimum(position, tile - position) ** 2] * 2)
    weighted_sums, weight_sums = np.zeros((7, 7, *planes.shape[2:])), np.zeros(planes.shape[3:])
    for top in compute_tile_starts(planes.shape[3], tile, overlap):
        for left in compute_tile_starts(planes.shape[4], tile, overlap):
            region = ..., slice(top, top + tile), slice(left, left + tile)
            inputs = {"luma": planes[region][None, :, :, 0], "chroma": planes[region][None, :, :, 1:]}
            luma, chroma = session.run(["luma_out", "chroma_out"], inputs)
            weighted_sums[region] += np.concatenate([luma[0, :, :, None], chroma[0]], 2) * weights
            weight_sums[region] += weights
    blended = np.moveaxis(weighted_sums / weight_sums, 2, -1)[:, :, margin : margin + height, margin : margin + width]
    result = ((blended - offsets) @ parse_color_matrix(page, ["R", "G", "B"]).T).clip(0, 1)
    result[::6, ::6] = frame

    np.testing.assert_allclose(result, Engine(tiny_lfamf_bundle, check_disparity=False)(frame), atol=1e-4)
