"""Shell commands that check a bundle with Polygraphy and trtexec, independently of lftrt's code."""

import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from export import parity
from export.graph_files import NATIVE_GRAPH, STANDARD_GRAPH
from runtime.backends.tensorrt import NATIVE_PLUGINS, PLUGIN_LIBRARY_FILE
from runtime.manifest import BuildConfig, EngineSignature

from .config import INPUTS_FILE, MAIN_NETWORK, OUTPUTS_FILES, RAW_INPUT_FILE

TRTEXEC_DIRECTORY = "trtexec"  # in the bundle; its files belong to the user, not to a build


def format_onnx_check(bundle: Path, outputs: Iterable[str], precision: str) -> str:
    return _format_polygraphy_run(bundle, [STANDARD_GRAPH, "--onnxrt"], outputs, precision)


def format_plan_check(bundle: Path, signature: EngineSignature, config: BuildConfig) -> str:
    model_arguments = [signature.file, "--model-type", "engine", "--trt"]
    if config.plugins == NATIVE_PLUGINS:
        model_arguments += ["--plugins", f"./{PLUGIN_LIBRARY_FILE}"]
    return _format_polygraphy_run(bundle, model_arguments, signature.outputs, config.precision)


def format_trtexec_run(bundle: Path, signature: EngineSignature, config: BuildConfig) -> str:
    command = ["trtexec", f"--loadEngine={signature.file}", *_make_inference_flags(signature)]
    if config.plugins == NATIVE_PLUGINS:
        command.append(f"--staticPlugins=./{PLUGIN_LIBRARY_FILE}")
    return _format_subshell(bundle, command)


def format_trtexec_build(bundle: Path, signature: EngineSignature) -> str:
    """Return the command that compiles the plugin library, then builds and times a plan from the native graph."""
    library = f"{TRTEXEC_DIRECTORY}/{PLUGIN_LIBRARY_FILE}"
    build_flags = [f"--onnx={NATIVE_GRAPH}", f"--staticPlugins={library}", "--stronglyTyped", "--noTF32"]
    build_flags.append(f"--saveEngine={TRTEXEC_DIRECTORY}/engine.plan")
    compile_command = [find_executable("lftrt"), "plugin-library", "-o", library]
    return _format_subshell(bundle, compile_command, ["trtexec", *build_flags, *_make_inference_flags(signature)])


def find_executable(name: str) -> str:
    """Return `name` if it is on the PATH, or else its path in this environment, which `make` does not activate."""
    return name if shutil.which(name) else str(Path(sys.executable).with_name(name))


def _format_polygraphy_run(bundle: Path, model_arguments: list[str], outputs: Iterable[str], precision: str) -> str:
    """Return a command that fails if any of `outputs` exceeds the parity check's absolute tolerance for `precision`."""
    max_error = parity.PARITY_TOLERANCES[precision].max_error
    tolerances = [f"{name}:{max_error * parity.get_full_scale(name):.3g}" for name in outputs]
    command = [find_executable("polygraphy"), "run", *model_arguments]
    command += ["--load-inputs", INPUTS_FILE, "--load-outputs", OUTPUTS_FILES[MAIN_NETWORK]]
    return _format_subshell(bundle, [*command, "--rtol", "0", "--atol", *tolerances])


def _make_inference_flags(signature: EngineSignature) -> list[str]:
    inputs = ",".join(f"{name}:{RAW_INPUT_FILE.format(name=name)}" for name in signature.inputs)
    return [f"--loadInputs={inputs}", "--useCudaGraph"]


def _format_subshell(directory: Path, *commands: list[str]) -> str:
    """Join `commands` after a `cd` to `directory`, because trtexec cannot parse a path with a comma or a colon."""
    return f"({' && '.join(map(shlex.join, [['cd', str(directory)], *commands]))})"
