"""Loads a user's network from a Python file, an ONNX file, an `nn.Module` or a bundle, as a `Model`."""

import copy
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from runtime.errors import InputError
from runtime.geometry import Geometry
from runtime.manifest import NETWORK_FILE, WEIGHTS_FILE

from ..checkpoint import read_checkpoint
from ..models import MODELS
from ..models.captured.network import CapturedNetwork, Size
from ..models.model import Model
from ..models.network import Network
from ..models.source import FACTORY_WEIGHTS, NetworkSource
from .adapter import ModuleAdapter, create_geometry
from .onnx_file import OnnxAdapter, OnnxInterpreter
from .python_file import PythonFile, load_checkpoint
from .user_code import run_user_code

log = logging.getLogger("lftrt")

SPATIAL_TILES = (32, 64, 48, 16, 24, 96, 128)  # the papers' tile first; a network with a fixed one rejects the others
ANGULAR_TILES = (64, 128, 32, 48, 96, 16, 24)
MAX_OUTPUT_PIXELS = 2**31 // 64  # over all views of a batch, so that a 64-channel feature map has 32-bit indices

Tensors = dict[str, Tensor]


def import_network(
    source: NetworkSource,
    weights: Path | None = None,
    weights_key: str | None = None,
    tile: tuple[int, int] | None = None,
    batch: int | None = None,
) -> tuple[Model, CapturedNetwork, Tensors]:
    """Return the model of `source`, its network captured at `tile` and `batch` or its defaults, and its weights."""
    path = source.path
    if path and path.name == NETWORK_FILE:
        weights_file = path.with_name(WEIGHTS_FILE)
        if weights and weights.resolve() != weights_file.resolve():
            raise InputError(f"{path} includes its weights; for others, build from the network's own file")
        network = CapturedNetwork.read(path)
        return _describe_network(network), network, safetensors.torch.load(weights_file.read_bytes())

    static_size = None
    source_sha256 = ""
    adapter: ModuleAdapter
    if path and path.suffix.lower() == ".py":
        python_file = PythonFile(path)
        module, tensors = _load_python_file(python_file, source, weights, weights_key)
        adapter = ModuleAdapter(module, source.convention, python_file.activate)
        source_sha256 = python_file.compute_sha256()
    elif weights or weights_key or source.convention.arguments:
        raise InputError(f"{source.name} includes its weights and has no factory; omit --weights and --argument")
    elif path:
        adapter = OnnxAdapter(path, source.convention)
        assert isinstance(adapter.module, OnnxInterpreter)
        tensors, static_size = adapter.module.initializers, adapter.find_static_size()
        source_sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    else:
        adapter = ModuleAdapter(_prepare_module(_copy_module(source.origin)), source.convention)
        tensors = _get_state(adapter.module)
    if key := next((key for key, tensor in tensors.items() if tensor.isnan().any()), None):
        raise InputError(f"the weight '{key}' contains NaN; pass a checkpoint from before training diverged")

    name = f"{source.name} (imported)" if source.name in MODELS else source.name
    log.info("Recording the ops of %s", name)
    max_pixels = _get_max_pixels(adapter.geometry)
    if tile and (pixel_count := (batch or 1) * tile[0] * tile[1]) > max_pixels:
        raise InputError(f"--batch times the area of --tile must be at most {max_pixels} for {name}, got {pixel_count}")
    lengths = ANGULAR_TILES if adapter.geometry.is_angular else SPATIAL_TILES
    default_sizes = [static_size] if static_size else [(1, length, length) for length in lengths]
    sizes = [(batch or size[0], *size[1:]) for size in default_sizes]
    network = _capture_first_size(adapter, name, source_sha256, sizes, tile and (sizes[0][0], *tile))
    return _describe_network(network), network, tensors


def _load_python_file(
    python_file: PythonFile, source: NetworkSource, weights: Path | None, weights_key: str | None
) -> tuple[nn.Module, Tensors]:
    convention = source.convention
    geometry = create_geometry(convention)
    if convention.scale is None and not geometry.is_angular:
        raise InputError(
            f"pass the --scale of {source.name}, or for an angular network --input-views and --output-views"
        )
    module = _prepare_module(python_file.create_module(source.factory, geometry, convention.arguments))
    tensors = _get_state(module)
    if weights is None and tensors:
        raise InputError(
            f"pass the checkpoint of {source.name} with --weights FILE, or --weights {FACTORY_WEIGHTS} if "
            f"{source.factory} loads it"
        )
    if weights and (str(weights) != FACTORY_WEIGHTS or weights.is_file()):
        load_checkpoint(module, read_checkpoint(weights, tensors.keys(), weights_key), weights)
    return module, _get_state(module)


def _copy_module(module: nn.Module) -> nn.Module:
    """Copy `module`, including the activations that a previous forward pass left in its attributes."""
    attributes = (value for child in module.modules() for value in vars(child).values())
    return copy.deepcopy(module, {id(x): x.detach().cpu().clone() for x in attributes if isinstance(x, Tensor)})


def _prepare_module(module: nn.Module) -> nn.Module:
    """Return `module` without its wrappers, in FP32 on the CPU, and in eval mode."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _prepare_module(module.module)
    if isinstance(compiled := getattr(module, "_orig_mod", None), nn.Module):
        return _prepare_module(compiled)
    with run_user_code("setting eval mode"):
        module.cpu().float().requires_grad_(False).eval()
    return module


def _get_state(module: nn.Module) -> Tensors:
    """Copy the state of `module`. A safetensors file cannot hold tied weights."""
    state = module.state_dict().items()
    return {key: value.detach().contiguous().clone() for key, value in state if isinstance(value, Tensor)}


def _capture_first_size(
    adapter: ModuleAdapter, name: str, source_sha256: str, sizes: list[Size], requested_size: Size | None
) -> CapturedNetwork:
    """Capture `adapter` at `requested_size`, or else at the first of `sizes` at which it runs."""
    first_error = None
    for size in dict.fromkeys(filter(None, [requested_size, *sizes])):
        try:
            if adapter.convention.scale is None and not adapter.geometry.is_angular:
                adapter.infer_scale(*size[1:])
            network = CapturedNetwork.capture(adapter, name, size, source_sha256)
        except InputError as error:
            is_static = requested_size and len(sizes) == 1
            if error.__cause__ is None and not is_static:
                raise  # one of lftrt's checks, which no other size would pass
            # Only the network's own check of its input gives one message for different sizes.
            is_repeated = first_error and str(error.__cause__) == str(first_error.__cause__)
            first_error = first_error or error
            if is_repeated and not isinstance(error.__cause__, AssertionError | ValueError):
                break
            continue
        if first_error and requested_size:
            raise InputError(f"{first_error}. The network runs with --tile {size[1]}x{size[2]}") from first_error
        return network
    assert first_error
    raise first_error


def _get_reference(network: CapturedNetwork, tensors: Mapping[str, Tensor]) -> Network:
    """Return the reference of `network`, which already has its weights. Unlike a lambda, this can be pickled."""
    return network if network.reference is None else network.reference


def _get_max_pixels(geometry: Geometry) -> int:
    return MAX_OUTPUT_PIXELS // (geometry.views_out * geometry.scale) ** 2


def _describe_network(network: CapturedNetwork) -> Model:
    geometry = network.geometry
    tile = min(network.size[1:])
    model = Model(
        network.name,
        from_tensors=partial(_get_reference, network),
        tile=tile,
        max_pixels=_get_max_pixels(geometry),
        calibration_patch_size=min(tile, Model.calibration_patch_size),
    )
    return replace(model, overlap=16, margin=8) if geometry.is_angular else model
