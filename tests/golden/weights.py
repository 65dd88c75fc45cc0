"""The weights of the golden outputs. They depend only on the checkpoint's keys and shapes, and on NumPy."""

import zlib

import numpy as np
import torch

OUTPUT_LAYERS = ("upsampling.3", "ASR.Out", "disp_estimator.out_2D", "lf_res_conv.2")


def create_golden_network(model):
    """Return the paper-size network of `model`, with weights with which every branch affects the output."""
    shapes = {key: tensor.shape for key, tensor in model.load()[1].items()}
    return model.from_tensors(
        {key: torch.tensor(_generate_weight(key, shape)).float() for key, shape in shapes.items()}
    )


def _generate_weight(key, shape):
    uniform = np.random.RandomState(zlib.crc32(key.encode())).uniform  # NumPy guarantees this generator's stream
    gain = 0.1 if key.startswith(OUTPUT_LAYERS) else 1
    if key.endswith(("dt_projs_bias", "A_logs")):
        return uniform(-3, 0.5, shape)
    if key.endswith(("bias", "Ds", "ang_embed")):
        return gain * uniform(-0.2, 0.2, shape)
    if len(shape) == 1:
        return uniform(0.6, 1.1, shape)
    fan_in = shape[-1] if len(shape) == 3 else np.prod(shape[1:])
    return gain * uniform(-1, 1, shape) * np.sqrt(3 / fan_in)
