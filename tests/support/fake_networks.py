"""Engines with fake networks whose outputs are known, for testing `Engine`'s pre- and post-processing."""

from types import SimpleNamespace

import numpy as np
from scipy.ndimage import gaussian_filter, map_coordinates

from runtime import Engine
from runtime.device import HostDevice
from runtime.manifest import EngineSignature


class FakeRunner(SimpleNamespace):
    __hash__ = object.__hash__


def _create_engine(network, graph, overlap=0, margin=0, device=None, **options):
    device = device or HostDevice()
    inputs, outputs = (
        {name: device.xp.zeros(shape, "f") for name, shape in x.items()} for x in (graph.inputs, graph.outputs)
    )
    runner = FakeRunner(device=device, inputs=inputs, outputs=outputs, execute=lambda: network(inputs, outputs))
    recipe = SimpleNamespace(model="fake", tile=graph.inputs["luma"][-2:])
    return Engine.from_runner(
        SimpleNamespace(recipe=recipe, graph=graph, overlap=overlap, margin=margin), runner, **options
    )


def create_upsampling_engine(tile=(8, 8), scale=2, batch=1, views=5, **options):
    """Return an engine that upsamples by nearest neighbor, so that every tiling must give the same frame."""

    def run_network(inputs, outputs):
        outputs["luma_out"][...] = inputs["luma"].repeat(scale, -1).repeat(scale, -2)

    grid = [batch, views, views]
    graph = EngineSignature("", {"luma": [*grid, *tile]}, {"luma_out": [*grid, tile[0] * scale, tile[1] * scale]})
    return _create_engine(run_network, graph, **options)


def create_averaging_engine(tile=64, **options):
    """Return an engine that fills 7x7 views with the mean of the corner views, and estimates zero disparity."""

    def run_network(inputs, outputs):
        outputs["luma_out"][...] = inputs["luma"].mean((1, 2), keepdims=True)

    graph = EngineSignature(
        "", {"luma": [1, 2, 2, tile, tile]}, {"luma_out": [1, 7, 7, tile, tile], "disparity": [1, tile, tile]}
    )
    return _create_engine(run_network, graph, overlap=8, margin=4, **options)


def create_sweeping_engine(views_in, views_out, disparity=0, scale=1, tile=24, **options):
    """Return an engine without chroma or a disparity map, which is exact on a plane of `disparity` pixels per view."""
    step = (views_out - 1) // (views_in - 1)

    def run_network(inputs, outputs):
        for u, v in np.ndindex(views_out, views_out):
            shift = -disparity * (u % step), -disparity * (v % step)
            view = np.roll(inputs["luma"][:, u // step, v // step], shift, (1, 2))
            outputs["luma_out"][:, u, v] = view.repeat(scale, 1).repeat(scale, 2)

    shapes = [2, views_in, views_in, tile, tile], [2, views_out, views_out, tile * scale, tile * scale]
    return _create_engine(run_network, EngineSignature("", {"luma": shapes[0]}, {"luma_out": shapes[1]}), **options)


def render_textured_surface(disparity, size=(96, 112), views=7, seed=0):
    """Return the light field of a textured surface. `disparity` is a scalar, or a map of shape `size`."""
    generator = np.random.default_rng(seed)
    texture = sum(gaussian_filter(generator.normal(size=(400, 400)), sigma) * sigma for sigma in (1.5, 4, 10))
    texture = (texture - texture.min()) / np.ptp(texture)
    u, v, h, w = np.indices((views, views, *size))
    center = (views - 1) / 2
    points = [140 + h + disparity * (u - center), 140 + w + disparity * (v - center)]
    return map_coordinates(texture, points, order=1, mode="mirror").astype(np.float32)
