"""LFAMF's training presets."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...training import FINETUNE_MINUTES, Phase, Preset, TrainingConfig
from ..reference import Config
from .initialization import NARROW_CONFIG, create_network, create_starter_network, widen_network
from .objectives import DisparityObjective, FusionObjective, PaperObjective

MAX_DISPARITY = 4.3  # pixels per view; slightly above the 4 that the weights must support
MISCALIBRATED_FRACTION = 0.3


def describe_training(name: str, on_gpu: bool, views: int) -> TrainingConfig:
    paper_phase = Phase(
        objective=PaperObjective(),
        learning_rate=2e-4,
        batch_size=4,
        patch_sizes=(64,),
        epochs=70,
        optimizer="adam",
        decay_step_count=70 / 15,
    )
    # The small batches and patches on a CPU give noisy gradients, so its learning rate is lower.
    learning_rate = 3e-4 if on_gpu else 1e-4
    finetune_phase = _create_fusion_phase(on_gpu, learning_rate, train_disparity=on_gpu, minutes=FINETUNE_MINUTES)
    presets = {
        "finetune": Preset(
            phases=(finetune_phase,),
            create_network=partial(create_network, views),
            parent=(name, "starter"),
            mix_in_synthetic=True,
        ),
        "paper": Preset(phases=(paper_phase,), create_network=partial(create_network, views)),
        "starter": _create_narrow_starter_preset(views, on_gpu),
    }
    if on_gpu:
        presets["starter"] = replace(_create_gpu_starter_preset(views), first_version=presets["starter"])
    # BF16's 8 significand bits would quantize the warped views, which form the output image.
    return TrainingConfig(presets=presets, widen_network=widen_network, supports_bfloat16=False)


def _create_disparity_phase(**options: Any) -> Phase:
    return Phase(objective=DisparityObjective(), view_stride=3, max_disparity=MAX_DISPARITY, **options)


def _create_fusion_phase(on_gpu: bool, learning_rate: float, train_disparity: bool = False, **options: Any) -> Phase:
    crop_size, batch_size, patch_size = (48, 4, 80) if on_gpu else (16, 1, 48)
    objective = FusionObjective(crop_size, train_disparity)
    return Phase(
        objective=objective, learning_rate=learning_rate, batch_size=batch_size, patch_sizes=(patch_size,), **options
    )


def _create_gpu_starter_preset(view_count: int) -> Preset:
    """Return the preset that trains at the paper's size for 5 minutes. 8x8 starts with 7x7's disparity network."""
    options = {"max_disparity": MAX_DISPARITY, "miscalibrated_fraction": MISCALIBRATED_FRACTION, "widen_first": True}
    fusion_phase = partial(_create_fusion_phase, True, 3e-4, train_disparity=True, **options)
    preset = partial(Preset, create_network=partial(create_starter_network, Config(view_count)))
    if view_count == 8:
        return preset(phases=(fusion_phase(minutes=5),), parent=("lfamf_7x7", "starter"))
    disparity_phase = _create_disparity_phase(learning_rate=1e-3, batch_size=16, patch_sizes=(96,), minutes=2)
    return preset(phases=(disparity_phase, fusion_phase(minutes=3)))


def _create_narrow_starter_preset(view_count: int, on_gpu: bool) -> Preset:
    """Return a preset that trains the disparity network, then a narrow MFNet and AFNet, then those at full size."""
    fusion_phase = partial(_create_fusion_phase, on_gpu, max_disparity=MAX_DISPARITY)
    if on_gpu:
        disparity_phases = [_create_disparity_phase(learning_rate=1e-3, batch_size=16, patch_sizes=(96,), steps=8000)]
        fusion_phases = [fusion_phase(learning_rate=2e-4, steps=6000, widen_first=True)]
    else:
        disparity_phases = [
            _create_disparity_phase(learning_rate=7e-4, batch_size=2, patch_sizes=(56,), steps=14000),
            _create_disparity_phase(learning_rate=3e-4, batch_size=2, patch_sizes=(56,), steps=3600),
        ]
        step_counts = (500, 1700) if view_count == 7 else (400, 1200)
        fusion_phases = [fusion_phase(learning_rate=1e-4, steps=steps) for steps in step_counts]
        fusion_phases.append(fusion_phase(learning_rate=1e-5, steps=30, widen_first=True))
    preset = partial(Preset, create_network=partial(create_starter_network, replace(NARROW_CONFIG, views=view_count)))
    if view_count == 7:
        return preset(phases=(*disparity_phases, *fusion_phases))
    return preset(phases=tuple(fusion_phases), parent=("lfamf_7x7", "starter"))
