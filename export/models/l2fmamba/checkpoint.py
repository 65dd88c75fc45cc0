"""Loads L2FMamba from the authors' checkpoint layout."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from runtime.errors import InputError

from ...checkpoint import count_indexed_modules, get_tensor_shape, load_weights
from .reference import Config, L2FMamba

CHECKPOINT_NAMES = {
    "first": "conv_init0.0",
    "view_embedding": "ang_embed",
    "aggregate": "mla.0",
    "expand": "upsampling.0",
    "last": "upsampling.3",
    "mixer_norm": "norm",
    "mixer_skip": "ssm_skip_scale",
    "mlp_norm": "norm2",
    "mlp_expand": "mlp.fc1",
    "mlp_depthwise": "mlp.dwconv.dwconv",
    "mlp_contract": "mlp.fc2",
    "mlp_skip": "mlp_skip_scale",
    "depthwise": "conv2d",
    "scan_proj": "x_proj_weight",
    "dt_weight": "dt_projs_weight",
    "dt_bias": "dt_projs_bias",
    "log_rates": "A_logs",
    "scan_skip": "Ds",
}


def get_checkpoint_key(name: str) -> str:
    components = [CHECKPOINT_NAMES.get(component, component) for component in name.split(".")]
    if components[0] == "stem":
        components[:2] = "conv_init", str(2 * int(components[1]))
    if components[0] == "layers":
        if components[2] == "mixer":
            components[2] = "op_mac" if int(components[1]) % 3 else "op_sai"
        components.insert(2, "blocks.0")
    return ".".join(components)


def load_network(tensors: Mapping[str, Tensor], scale: int) -> L2FMamba:
    if transformer_key := next((key for key in tensors if "spa_trans" in key), None):
        raise InputError(
            f"'{transformer_key}' is from LFTransMamba's Transformer blocks; train without them for L2FMamba"
        )
    config = infer_config(tensors)
    if config.scale != scale:
        raise InputError(f"its scale is {config.scale}x, expected {scale}x; the models are l2fmamba_x2 and l2fmamba_x4")
    with torch.device("meta"):
        network = L2FMamba(config)
    load_weights(network, {key: tensor for key, tensor in tensors.items() if key != "mask_token"}, get_checkpoint_key)
    return network


def infer_config(tensors: Mapping[str, Tensor]) -> Config:
    def get_shape(name: str, rank: int) -> torch.Size:
        return get_tensor_shape(tensors, get_checkpoint_key(name), rank)

    channels = get_shape("first.weight", 5)[0]
    row_count, states = get_shape("layers.0.mixer.log_rates", 2)
    if row_count not in (4 * channels, 8 * channels):
        raise InputError(
            f"'A_logs' has {row_count} rows, expected {4 * channels} or {8 * channels} (an expansion ratio of 1 or 2)"
        )
    return Config(
        scale=math.isqrt(get_shape("expand.weight", 4)[0] // channels),
        blocks=math.ceil(count_indexed_modules(tensors, "layers") / 3),
        channels=channels,
        states=states,
        ratio=row_count // (4 * channels),
        views=math.isqrt(get_shape("view_embedding", 5)[2]),
    )
