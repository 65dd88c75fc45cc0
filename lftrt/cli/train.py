"""The `lftrt train` command."""

import math
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from export.models.training import FINETUNE_MINUTES, PRECISIONS, PRESETS

from .arguments import add_model_argument, add_overwrite_option, add_read_options, get_read_options
from .build_arguments import add_weights_key_option


def add_arguments(parser: ArgumentParser) -> None:
    add_model_argument(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="default: checkpoints/MODEL.safetensors")
    add_overwrite_option(parser)
    add("--data", type=Path, nargs="+", default=[], metavar="PATH", help="light fields, or directories of them")
    add("--valid", type=Path, nargs="+", default=[], metavar="PATH", help="validation scenes (default: part of --data)")
    add(
        "--rendered",
        dest="synthetic_fraction",
        type=float,
        metavar="SHARE",
        help="the fraction of synthetic patches (default: 1, or 0.5 to 0 with --data)",
    )
    add("--textures", type=Path, metavar="DIRECTORY", help="photographs to add to the synthetic scenes' textures")
    add("--weights", type=Path, metavar="FILE", help="a checkpoint to start from, or small (default: the preset's)")
    add_weights_key_option(parser)
    add("--preset", choices=PRESETS, default="finetune", help=f"default: finetune, for {FINETUNE_MINUTES} minutes")
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument(
        "--minutes", type=_make_positive_parser(float), help="fit the preset's schedule into this time"
    )
    duration.add_argument("--steps", type=_make_positive_parser(int), help="or into this many steps")
    add(
        "--pause-after",
        type=_make_positive_parser(float),
        default=math.inf,
        metavar="MINUTES",
        help="save the run and stop",
    )
    add(
        "--rate", dest="learning_rate", type=_make_positive_parser(float), metavar="RATE", help="the peak learning rate"
    )
    add("--batch", type=_make_positive_parser(int), metavar="N", help="the batch size, in patches")
    add("--patch", type=_make_positive_parser(int), metavar="N", help="the patch size, in input pixels")
    add("--precision", choices=PRECISIONS, help="default: the fastest that is safe on this machine")
    add("--seed", type=_parse_seed, default=1)
    add_read_options(parser)


def main(arguments: Namespace) -> int:
    from ..training.job import TrainingJob, run_training

    job = TrainingJob(
        model_name=arguments.model,
        output_path=arguments.output or Path("checkpoints", f"{arguments.model}.safetensors"),
        overwrite=arguments.overwrite,
        preset_name=arguments.preset,
        weights_path=arguments.weights,
        weights_key=arguments.weights_key,
        training_paths=arguments.data,
        validation_paths=arguments.valid,
        read_options=get_read_options(arguments),
        synthetic_fraction=arguments.synthetic_fraction,
        texture_directory=arguments.textures,
        minutes=arguments.minutes,
        steps=arguments.steps,
        pause_after_minutes=arguments.pause_after,
        learning_rate=arguments.learning_rate,
        batch_size=arguments.batch,
        patch_size=arguments.patch,
        precision=arguments.precision,
        seed=arguments.seed,
    )
    if (psnrs := run_training(job)) is None:
        print(f"{job.state_path}: paused; repeat the command to resume")
        return 0
    gains = f"{psnrs.best - psnrs.initial:+.3f} vs. initial weights, {psnrs.best - psnrs.baseline:+.3f} vs. baseline"
    print(f"{job.output_path}: validation {psnrs.best:.3f} dB, {gains}")
    print("next:", shlex.join(["make", "engine", f"MODEL={job.model_name}", f"WEIGHTS={job.output_path}"]))
    return 0


def _parse_seed(text: str) -> int:
    return int(text) % 2**32


def _make_positive_parser(number_type: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:  # argparse prints this name in its error message
        if not 0 < (number := number_type(text)) < math.inf:
            raise ValueError(text)
        return number

    return positive_number
