"""The backend registry, and bundle loading. A backend's module is imported only when a bundle needs it."""

import importlib
import logging
from collections.abc import Callable
from pathlib import Path

from ..environment import import_optional
from ..errors import BundleError, InputError
from ..gpu import Gpu, find_gpu
from ..manifest import MANIFEST_FILE, BuildConfig, EngineSignature, Manifest, format_rebuild_hint
from .base import Runner

log = logging.getLogger("lftrt")

# Each backend, fastest first, with the libraries that can run its engines. Backend NAME defines `BackendRunner` in
# NAME.py here, and `BackendBuilder` in `export/builders/NAME.py`.
BACKENDS = {
    "tensorrt": ("tensorrt", "tensorrt_rtx"),
    "torch": ("torch",),
    "onnxruntime": ("onnxruntime",),
}


def get_runner_class(backend: str) -> type[Runner]:
    return importlib.import_module(f".{backend}", __name__).BackendRunner


def open_runner(
    directory: Path, recipe: BuildConfig, graph: EngineSignature, gpu_index: int = 0, threads: int | None = None
) -> Runner:
    runner_class: Callable[..., Runner] = get_runner_class(recipe.backend)
    return runner_class(directory / graph.file, recipe, graph, gpu_index, threads)


def open_bundle(bundle: Path, manifest: Manifest, gpu_index: int = 0, threads: int | None = None) -> Runner:
    """Load the engine of `bundle`, after verifying its checksums and that it was built for this machine.

    `threads` is the thread count for CPU inference. The default is one per CPU in the process's affinity mask.
    """
    recipe = manifest.recipe
    if threads is not None and threads < 1:
        raise InputError(f"threads must be 1 or more, got {threads}")
    if gpu_index != 0 and recipe.gpu is None:
        raise InputError(f"{bundle} runs on the CPU, so it cannot use GPU {gpu_index}; omit the device")
    _check_compatibility(bundle, recipe, gpu_index)
    for name in (manifest.graph.file, *get_runner_class(recipe.backend).get_auxiliary_files(recipe.plugins)):
        if not manifest.has_valid_checksum(bundle, name):
            raise BundleError(f"{bundle / name} is missing or corrupt; {format_rebuild_hint(bundle)}")
    return open_runner(bundle, recipe, manifest.graph, gpu_index, threads)


def _check_compatibility(bundle: Path, recipe: BuildConfig, gpu_index: int) -> None:
    def make_mismatch_error(expected: object, actual: object) -> BundleError:
        return BundleError(
            f"{bundle} was built for {expected}, and this machine has {actual}; {format_rebuild_hint(bundle)}"
        )

    gpu = find_gpu(gpu_index) if recipe.gpu else None
    if recipe.gpu and gpu is None:
        raise make_mismatch_error(recipe.gpu, f"no GPU {gpu_index}")
    if recipe.library not in BACKENDS.get(recipe.backend, ()):
        raise BundleError(
            f"{bundle / MANIFEST_FILE} has `recipe.backend` '{recipe.backend}' on `recipe.library` '{recipe.library}', "
            f"which this lftrt version does not support; {format_rebuild_hint(bundle)}, adding --backend auto"
        )
    import_optional(recipe.library)
    runner_class = get_runner_class(recipe.backend)
    if runner_class.is_portable:
        return
    if recipe.gpu and gpu:
        if (gpu.name, gpu.capability) != (recipe.gpu.name, recipe.gpu.capability):
            raise make_mismatch_error(recipe.gpu, gpu)
        _check_sm_count(bundle, recipe.gpu, gpu)
    for name, version in runner_class.get_versions(recipe.library).items():
        if recipe.versions.get(name, version) != version:
            raise make_mismatch_error(f"{name} {recipe.versions[name]}", version)


def _check_sm_count(bundle: Path, build_gpu: Gpu, gpu: Gpu) -> None:
    """Raise if `gpu` has fewer SMs than `build_gpu`, and warn if it has more.

    An engine may have kernels that need all their thread blocks resident at once, which would deadlock on fewer SMs.
    """
    mismatch = f"{bundle} was built for {build_gpu}, and this GPU now has {gpu.multiprocessors}"
    if gpu.multiprocessors < build_gpu.multiprocessors:
        raise BundleError(
            f"{mismatch}, on which the engine could hang; on a Jetson, restore the power mode with `nvpmodel`, or "
            f"{format_rebuild_hint(bundle)}"
        )
    if gpu.multiprocessors > build_gpu.multiprocessors:
        log.warning(
            "%s, as after `nvpmodel` on a Jetson. It runs, but for full speed %s", mismatch, format_rebuild_hint(bundle)
        )
