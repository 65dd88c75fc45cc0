"""Writes small plugin graphs and their compiled kernels into the directory that its argument names.

It is a separate program because Triton cannot compile in a process that uses its interpreter.
"""

import sys
from pathlib import Path

import torch

from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.lfamf.random_weights import create_random_lfamf
from export.models.lfamf.reference import Config
from export.onnx_graph import export_onnx
from export.target import Target
from plugins.adapter.compiled_kernel import write_compiled_kernels
from plugins.adapter.onnx_node import PluginNodeLowering
from tests.support.networks import TINY_CONFIG, create_signature

ORIN_SM_COUNT = 16


def write_graphs(output_directory):
    lfamf = create_random_lfamf(Config(7, 8, 16, 1, 1))
    cases = [
        ("l2fmamba_x2", create_random_l2fmamba(TINY_CONFIG), True),
        ("lfamf_7x7", lfamf, True),
        ("lfamf_7x7", lfamf, False),
    ]
    plugins = {}
    for index, (model_name, network, dhwc8) in enumerate(cases):
        nodes = PluginNodeLowering(dhwc8=dhwc8)
        fused = find_model(model_name).fuse(network, Target(torch.float16, nodes, ORIN_SM_COUNT))
        export_onnx(fused, create_signature(network, 1, 8, 8), output_directory / f"{index}.onnx")
        plugins |= {plugin.entry: plugin for plugin in nodes.compile_default_configs()}
    write_compiled_kernels(plugins.values(), output_directory / "plugins.json")


if __name__ == "__main__":
    write_graphs(Path(sys.argv[1]))
