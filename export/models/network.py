"""The base class of the reference networks, which follow their papers' definitions."""

import abc
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from runtime.geometry import Geometry

Shapes = dict[str, list[int]]


class Network(nn.Module, abc.ABC):
    """A reference network. It takes the graph's inputs in order, and returns its output or a tuple of them."""

    geometry: Geometry
    has_kernels = True  # whether its fused form launches any of lftrt's kernels

    def get_graph_shapes(self, batch: int, height: int, width: int) -> tuple[Shapes, Shapes]:
        """Return the input and output shapes, by name, for `batch` tiles of `height` x `width` pixels."""
        geometry = self.geometry
        luma = [batch, geometry.views_in, geometry.views_in, height, width]
        luma_out = [batch, geometry.views_out, geometry.views_out, height * geometry.scale, width * geometry.scale]
        return {"luma": luma}, {"luma_out": luma_out}

    @torch.inference_mode()
    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run `inputs` one sample at a time, with the call interface of an engine's runner."""
        batch, *_, height, width = inputs["luma"].shape
        input_names, output_names = self.get_graph_shapes(batch, height, width)
        samples = [self(*(torch.tensor(inputs[name][[index]]) for name in input_names)) for index in range(batch)]
        outputs = zip(*(sample if isinstance(sample, tuple) else (sample,) for sample in samples), strict=True)
        return {name: torch.cat(tensors).numpy() for name, tensors in zip(output_names, outputs, strict=True)}
