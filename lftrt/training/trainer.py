"""The training loop, and the saved state from which an interrupted run resumes exactly."""

import io
import logging
import math
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from export.models.model import Model
from export.models.network import Network
from export.models.training import PRECISIONS, Phase, TrainingConfig
from export.models.training_module import TrainingBatch, TrainingModule
from runtime import InputError, LftrtError
from runtime.io.atomic_write import OutputWriter

from .data import PatchSampler
from .optimizer import MuonWithAdam
from .validation import ValidationSet

log = logging.getLogger("lftrt")

SAVE_INTERVAL_SECONDS = 20
MIN_VALIDATION_COUNT, MAX_VALIDATION_INTERVAL_STEPS = 5, 5000  # per phase
MAX_CONSECUTIVE_NONFINITE_STEPS = 20
LOSS_READBACK_INTERVAL_STEPS = 25  # reading a loss waits for the GPU, which then idles until the next launch
LR_FACTORS = 1, 0.25  # of the two parameter groups: the default one, and `get_low_lr_parameters`

# The `.resume` format is release 0.4.0's. These map names in the code to their stored spelling, where that differs.
STORED_STATE_KEYS = {
    "fingerprint": "run",
    "latest_weights": "state_dict",  # which makes the file a checkpoint that `lftrt engine` accepts
    "best_weights": "best",
    "initial_psnr": "start_psnr",
    "phase_index": "phase",
    "elapsed_seconds": "seconds",
    "validation_count": "validations",
    "optimizer_state": "descent",
    "rng_state": "random",
}
STORED_PHASE_NAMES = {
    "learning_rate": "rate",
    "batch_size": "batch",
    "patch_sizes": "patches",
    "optimizer": "optimiser",
    "decay_step_count": "halvings",
    "miscalibrated_fraction": "miscalibrated_share",
    "use_augmentation": "varies_scenes",
    "widen_first": "grows",
    "L2FMambaObjective": "Objective",
    "use_l1": "absolute_error",
    "use_rmse": "squared_error",
    "drop_path_rate": "drop_path",
    "crop_size": "crop",
    "train_disparity": "trains_disparity",
}


def serialize_options(phases: tuple[Phase, ...], precision: str, seed: int) -> str:
    """Return the text that identifies `phases`, `precision` and `seed` in a `.resume` file."""
    return re.sub(r"\w+", lambda name: STORED_PHASE_NAMES.get(name[0], name[0]), repr((phases, precision, seed)))


@dataclass
class TrainingState:
    fingerprint: dict[str, str]  # everything that determines the result
    latest_weights: dict[str, Tensor]  # in the authors' checkpoint layout
    best_weights: dict[str, Tensor]
    initial_psnr: float
    best_psnr: float
    phase_index: int = 0
    step: int = 0  # this and the next three fields refer to the current phase
    elapsed_seconds: float = 0.0
    validation_count: int = 0
    optimizer_state: dict[str, Any] = field(default_factory=dict)
    rng_state: Tensor = field(default_factory=torch.get_rng_state)

    def get_progress(self, phase: Phase) -> float:
        """Return the completed fraction of the current `phase`."""
        return min(1, self.elapsed_seconds / (60 * phase.minutes) if phase.minutes else self.step / (phase.steps or 1))

    def start_next_phase(self) -> None:
        self.phase_index += 1
        self.step = self.validation_count = 0
        self.elapsed_seconds = 0.0

    def save(self, path: Path) -> None:
        """Write `path` atomically. An existing file is replaced, since `load` has verified that it is this run's."""
        with OutputWriter(overwrite=True).stage_output(path) as staging_path, staging_path.open("wb") as file:
            torch.save({STORED_STATE_KEYS.get(name, name): value for name, value in vars(self).items()}, file)

    @classmethod
    def load(cls, path: Path, fingerprint: dict[str, str]) -> "TrainingState":
        """Read `path`, and raise InputError unless it belongs to the run with `fingerprint`."""
        hint = "delete it to restart, or choose another --output"
        field_names = {key: name for name, key in STORED_STATE_KEYS.items()}
        try:
            stored = torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True)
            state = cls(**{field_names.get(key, key): value for key, value in stored.items()})
        except Exception as error:  # each stage of the loader raises its own error types
            raise InputError(f"{path} is not a resumable training state; {hint}") from error
        if changed := [key for key in fingerprint if state.fingerprint.get(key) != fingerprint[key]]:
            raise InputError(
                f"{path} is an unfinished run that differs in its {changed[0]}; repeat its command, or {hint}"
            )
        return state


