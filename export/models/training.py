"""A model's training configuration. This module does not import PyTorch, so the CLI can list the presets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from .network import Network
    from .training_module import TrainingModule

PRESETS = ("finetune", "paper", "starter", "small")
PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}  # to PyTorch's dtype names
FINETUNE_MINUTES = 5
WARMUP_END, DECAY_START = 0.03, 0.35  # fractions of a phase


class Objective(Protocol):
    """The loss that a phase minimizes. It must be a frozen dataclass, since its `repr` is part of the phase's."""

    def create_module(self, network: "Network") -> "TrainingModule": ...


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One stage of a schedule, which lasts for `steps`, `epochs` or `minutes`, whichever is set.

    Its `repr` identifies a run in `.resume` files, through `serialize_options` in lftrt/training/trainer.py.
    """

    objective: Objective
    learning_rate: float
    batch_size: int
    patch_sizes: tuple[int, ...]  # in input pixels; the steps cycle through them
    steps: int | None = None
    epochs: int | None = None
    minutes: float | None = None
    optimizer: Literal["muon", "adam"] = "muon"
    decay_step_count: float | None = None  # halvings of the learning rate; None selects warmup, hold and linear decay
    max_disparity: float = 3.0  # of synthetic scenes, in pixels per view
    miscalibrated_fraction: float = 0.0  # of synthetic scenes, whose views are slightly displaced
    view_stride: int = 1  # between the views that the objective needs
    use_augmentation: bool = False  # of focus, contrast and brightness; patches are always flipped and transposed
    widen_first: bool = False  # widen the network to the paper's size before the first step

    def get_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress`, which runs from 0 to 1 over the phase."""
        if self.decay_step_count:
            return self.learning_rate * 0.5 ** int(progress * self.decay_step_count)
        warmup_factor = 0.1 + 0.9 * progress / WARMUP_END
        decay_factor = (1 - progress) / (1 - DECAY_START)
        return self.learning_rate * min(warmup_factor, 1, decay_factor)


@dataclass(frozen=True, kw_only=True)
class Preset:
    phases: tuple[Phase, ...]
    create_network: "Callable[[Network | None], Network]"  # receives the user's weights, else the parent's, else None
    parent: tuple[str, str] | None = None  # a model name, and the name of its shipped weights
    mix_in_synthetic: bool = False  # when the user has few scenes
    first_version: "Preset | None" = None  # the preset of this name up to release 0.5.0, whose runs resume with it

    def map_phases(self, transform: Callable[[Phase], Phase]) -> "Preset":
        return replace(self, phases=tuple(map(transform, self.phases)))

    def rescale_schedule(self, steps: int | None, minutes: float | None) -> "Preset":
        """Fit the schedule into `minutes` or `steps`. Timed phases keep their proportions in both.

        Other phases get equal parts of `minutes`, and parts of `steps` in proportion to their own.
        """
        if minutes:
            total = sum(phase.minutes or 1 for phase in self.phases)

            def scale_minutes(phase: Phase) -> Phase:
                return replace(phase, steps=None, epochs=None, minutes=minutes / (total / (phase.minutes or 1)))

            return self.map_phases(scale_minutes)
        if steps:
            factor = steps / sum(phase.steps or phase.minutes or 1 for phase in self.phases)

            def scale_steps(phase: Phase) -> Phase:
                step_count = max(1, round((phase.steps or phase.minutes or 1) * factor))
                return replace(phase, steps=step_count, epochs=None, minutes=None)

            return self.map_phases(scale_steps)
        return self


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Everything that the trainer needs from a model."""

    presets: dict[str, Preset]
    widen_network: "Callable[[Network], Network]"  # to the paper's size, preserving the function (Net2Net)
    supports_bfloat16: bool
