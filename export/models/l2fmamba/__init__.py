"""L2FMamba: 2x or 4x spatial super-resolution of 5x5 views."""

from functools import partial
from pathlib import Path

from ..model import Model
from .checkpoint import get_checkpoint_key, load_network
from .fused import FusedL2FMamba
from .random_weights import create_test_network
from .reference import L2FMamba
from .training import describe_training
from .training.scan import run_differentiable_scan


def create_model(name: str, scale: int) -> Model:
    return Model(
        name,
        shipped_weights={
            "starter": Path(__file__).with_name(f"{name}.safetensors"),
            "small": Path(__file__).with_name(f"{name}_small.safetensors"),
        },
        from_tensors=partial(load_network, scale=scale),
        get_checkpoint_key=get_checkpoint_key,
        checkpoint_keys=(get_checkpoint_key("first.weight"),),
        fuse=FusedL2FMamba,
        create_test_network=create_test_network,
        training=partial(describe_training, name, scale=scale),
        tile=32,
        overlap=6,
        calibration_patch_size=16,
        max_pixels=256 * 256,
        fast_cpu_forward=partial(L2FMamba.forward, scan=run_differentiable_scan),
    )