class PhaseOptimizer:
    """The training module, optimizer and gradient scaler of one phase."""

    def __init__(self, network: Network, phase: Phase, device: str, precision: str) -> None:
        self.phase, self._device = phase, device
        self._dtype = getattr(torch, PRECISIONS[precision])
        self.module: TrainingModule = phase.objective.create_module(network).to(device)
        for weight in self.module.parameters():
            if weight.ndim > 3:  # channels-last weights give channels-last activations, which is faster on every device
                weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
        low_lr_weights = set(self.module.get_low_lr_parameters())
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in weights if weight not in low_lr_weights]},
            {"params": [weight for weight in weights if weight in low_lr_weights]},
        ]
        create_optimizer = MuonWithAdam if phase.optimizer == "muon" else partial(torch.optim.Adam, fused=True)
        self._optimizer: Any = create_optimizer(groups, phase.learning_rate)
        self._scaler = torch.GradScaler(device, enabled=precision == "fp16")

    def step(self, batch: TrainingBatch, progress: float) -> Tensor:
        """Return the loss on `batch`, and update the weights if the gradients are finite.

        Nothing here waits for the device: a fused optimizer reads its `found_inf` flag there.
        """
        for group, factor in zip(self._optimizer.param_groups, LR_FACTORS, strict=True):
            group["lr"] = self.phase.get_learning_rate(progress) * factor
        with torch.autocast(self._device, self._dtype, enabled=self._dtype != torch.float32):
            loss = self.module.train().compute_loss(batch, progress)
        self._optimizer.zero_grad()
        self._scaler.scale(loss * (1 + 0 * loss.detach())).backward()  # L1 alone has a finite gradient at NaN
        if not self._scaler.is_enabled():
            gradients = [weight.grad for weight in self.module.parameters() if weight.grad is not None]
            self._optimizer.found_inf = (~torch.nn.utils.get_total_norm(gradients).isfinite()).float()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.detach().float()

    def state_dict(self) -> dict[str, dict]:
        return {key: component.state_dict() for key, component in self._components_by_stored_key.items()}

    def load_state_dict(self, state_dict: dict[str, dict]) -> None:
        for group in state_dict["optimiser"]["param_groups"]:
            group.update(fused=True, foreach=None)  # releases up to 0.5.0 stored the state of an unfused Adam
        for key, component in self._components_by_stored_key.items():
            component.load_state_dict(state_dict[key])

    @property
    def _components_by_stored_key(self) -> dict[str, TrainingModule | torch.optim.Optimizer | torch.GradScaler]:
        return {"learner": self.module, "optimiser": self._optimizer, "scaler": self._scaler}


class LossHistory:
    """The losses since the last validation. They stay on the device until `read_pending` is called."""

    def __init__(self) -> None:
        self.pending: list[Tensor] = []
        self.values: list[float] = []
        self.nonfinite_count = 0  # of the latest steps, consecutively

    def read_pending(self) -> None:
        for loss in torch.stack(self.pending).tolist():
            self.values.append(loss)
            self.nonfinite_count = 0 if math.isfinite(loss) else self.nonfinite_count + 1
        self.pending.clear()


