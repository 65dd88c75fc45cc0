"""Runs `lftrt train`: resolves its options, loads the data, trains, and writes the checkpoint."""

import hashlib
import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic

import safetensors.torch
import torch

from export.models import find_model
from export.models.model import Model
from export.models.network import Network
from export.models.training import Phase, Preset, TrainingConfig
from runtime import BackendError, InputError, LftrtError
from runtime.geometry import Geometry
from runtime.io.atomic_write import FileMarker, OutputWriter

from ..inputs import ReadOptions, find_scenes
from .data import MIN_PATCH_SIZE, PatchSampler, load_scenes, split_scenes
from .synthetic import SyntheticSceneGenerator
from .trainer import Trainer, TrainingState, serialize_options
from .validation import ValidationSet

log = logging.getLogger("lftrt")

REJECTED_MARKER = FileMarker("rejected checkpoint")
MIN_SCENES_WITHOUT_SYNTHETIC = 8
PRESET_VERSION_KEY = "preset version"  # in the fingerprint of a run whose preset has a `first_version`


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """The user's options. None selects the preset's value."""

    model_name: str
    output_path: Path
    overwrite: bool = False
    preset_name: str = "finetune"
    weights_path: Path | None = None
    weights_key: str | None = None
    training_paths: list[Path] = field(default_factory=list)
    validation_paths: list[Path] = field(default_factory=list)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    synthetic_fraction: float | None = None
    texture_directory: Path | None = None
    minutes: float | None = None
    steps: int | None = None
    pause_after_minutes: float = math.inf
    learning_rate: float | None = None
    batch_size: int | None = None
    patch_size: int | None = None
    precision: str | None = None
    seed: int = 1

    @property
    def state_path(self) -> Path:
        return self.output_path.with_name(f"{self.output_path.name}.resume")

    @property
    def rejected_path(self) -> Path:
        return self.output_path.with_name(f"{self.output_path.name}.rejected")


@dataclass(frozen=True)
class ValidationPsnrs:
    baseline: float
    initial: float
    best: float


