"""A reference network with its recorded graphs, and the file that holds one of them in a bundle."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from runtime.errors import BundleError, InputError
from runtime.geometry import Geometry

from ...complexity import Complexity, count_complexity
from ..network import Network, Shapes
from .graph import SCAN_OP, Graph
from .partition import Segment, partition_graph
from .recorder import record_graph

FILE_FORMAT = 1
METADATA_KEY = "network"
PADDING_MULTIPLE = 16

Size = tuple[int, int, int]  # batch, height, width


class CapturedNetwork(Network):
    """Records `reference` at each size that is requested. `graph` is that of the engine's size.

    A network that was read from a bundle has no `reference`, so it has only that graph.
    """

    def __init__(
        self,
        name: str,
        reference: Network | None,
        graph: Graph,
        geometry: Geometry,
        output_names: list[str],
        identity: str,
    ) -> None:
        super().__init__()
        self.name = name
        self.reference = reference
        self.graph = graph
        self.geometry = geometry
        self.output_names = output_names
        self.identity = identity  # a hash of the network's definition
        self._graphs: dict[Size, Graph | InputError] = {self.size: graph}
        self._segments: dict[Graph, list[Segment]] = {}

    @classmethod
    def capture(cls, reference: Network, name: str, size: Size, source_sha256: str = "") -> "CapturedNetwork":
        graph = _record_at_size(reference, size)
        identity = hashlib.sha256((source_sha256 + graph.serialize()).encode()).hexdigest()
        return cls(name, reference, graph, reference.geometry, list(reference.get_graph_shapes(*size)[1]), identity)

    @property
    def size(self) -> Size:
        batch, *_, height, width = self.graph.inputs[0].shape
        return batch, height, width

    @property
    def has_kernels(self) -> bool:  # type: ignore[override]
        return any(node.op == SCAN_OP for node in self.graph.nodes)

    @functools.cached_property
    def complexity(self) -> Complexity:
        """The parameters, and the FLOPs of one tile."""
        assert self.reference
        luma = torch.empty(self.graph.inputs[0].shape, device="meta")
        complexity = count_complexity(self, luma)  # `reference` is a submodule
        return replace(complexity, flop_count=(complexity.flop_count or 0) // len(luma))

    def get_graph_shapes(self, batch: int, height: int, width: int) -> tuple[Shapes, Shapes]:
        inputs, outputs = super().get_graph_shapes(batch, height, width)
        if "disparity" in self.output_names:
            outputs["disparity"] = [batch, height, width]
        return inputs, outputs

    def get_graph(self, size: Size) -> Graph:
        """Return the graph for inputs of `size`. Raise InputError if the network does not run at that size."""
        if size not in self._graphs:
            if self.reference is None:
                raise InputError(
                    "a bundle holds its network for one tile and batch, here {1}x{2} and {0}; for others, build from "
                    "the network's own file".format(*self.size)
                )
            try:
                self._graphs[size] = _record_at_size(self.reference, size)
            except InputError as error:
                self._graphs[size] = InputError(str(error))  # without the traceback, which holds the activations
        if isinstance(graph := self._graphs[size], InputError):
            raise graph
        return graph

    def find_enclosing_graph(self, size: Size) -> Graph:
        """Return a graph with the same layers as `graph` for `size`, or for a larger size if the network needs one."""
        batch, height, width = size
        padded = batch, height + -height % PADDING_MULTIPLE, width + -width % PADDING_MULTIPLE
        for candidate in (size, padded):
            with contextlib.suppress(InputError):
                graph = self.get_graph(candidate)
                if self._list_layers(graph) == self._list_layers(self.graph):
                    return graph
        if any(length > limit for length, limit in zip(size, self.size, strict=True)):
            raise InputError(f"the network has other layers, or does not run, at {height}x{width} and batch {batch}")
        return self.graph

    def get_segments(self, graph: Graph) -> list[Segment]:
        if graph not in self._segments:
            self._segments[graph] = partition_graph(graph)
        return self._segments[graph]

    def select_size(self, size: Size) -> None:
        self.graph = self.get_graph(size)

    @torch.no_grad()
    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run the reference on `inputs`, or without one the graph, which was verified against it."""
        if self.reference is not None:
            return self.reference.run(inputs)
        outputs = self(torch.tensor(inputs["luma"]))
        return {name: output.numpy() for name, output in zip(self.output_names, outputs, strict=True)}

    def forward(self, luma: Tensor) -> list[Tensor]:
        """Run `graph` on `luma` as it was recorded, in FP32."""
        values = {name: tensor.to(luma.device) for name, tensor in self.graph.constants.items()}
        values[self.graph.inputs[0].name] = luma
        for segment in self.get_segments(self.graph):
            for step in segment.steps:
                values.update(zip((x.name for x in step.node.outputs), step.node.run(values.__getitem__), strict=True))
                for name in step.last_uses:
                    del values[name]
        return [values[name] for name in self.graph.outputs]

    def serialize(self) -> bytes:
        header = {
            "format": FILE_FORMAT,
            "name": self.name,
            "geometry": asdict(self.geometry),
            "outputs": self.output_names,
            "identity": self.identity,
            "complexity": asdict(self.complexity),
            "graph": self.graph.serialize(),
        }
        return safetensors.torch.save(dict(self.graph.constants), {METADATA_KEY: json.dumps(header)})

    @classmethod
    def read(cls, path: Path) -> "CapturedNetwork":
        content = path.read_bytes()
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        header = json.loads(metadata[METADATA_KEY])
        if header["format"] > FILE_FORMAT:
            raise BundleError(f"{path} has format {header['format']}, expected at most {FILE_FORMAT}; upgrade lftrt")
        graph = Graph.deserialize(header["graph"], safetensors.torch.load(content))
        network = cls(
            header["name"], None, graph, Geometry(**header["geometry"]), header["outputs"], header["identity"]
        )
        network.complexity = Complexity(**header["complexity"])
        return network

    def _list_layers(self, graph: Graph) -> list[tuple[str, list[str]]]:
        return [(part.name, [step.layer for step in part.steps if step.layer]) for part in self.get_segments(graph)]


def _record_at_size(reference: Network, size: Size) -> Graph:
    inputs, _ = reference.get_graph_shapes(*size)
    return record_graph(reference, [torch.rand(inputs["luma"], generator=torch.Generator().manual_seed(0))])
