"""Lists the kernels that a model launches at its default tile size."""

from collections import Counter
from functools import partial

import torch

from export.models.model import Model
from export.models.network import Network
from export.target import Target, trace_kernel_launches
from plugins.adapter.op import Specialization


def count_launches(
    model: Model, network: Network, dtype: torch.dtype, sm_count: int, batch: int = 1
) -> list[tuple[Specialization, int]]:
    """Return each distinct kernel of `network` with its launch count, for `batch` tiles of `model`'s default size."""
    inputs, _ = network.get_graph_shapes(batch, model.tile, model.tile)
    plugins = trace_kernel_launches(partial(model.fuse, network), Target(dtype, sm_count=sm_count), inputs)
    counts = Counter(plugin.name for plugin in plugins)
    distinct = {plugin.name: plugin for plugin in plugins}
    return [(plugin, counts[name]) for name, plugin in distinct.items()]


def format_kernel_label(plugin: Specialization) -> str:
    return f"{plugin.op.name} {plugin.options.get('order', '')}".strip()
