"""L2FMamba's training presets."""

from dataclasses import replace
from functools import partial

from ...training import FINETUNE_MINUTES, Phase, Preset, TrainingConfig
from ..reference import Config
from .initialization import SMALL_CONFIG, create_network, create_starter_network, widen_network
from .objectives import L2FMambaObjective, LogRmseObjective

MISCALIBRATED_FRACTION = 0.4


def describe_training(name: str, on_gpu: bool, scale: int) -> TrainingConfig:
    paper_phase = Phase(
        objective=L2FMambaObjective(drop_path_rate=0.1, use_rmse=False),
        learning_rate=2.5e-4,
        batch_size=4,
        patch_sizes=(32,),
        epochs=180,
        optimizer="adam",
        decay_step_count=180 / 30,
    )
    # The small batches on a CPU give noisy gradients, so its learning rate is lower. The other settings match the
    # starter weights' last phase: smaller patches, or L1, would first undo that phase's gain.
    learning_rate, batch_size, patch_size = (3e-4, 4, 32) if on_gpu else (1e-4, 1, 20)
    finetune_phase = Phase(
        objective=L2FMambaObjective(use_l1=False),
        learning_rate=learning_rate,
        batch_size=batch_size,
        patch_sizes=(patch_size,),
        minutes=FINETUNE_MINUTES,
        miscalibrated_fraction=MISCALIBRATED_FRACTION,
        use_augmentation=True,
    )
    small_phases, last_phase = _create_gpu_phases(scale) if on_gpu else _create_cpu_phases(scale)
    parent = None if scale == 4 else ("l2fmamba_x4", "small")
    full_size_preset = partial(Preset, create_network=partial(create_network, scale))
    create_small_network = partial(create_starter_network, replace(SMALL_CONFIG, scale=scale))
    small_preset = partial(Preset, create_network=create_small_network, parent=parent)
    presets = {
        "finetune": full_size_preset(phases=(finetune_phase,), parent=(name, "starter"), mix_in_synthetic=True),
        "paper": full_size_preset(phases=(paper_phase,)),
        "small": small_preset(phases=small_phases),
        "starter": small_preset(phases=(*small_phases, last_phase)),
    }
    if on_gpu:
        presets["starter"] = replace(_create_gpu_starter_preset(scale), first_version=presets["starter"])
    return TrainingConfig(presets=presets, widen_network=widen_network, supports_bfloat16=True)


def _create_gpu_starter_preset(scale: int) -> Preset:
    """Return the preset that trains at the paper's size throughout: 4x for 10 minutes, or 2x from that for 3."""
    phase = partial(Phase, batch_size=8, widen_first=True)
    main_phase = partial(
        phase, objective=LogRmseObjective(), patch_sizes=(16, 24, 32), miscalibrated_fraction=MISCALIBRATED_FRACTION
    )
    preset = partial(Preset, create_network=partial(create_starter_network, Config(scale=scale)))
    if scale == 2:
        return preset(phases=(main_phase(learning_rate=6e-4, minutes=3),), parent=("l2fmamba_x4", "starter"))
    objective = L2FMambaObjective(disparity_weight=0.2)
    disparity_phase = phase(objective=objective, learning_rate=1.5e-3, patch_sizes=(16,), minutes=1)
    return preset(phases=(disparity_phase, main_phase(learning_rate=1.2e-3, minutes=9)))


def _create_cpu_phases(scale: int) -> tuple[tuple[Phase, ...], Phase]:
    """Return the small network's phases, and the final phase at the paper's size."""
    phase = partial(Phase, objective=L2FMambaObjective(), batch_size=1)
    if scale == 2:  # it starts from the 4x network, which has already learned disparity
        last_phase = phase(learning_rate=2e-5, patch_sizes=(12,), steps=100, widen_first=True)
        return (phase(learning_rate=6e-4, patch_sizes=(10, 12), steps=3400),), last_phase
    # The last phases are closer to deployment: patches near the tile size, and imperfectly rectified cameras.
    deployment_phase = partial(phase, patch_sizes=(20, 28), miscalibrated_fraction=MISCALIBRATED_FRACTION)
    l1_objective, rmse_objective = partial(L2FMambaObjective, use_rmse=False), L2FMambaObjective(use_l1=False)
    return (
        phase(objective=l1_objective(disparity_weight=0.2), learning_rate=2e-3, patch_sizes=(10,), steps=1500),
        phase(objective=l1_objective(disparity_weight=0.03), learning_rate=2e-3, patch_sizes=(10,), steps=6500),
        phase(objective=l1_objective(disparity_weight=0.004), learning_rate=1.5e-3, patch_sizes=(12,), steps=14000),
        phase(learning_rate=1e-3, patch_sizes=(10, 14), steps=12000),
        phase(learning_rate=6e-4, patch_sizes=(12, 16), steps=11000),
        deployment_phase(learning_rate=3e-4, steps=1800),
        deployment_phase(objective=rmse_objective, learning_rate=1.2e-4, steps=800),
    ), deployment_phase(objective=rmse_objective, learning_rate=5e-6, steps=20, widen_first=True)


def _create_gpu_phases(scale: int) -> tuple[tuple[Phase, ...], Phase]:
    phase, objective = partial(Phase, batch_size=8), L2FMambaObjective
    small_phases = (
        phase(objective=objective(disparity_weight=0.2), learning_rate=2e-3, patch_sizes=(16,), steps=1000),
        phase(objective=objective(disparity_weight=0.004), learning_rate=1.5e-3, patch_sizes=(16, 24), steps=3000),
    )
    last_phase = phase(
        objective=objective(), learning_rate=7e-4, patch_sizes=(16, 24, 32), steps=8000, widen_first=True
    )
    return small_phases[1:] if scale == 2 else small_phases, last_phase
