"""Timing of a plan with NVIDIA's trtexec, which is not included in TensorRT's pip wheels."""

import json
import logging
import math
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np

from runtime.backends.base import Latency
from runtime.backends.tensorrt import NATIVE_PLUGINS, PLUGIN_LIBRARY_FILE
from runtime.errors import BackendError
from runtime.manifest import BuildConfig

log = logging.getLogger("lftrt")

SYSTEM_INSTALL_DIRECTORY = "/usr/src/tensorrt/bin"  # used by NVIDIA's Debian packages and JetPack; not on PATH
TIMES_FILE = "trtexec_times.json"
NO_GRAPH_TIMES_FILE = "trtexec_times_no_graph.json"
LAYERS_FILE = "trtexec_layers.json"
EXPORT_FILES = TIMES_FILE, NO_GRAPH_TIMES_FILE, LAYERS_FILE
# After printing this, trtexec continues without a CUDA graph, and exits with status 0.
CAPTURE_FAILURE_MESSAGE = "CUDA graph capture on the stream has failed"


def find_executable(config: BuildConfig) -> tuple[str, str | None]:
    """Return the trtexec executable, and the reason why it cannot load a plan built for `config`, or None."""
    executable = shutil.which("trtexec", path=os.pathsep.join([*os.get_exec_path(), SYSTEM_INSTALL_DIRECTORY]))
    if executable is None:
        return "trtexec", "trtexec is not installed"
    major, minor, patch = _parse_tensorrt_version(config)
    expected_version = f"{major}{minor:02}{patch:02}"
    help_text = subprocess.run([executable, "--help"], capture_output=True, text=True, errors="replace").stdout
    if (banner := re.search(r"TensorRT v(\d+)", help_text)) and banner[1] != expected_version:
        return "trtexec", f"{executable} is TensorRT v{banner[1]}, and the plan needs v{expected_version}"
    return os.path.abspath(executable), None  # noqa: PTH100 - resolving a symlink could change argv[0]


def build_commands(
    executable: str, plan_file: Path, config: BuildConfig, duration_seconds: float, gpu_index: int
) -> list[list[str]]:
    """Return two commands that time `plan_file`: with a CUDA graph, then without.

    The flags are the defaults of TensorRT 11, which still accepts them.
    """
    common = [executable, f"--loadEngine={plan_file.resolve()}", f"--device={gpu_index}"]
    common += [f"--duration={math.ceil(duration_seconds)}", "--noDataTransfers", "--useSpinWait"]
    if config.plugins == NATIVE_PLUGINS:
        common.append(f"--staticPlugins={plan_file.with_name(PLUGIN_LIBRARY_FILE).resolve()}")
    # Layers are also profiled inside the CUDA graph; otherwise their times would include each plugin's enqueue.
    graph_flags = ["--useCudaGraph", f"--exportTimes={TIMES_FILE}"]
    graph_flags += ["--separateProfileRun", f"--exportProfile={LAYERS_FILE}"]
    # TensorRT 10 uses no CUDA graph by default, and rejects this flag.
    no_graph_flags = ["--noCudaGraph"] if _parse_tensorrt_version(config)[0] >= 11 else []
    return [common + graph_flags, [*common, *no_graph_flags, f"--exportTimes={NO_GRAPH_TIMES_FILE}"]]


def run_commands(commands: list[list[str]], output_directory: Path) -> tuple[Latency, Latency, dict[str, float]]:
    """Run both `commands`, leaving their exports in `output_directory`.

    Return the latency with a CUDA graph, the latency without one, and each layer's time in milliseconds.
    """
    hint = "add --no-trtexec to use TensorRT's own profiler"
    for command in commands:
        log.info("Running %s", shlex.join(command))
        completed = subprocess.run(
            command, cwd=output_directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
        if completed.returncode or CAPTURE_FAILURE_MESSAGE in completed.stdout:
            lines = completed.stdout.splitlines()
            errors = [line for line in lines if "[E]" in line or CAPTURE_FAILURE_MESSAGE in line] or lines[-1:]
            raise BackendError(f"trtexec failed ({'; '.join(errors[:3])}); {hint}")
    try:
        graph_runs, no_graph_runs, layers = (
            json.loads((output_directory / name).read_bytes()) for name in EXPORT_FILES
        )
        with_graph, without_graph = (
            Latency.from_samples(np.array([run["computeMs"] for run in runs])) for runs in (graph_runs, no_graph_runs)
        )
        return with_graph, without_graph, {layer["name"]: layer["medianMs"] for layer in layers if "name" in layer}
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise BackendError(f"trtexec's exports cannot be read ({error!r}); {hint}") from error


def _parse_tensorrt_version(config: BuildConfig) -> list[int]:
    return [int(part) for part in config.versions[config.library].split(".")[:3]]
