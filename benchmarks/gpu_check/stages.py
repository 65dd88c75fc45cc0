"""The checks in order of importance, with their timeouts."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .check import Check

MODELS = ("l2fmamba_x4", "lfamf_7x7")


@dataclass(frozen=True)
class Stage:
    """Checks that run concurrently. Only compilations share a stage, so a timed check has exclusive use of the GPU."""

    timeout_seconds: int  # for an H100; unused time carries over to the next stage
    checks: list[Check]


def list_default_stages(extra_stages: Sequence[Stage] = ()) -> list[Stage]:
    """Return the stages, with `extra_stages` before the builds. Without TensorRT, the timeouts total under 10 min."""
    stages = [Stage(10, [Check("machine", ".system_info.print_system_info")])]
    stages += create_model_stages(50, "kernels", ".networks.check_kernels")
    stages += [Stage(60, [Check("selective scan plugins", ".selective_scan.check_plugins")])]
    stages += [Stage(60, [Check("selective scan in PyTorch", ".selective_scan.check_function")])]
    stages += [Stage(30, [Check("streams", ".streams.check_streams")]), *extra_stages]

    builds = [Check(f"torch build, {model}", ".networks.check_build", (model, "torch")) for model in MODELS]
    builds += [Check(f"baseline compilation, {model}", ".networks.compile_baselines", (model,)) for model in MODELS]
    stages += [Stage(180, builds)]
    stages += create_model_stages(45, "torch engine", ".networks.check_engine", "torch")
    stages += create_model_stages(30, "training", ".networks.check_training")

    # TensorRT times its tactics during a build, so each build has its own stage.
    has_tensorrt = importlib.util.find_spec("tensorrt") is not None
    stages += create_model_stages(600 if has_tensorrt else 1, "TensorRT build", ".networks.check_build", "tensorrt")
    stages += create_model_stages(90 if has_tensorrt else 1, "TensorRT engine", ".networks.check_engine", "tensorrt")
    return stages


def list_frame_stages() -> list[Stage]:
    """Return the stages for engines fitted to the papers' frames, whose parity checks take minutes of CPU time."""
    stages = []
    for backend in ("torch", "tensorrt"):
        stages += create_model_stages(900, f"frame build on {backend}", ".networks.check_build", backend, "frame")
        stages += create_model_stages(600, f"frame engine on {backend}", ".networks.check_engine", backend, "frame")
    return stages


def filter_stages(stages: list[Stage], substring: str) -> list[Stage]:
    """Keep the first of `stages`, which describes the machine, and the checks whose name contains `substring`."""
    first, *others = stages
    filtered = [replace(stage, checks=[check for check in stage.checks if substring in check.name]) for stage in others]
    return [first, *(stage for stage in filtered if stage.checks)]


def create_model_stages(timeout_seconds: int, name: str, function: str, *arguments: str) -> list[Stage]:
    """Return one stage per model, which calls `function` with the model's name and `arguments`."""
    return [Stage(timeout_seconds, [Check(f"{name}, {model}", function, (model, *arguments))]) for model in MODELS]
