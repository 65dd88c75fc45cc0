"""LFAMF: angular super-resolution from the four corner views to 7x7 or 8x8."""

from functools import partial
from pathlib import Path

from ..model import Model
from .checkpoint import get_checkpoint_key, load_network
from .fused import FusedLFAMF
from .random_weights import create_test_network
from .training import describe_training


def create_model(name: str, views: int) -> Model:
    return Model(
        name,
        shipped_weights={"starter": Path(__file__).with_name(f"{name}.safetensors")},
        from_tensors=partial(load_network, views=views),
        get_checkpoint_key=get_checkpoint_key,
        checkpoint_keys=(get_checkpoint_key("mfnet.first.weight"),),
        fuse=FusedLFAMF,
        create_test_network=create_test_network,
        training=partial(describe_training, name, views=views),
        tile=128,
        overlap=16,
        margin=8,
        calibration_patch_size=48,
        max_pixels=512 * 512,
        tile_multiple=4,
    )
