"""Loads LFAMF from the authors' checkpoint layout."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from runtime.errors import InputError

from ...checkpoint import count_indexed_modules, get_tensor_shape, load_weights
from .reference import LFAMF, Config

CHECKPOINT_PREFIXES = {
    "mfnet.first": "ASR.FeaExtract.FEconv.0",
    "mfnet.unet_out": "ASR.D3Unet.out_2D",
    "mfnet.unet": "ASR.D3Unet",
    "mfnet.blocks": "ASR.D3Unet.alt",
    "mfnet.merge": "ASR.D3Unet.out_2D1",
    "mfnet.upsampler": "ASR.Angular_UpSample",
    "mfnet.last": "ASR.Out",
    "gspnet.first": "disp_estimator.initConv.0",
    "gspnet.unet": "disp_estimator",
    "gspnet.last": "disp_estimator.out_2D",
    "afnet.first": "lf_conv0.0",
    "afnet.blocks": "lf_altblock",
    "afnet.head_hidden": "lf_res_conv.0",
    "afnet.head_out": "lf_res_conv.2",
}
CHECKPOINT_NAMES = {
    "bridge": "bridge_1",
    "inner": "conv.0",
    "outer": "conv_2",
    "pool_1": "pool_1.0",
    "pool_2": "pool_2.0",
    "unpool_1": "trans_1.0",
    "unpool_2": "trans_2.0",
    "spatial": "spaconv",
    "angular": "angconv",
    "epi_uh": "HepiConv",
    "epi_vw": "VepiConv",
    "mix": "angconv.0",
    "spread": "upsp.0",
    "smooth": "upsp.2",
    "column_1": "spaconv.rcab.conv3_1_A",
    "row_1": "spaconv.rcab.conv3_1_B",
    "column_2": "spaconv.rcab.conv3_2_A",
    "row_2": "spaconv.rcab.conv3_2_B",
    "depthwise": "spaconv.rcab.adafm",
    "channel_squeeze": "spaconv.rcab.ca.conv_du.0",
    "channel_gate": "spaconv.rcab.ca.conv_du.2",
    "spatial_squeeze": "spaconv.rcab.ca.sa.0",
    "spatial_1": "spaconv.rcab.ca.sa.2",
    "spatial_2": "spaconv.rcab.ca.sa.4",
    "spatial_gate": "spaconv.rcab.ca.sa.6",
    "merge": "spaconv.rcab.ca.last_conv",
    "angular_1": "angconv.conv01",
    "angular_2": "angconv.conv02",
}


def get_checkpoint_key(name: str) -> str:
    subnetwork, module, *suffix = name.split(".")
    prefix = CHECKPOINT_PREFIXES[f"{subnetwork}.{module}"]
    return ".".join([prefix, *(CHECKPOINT_NAMES.get(component, component) for component in suffix)])


def load_network(tensors: Mapping[str, Tensor], views: int) -> LFAMF:
    if "lf_res_conv.4.weight" in tensors:
        raise InputError(
            "'lf_res_conv.4' is a third head layer, which is unsupported; train with the paper's two-layer head"
        )
    view_count, features, *_ = get_tensor_shape(tensors, get_checkpoint_key("afnet.head_out.weight"), 5)
    if view_count != views**2:
        size = math.isqrt(view_count)
        raise InputError(
            f"it outputs {size}x{size} views, expected {views}x{views}; the models are lfamf_7x7 and lfamf_8x8"
        )
    config = Config(
        views=views,
        width=get_tensor_shape(tensors, get_checkpoint_key("mfnet.first.weight"), 4)[0],
        features=features,
        sae_blocks=count_indexed_modules(tensors, CHECKPOINT_PREFIXES["mfnet.blocks"]),
        attention_blocks=count_indexed_modules(tensors, CHECKPOINT_PREFIXES["afnet.blocks"]),
        disparity_width=get_tensor_shape(tensors, get_checkpoint_key("gspnet.first.weight"), 4)[0],
    )
    with torch.device("meta"):
        network = LFAMF(config)
    load_weights(network, tensors, get_checkpoint_key)
    return network