@dataclass(frozen=True, kw_only=True)
class Trainer:
    model: Model
    config: TrainingConfig
    sampler: PatchSampler
    validation_set: ValidationSet
    precision: str
    seed: int
    state_path: Path
    pause_deadline: float = math.inf  # on the monotonic clock

    def train(self, phases: tuple[Phase, ...], state: TrainingState) -> bool:
        """Run `phases` from `state`, which receives the best weights. Return True if finished, or False if paused."""
        torch.set_rng_state(state.rng_state)
        while state.phase_index < len(phases):
            optimizer = self._create_optimizer(phases[state.phase_index], state)
            with logging_redirect_tqdm([log]):
                if not self._run_phase(optimizer, state, is_last=state.phase_index == len(phases) - 1):
                    return False
            state.latest_weights = self.copy_weights(optimizer.module.network)
            state.start_next_phase()
        return True

    def copy_weights(self, network: Network) -> dict[str, Tensor]:
        return {key: tensor.clone() for key, tensor in self.model.get_checkpoint_tensors(network).items()}

    def _create_optimizer(self, phase: Phase, state: TrainingState) -> PhaseOptimizer:
        network = self.model.from_tensors({key: tensor.clone() for key, tensor in state.latest_weights.items()})
        if phase.widen_first and not state.step:
            network = self.config.widen_network(network)
        optimizer = PhaseOptimizer(network, phase, self.sampler.device, self.precision)
        if state.step:
            optimizer.load_state_dict(state.optimizer_state)
            torch.set_rng_state(state.rng_state)
        return optimizer

    def _run_phase(self, optimizer: PhaseOptimizer, state: TrainingState, is_last: bool) -> bool:
        phase = optimizer.phase
        total_validations = max(MIN_VALIDATION_COUNT, (phase.steps or 0) // MAX_VALIDATION_INTERVAL_STEPS)
        last_save_time = monotonic()
        losses, step_seconds = LossHistory(), list[float]()  # since the last validation

        bar_format = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(total=1, initial=state.get_progress(phase), bar_format=bar_format, leave=False, disable=None) as bar:
            while state.get_progress(phase) < 1:
                start_time = monotonic()
                batch = self.sampler.sample_batch(phase, state.step, (self.seed, state.phase_index))
                losses.pending.append(optimizer.step(batch, state.get_progress(phase)))
                step_seconds.append(monotonic() - start_time)
                state.step += 1
                state.elapsed_seconds += step_seconds[-1]

                progress = state.get_progress(phase)
                is_validation_due = int(progress * total_validations) > state.validation_count
                if is_validation_due or len(losses.pending) == LOSS_READBACK_INTERVAL_STEPS:
                    losses.read_pending()
                    bar.set_postfix_str(f"step {state.step}, loss {np.mean(losses.values[-100:]):.5f}", refresh=False)
                bar.update(progress - bar.n)
                if losses.nonfinite_count >= MAX_CONSECUTIVE_NONFINITE_STEPS:
                    raise LftrtError(
                        f"training diverged: the loss was not finite for {losses.nonfinite_count} consecutive steps; "
                        f"delete {self.state_path}, and use a lower --rate or --precision fp32"
                    )

                if is_validation_due:
                    state.validation_count = int(progress * total_validations)
                    psnr = self.validation_set.compute_psnr(optimizer.module)
                    if is_last and psnr > state.best_psnr:
                        state.best_psnr, state.best_weights = psnr, self.copy_weights(optimizer.module.network)
                    summary = f"loss {np.mean(losses.values):.5f}, {np.median(step_seconds) * 1000:.0f} ms/step"
                    log.info("%3.0f%%, step %d: %s, validation %.3f dB", progress * 100, state.step, summary, psnr)
                    losses.values, step_seconds = [], []

                now = monotonic()
                if now >= min(last_save_time + SAVE_INTERVAL_SECONDS, self.pause_deadline):
                    self._save_state(optimizer, state)
                    last_save_time = now
                if now >= self.pause_deadline:
                    return False
        return True

    def _save_state(self, optimizer: PhaseOptimizer, state: TrainingState) -> None:
        state.latest_weights = self.copy_weights(optimizer.module.network)
        state.optimizer_state = optimizer.state_dict()
        state.rng_state = torch.get_rng_state()
        state.save(self.state_path)