def run_training(job: TrainingJob) -> ValidationPsnrs | None:
    """Train, and write the checkpoint of `job`. Return None after a pause, from which the same `job` resumes."""
    pause_deadline = monotonic() + 60 * job.pause_after_minutes
    model = find_model(job.model_name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    writer = _create_output_writer(job)
    if model.training is None:
        raise InputError(f"{model.name} has no training configuration; train it with its own code")
    config = model.training(device == "cuda")
    preset = _resolve_preset(job, model, config)
    torch.manual_seed(job.seed)
    network = _create_initial_network(job, model, preset)
    sampler, validation_set = _load_data(job, model, preset, network.geometry, device)
    phases = tuple(_fit_phase_to_data(phase, model, sampler) for phase in preset.phases)
    trainer = Trainer(
        model=model,
        config=config,
        sampler=sampler,
        validation_set=validation_set,
        precision=job.precision or _select_fastest_precision(config, device),
        seed=job.seed,
        state_path=job.state_path,
        pause_deadline=pause_deadline,
    )
    log.info("Training in %s on %s", trainer.precision, torch.cuda.get_device_name() if device == "cuda" else "the CPU")

    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            state = _load_or_create_state(job, trainer, replace(preset, phases=phases), network)
            baseline_psnr = validation_set.compute_baseline_psnr()
            log.info("Validation: baseline %.3f dB, initial weights %.3f dB", baseline_psnr, state.initial_psnr)
            if not trainer.train(phases, state):
                return None
    except torch.OutOfMemoryError as error:
        raise BackendError(f"out of GPU memory; delete {job.state_path}, and lower --batch or --patch") from error
    _write_checkpoint(job, state, writer)
    return ValidationPsnrs(baseline=baseline_psnr, initial=state.initial_psnr, best=state.best_psnr)


def _create_output_writer(job: TrainingJob) -> OutputWriter:
    """Check the output paths of `job`. Even lftrt's own checkpoint needs --overwrite, since it may have taken days."""
    if job.output_path.is_dir():
        raise InputError(f"--output must be a checkpoint file, but {job.output_path} is a directory")
    inputs = find_scenes(job.training_paths + job.validation_paths) + ([job.weights_path] if job.weights_path else [])
    writer = OutputWriter(inputs, overwrite=job.overwrite)
    writer.check_file(job.output_path)
    writer.check_file(job.rejected_path, REJECTED_MARKER.is_in)
    writer.check_file(job.state_path, lambda path: True)  # `TrainingState.load` validates it
    return writer


def _resolve_preset(job: TrainingJob, model: Model, config: TrainingConfig) -> Preset:
    """Return the preset that `job` names, with the options of `job` applied."""
    if job.preset_name not in config.presets:
        raise InputError(f"{model.name} has no preset '{job.preset_name}'; choose one of {', '.join(config.presets)}")

    def apply_options(phase: Phase) -> Phase:
        return replace(
            phase,
            learning_rate=job.learning_rate or phase.learning_rate,
            batch_size=job.batch_size or phase.batch_size,
            patch_sizes=(job.patch_size,) if job.patch_size else phase.patch_sizes,
        )

    preset = config.presets[job.preset_name]
    is_resumed = job.state_path.exists()
    if is_resumed and PRESET_VERSION_KEY not in TrainingState.load(job.state_path, {}).fingerprint:
        preset = preset.first_version or preset
    preset = preset.rescale_schedule(job.steps, job.minutes).map_phases(apply_options)
    for phase in preset.phases:
        if any(size < MIN_PATCH_SIZE or size % model.tile_multiple for size in phase.patch_sizes):
            raise InputError(
                f"--patch must be at least {MIN_PATCH_SIZE} and divisible by {model.tile_multiple}, "
                f"got {job.patch_size}"
            )
        if (pixel_count := phase.batch_size * max(phase.patch_sizes) ** 2) > model.max_pixels:
            raise InputError(
                f"--batch times --patch squared must be at most {model.max_pixels} for {model.name}, got {pixel_count}"
            )
    return preset


def _create_initial_network(job: TrainingJob, model: Model, preset: Preset) -> Network:
    """Create the network to train. If `preset` has a parent model, `job.weights_path` is a checkpoint of the parent."""
    if preset.parent:
        parent_name, weights_name = preset.parent
        parent = find_model(parent_name)
        weights_path = job.weights_path or parent.shipped_weights[weights_name]
        return preset.create_network(parent.load(weights_path, job.weights_key)[0])
    if job.weights_key and not job.weights_path:
        raise InputError("--weights-key selects weights in a checkpoint; pass one with --weights")
    return preset.create_network(model.load(job.weights_path, job.weights_key)[0] if job.weights_path else None)


def _select_fastest_precision(config: TrainingConfig, device: str) -> str:
    if device == "cuda":
        return "fp16"  # as in the engines
    return "bf16" if config.supports_bfloat16 and torch.cpu._is_avx512_bf16_supported() else "fp32"


def _load_data(
    job: TrainingJob, model: Model, preset: Preset, geometry: Geometry, device: str
) -> tuple[PatchSampler, ValidationSet]:
    fraction = job.synthetic_fraction
    if fraction is not None and (not 0 <= fraction <= 1 or (fraction < 1 and not job.training_paths)):
        raise InputError(f"--rendered must be a fraction from 0 to 1, and 1 without --data; got {fraction:g}")
    scenes = load_scenes(job.training_paths, geometry, job.read_options)
    if fraction is None and preset.mix_in_synthetic and 0 < len(scenes) < MIN_SCENES_WITHOUT_SYNTHETIC:
        fraction = 0.5
        log.info("Half of the patches are synthetic, since so few scenes alone would overfit; --rendered changes that")
    elif fraction is None:
        fraction = float(not scenes)
    if job.validation_paths:
        held_out, description = load_scenes(job.validation_paths, geometry, job.read_options), "the scenes of --valid"
    elif scenes:
        scenes, held_out, description = split_scenes(scenes)
    else:
        held_out, description = [], "synthetic scenes"
    log.info("Validating on %s", description)
    crop_count, crop_size = (16, model.tile) if device == "cuda" else (4, model.tile // 2)
    if job.texture_directory and not fraction:
        raise InputError("--textures applies to synthetic patches, but their fraction is 0; set --rendered above 0")
    generator = SyntheticSceneGenerator(job.seed, device, job.texture_directory) if fraction else None
    sampler = PatchSampler(geometry, scenes, generator, fraction, device)
    return sampler, ValidationSet.from_scenes(model, geometry, held_out, crop_count, crop_size)


def _fit_phase_to_data(phase: Phase, model: Model, sampler: PatchSampler) -> Phase:
    """Shrink the patches of `phase` to fit the smallest scene, and convert its epochs to steps."""
    input_sizes = (min(scene.shape[2:]) // sampler.geometry.scale for scene in sampler.scenes)
    size_limit = min(input_sizes, default=max(phase.patch_sizes))
    if size_limit < max(phase.patch_sizes):
        phase = replace(phase, patch_sizes=(size_limit - size_limit % model.tile_multiple,))
        log.info("The smallest scene limits the patch size to %d input pixels", *phase.patch_sizes)
    if phase.epochs is None:
        return phase
    patch_count = sampler.count_epoch_patches(max(phase.patch_sizes))
    return replace(phase, steps=phase.epochs * math.ceil(patch_count / phase.batch_size), epochs=None)


def _load_or_create_state(job: TrainingJob, trainer: Trainer, preset: Preset, network: Network) -> TrainingState:
    phases = preset.phases
    weights = trainer.copy_weights(network)
    fingerprint = {  # these keys are stored in `.resume` files
        "starting weights": hashlib.sha256(safetensors.torch.save(weights)).hexdigest(),
        "data": trainer.sampler.sha256,
        "validation data": trainer.validation_set.sha256,
        "options": serialize_options(phases, trainer.precision, job.seed),
    } | ({PRESET_VERSION_KEY: "2"} if preset.first_version else {})
    if job.state_path.exists():
        state = TrainingState.load(job.state_path, fingerprint)
        log.info("Resuming from %s, after step %d of phase %d", job.state_path, state.step, state.phase_index + 1)
        return state
    psnr = trainer.validation_set.compute_psnr(phases[-1].objective.create_module(network).to(trainer.sampler.device))
    state = TrainingState(fingerprint, latest_weights=weights, best_weights=weights, initial_psnr=psnr, best_psnr=psnr)
    state.save(job.state_path)  # fails early if the output directory is not writable
    return state


def _write_checkpoint(job: TrainingJob, state: TrainingState, writer: OutputWriter) -> None:
    if state.best_psnr > state.initial_psnr:
        with writer.stage_output(job.output_path) as staging_path:
            staging_path.write_bytes(safetensors.torch.save(state.best_weights))
        job.state_path.unlink(missing_ok=True)
        return
    with writer.stage_output(job.rejected_path, REJECTED_MARKER.is_in) as staging_path:
        staging_path.write_bytes(safetensors.torch.save(state.latest_weights, {"note": REJECTED_MARKER.text}))
    job.state_path.unlink(missing_ok=True)
    raise LftrtError(
        f"validation PSNR never exceeded the initial weights' {state.initial_psnr:.3f} dB, so the last weights were "
        f"only saved as {job.rejected_path}; use more scenes, more time or a lower --rate"
    )
