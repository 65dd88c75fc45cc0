"""Estimates the largest tile of a captured network that fits in memory. Attention grows faster than the tile's area."""

import bisect
import contextlib
import math
from collections import defaultdict

from runtime.errors import InputError

from .graph import SCAN_OP, Graph, Node
from .network import CapturedNetwork

MAX_PIXELS = 2**28
WORKSPACE_FACTOR = 2  # a backend also holds copies in other layouts, and its convolutions' workspaces
SCAN_TEMPORARY_COUNT = 8  # on standard ops, each as large as the scan's input
PROBE_STEP = 8  # pixels that are added to the tile, to see how each tensor grows


def find_max_pixels(network: CapturedNetwork, max_elements: float) -> int:
    """Return the most pixels per view for which `network` holds at most `max_elements` tensor elements at once."""
    batch, height, width = network.size
    peak, sizes = _measure_graph(network.graph)
    exponents = {}
    with contextlib.suppress(InputError):  # a network with a fixed tile grows only with the batch
        _, probe_sizes = _measure_graph(network.get_graph((batch, height + PROBE_STEP, width + PROBE_STEP)))
        area_ratio = (1 + PROBE_STEP / height) * (1 + PROBE_STEP / width)
        exponents = {key: math.log(probe_sizes[key] / sizes[key], area_ratio) for key in sizes.keys() & probe_sizes}

    def estimate_elements(pixel_count: int) -> float:
        ratio = pixel_count / (batch * height * width)
        excess = max((sizes[key] * (ratio**exponent - ratio) for key, exponent in exponents.items()), default=0)
        return WORKSPACE_FACTOR * (peak * ratio + 2 * max(excess, 0))  # that tensor is an op's input and its output

    return bisect.bisect_right(range(1, MAX_PIXELS), max_elements, key=estimate_elements)


def _measure_graph(graph: Graph) -> tuple[int, dict[tuple[str, str], int]]:
    """Return the peak element count of the live values, and the largest allocation of each source line and op."""
    last_uses = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
    shapes = {value.name: value.shape for value in graph.inputs}
    shapes |= {name: list(tensor.shape) for name, tensor in graph.constants.items()}
    live: dict[str, int] = {}
    sizes = defaultdict[tuple[str, str], int](lambda: 1)
    peak = 1
    for index, node in enumerate(graph.nodes):
        shapes |= {value.name: value.shape for value in node.outputs}
        outputs = {value.name: math.prod(value.shape) for value in node.outputs}
        temporary = _count_temporary_elements(node, shapes)
        sizes[node.source, node.op] = max(sizes[node.source, node.op], temporary, *outputs.values())
        peak = max(peak, sum(live.values()) + sum(outputs.values()) + 2 * temporary)
        live = {name: size for name, size in (live | outputs).items() if last_uses.get(name, index) > index}
    return peak, dict(sizes)


def _count_temporary_elements(node: Node, shapes: dict[str, list[int]]) -> int:
    if node.op_name == "scaled_dot_product_attention":
        query, key = (shapes[name] for name in node.inputs[:2])
        return math.prod(query[:-1]) * key[-2]
    return SCAN_TEMPORARY_COUNT * math.prod(node.outputs[0].shape) if node.op == SCAN_OP else 0
