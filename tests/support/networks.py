"""Small networks, and adapters between networks, graphs and runners."""

import numpy as np
import safetensors.torch
import torch

from benchmarks.launches import count_launches
from export.models import find_model
from export.models.l2fmamba.random_weights import create_random_l2fmamba
from export.models.l2fmamba.reference import Config
from lftrt.build.config import BuildOptions
from runtime.manifest import EngineSignature

TINY_CONFIG = Config(scale=2, blocks=1, channels=8, states=2)
TINY_OPTIONS = BuildOptions("onnxruntime", "fp32", tile=(8, 8), batch=2)


def convert_to_checkpoint(network, model_name="l2fmamba_x2"):
    return find_model(model_name).get_checkpoint_tensors(network)


def save_tiny_checkpoint(path, seed=0):
    safetensors.torch.save_file(convert_to_checkpoint(create_random_l2fmamba(TINY_CONFIG, seed)), path)
    return path


def create_signature(network, batch, height, width):
    return EngineSignature("model.onnx", *network.get_graph_shapes(batch, height, width))


def generate_random_inputs(graph, seed=0):
    generator = np.random.default_rng(seed)
    return {name: generator.random(shape, np.float32) for name, shape in graph.inputs.items()}


def as_runner(fused, graph, device="cpu"):
    """Wrap the `fused` network as a runner: a function from the named input arrays of `graph` to its outputs."""

    def run(inputs):
        with torch.no_grad():
            outputs = fused.to(device)(*(torch.tensor(inputs[name], device=device) for name in graph.inputs))
        return {name: output.cpu().numpy() for name, output in zip(graph.outputs, outputs, strict=True)}

    return run


def list_specializations(model_name, network, dtype, sm_count):
    return [plugin for plugin, _ in count_launches(find_model(model_name), network, dtype, sm_count)]
