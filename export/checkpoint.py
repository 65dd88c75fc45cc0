"""Reads checkpoint files, finds a network's weights in them, and loads those into the network."""

import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from runtime.errors import InputError
from runtime.io.common import POINTER_FILES

from .torch_files import UnreadablePickleError, load_torch_file

log = logging.getLogger("lftrt")

MAX_BYTES = 2 << 30
MAX_LISTED_NAMES = 6
STATE_DICT_KEYS = {"state_dict", "model_state_dict", "model", "params", "net", "network", "weights"}
EMA_PATTERN = re.compile(r"(?<![a-zA-Z])ema(?![a-z])|(?<![A-Z])E(MA|ma)(?![a-z])")
# The key components that DataParallel, torch.compile, FSDP and activation checkpointing insert.
WRAPPER_NAMES = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
PROFILER_KEYS = ("total_ops", "total_params")  # added by thop

KeyPath = tuple[str, ...]  # a key, or a chain of nested keys, split at its dots
Dictionaries = dict[KeyPath, dict[KeyPath, Tensor]]  # the tensors of each nested dictionary, by its path


@dataclass(frozen=True)
class WeightSet:
    """The tensors in one dictionary of a checkpoint whose keys start with `prefix`."""

    dictionary_path: KeyPath
    prefix: KeyPath
    match_count: int  # of the network's keys
    dictionary_size: int
    is_ema: bool

    @property
    def name(self) -> str:
        """The value of --weights-key that selects this set, such as `state_dict.generator`; `.` at the top level."""
        return _join_key(self.dictionary_path + self.prefix) or "."

    @property
    def priority(self) -> tuple[int, ...]:
        outer_key = self.name.partition(".")[0]
        size = 0 if self.match_count else self.dictionary_size  # only a guess, so it never decides between matches
        return self.match_count, self.is_ema, outer_key == "state_dict", outer_key in STATE_DICT_KEYS, size


def read_checkpoint(
    path: Path, expected_keys: Collection[str] = (), weights_key: str | None = None
) -> dict[str, Tensor]:
    """Read a network's tensors from the safetensors or `torch.save` file at `path`, and log which were selected.

    `expected_keys` are some or all of the network's keys. Return the set of weights that has the most of them, in any
    nested dictionary and under any prefix, without that prefix. EMA weights are preferred, unless `weights_key`, a
    set's name or part of one, selects others.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file; pass a .safetensors or .pth checkpoint")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} exceeds {MAX_BYTES >> 30} GiB; save only the model's state_dict()")
    dictionaries = _collect_dictionaries(_deserialize_file(path))
    if not dictionaries:
        raise InputError(f"{path} has no tensors in any dictionary; save the model's state_dict()")
    if all("_modules" in dictionary_path for dictionary_path in dictionaries):
        raise InputError(f"{path} is a pickled model, which would execute code when loaded; save its state_dict()")
    wrappers = WRAPPER_NAMES.difference(*(key.split(".") for key in expected_keys))
    weight_sets = _find_weight_sets(dictionaries, set(expected_keys), wrappers)
    selected = _select_weight_set(weight_sets, weights_key, path)
    alternatives = [other for other in weight_sets if other != selected and other.match_count >= selected.match_count]

    # A network at the top level may hold its EMA copy as a submodule.
    nested_prefixes = [
        other.prefix
        for other in alternatives
        if other.dictionary_path == selected.dictionary_path and len(other.prefix) > len(selected.prefix)
    ]
    keys = [
        key
        for key in dictionaries[selected.dictionary_path]
        if _has_prefix(key, selected.prefix) and not any(_has_prefix(key, prefix) for prefix in nested_prefixes)
    ]
    tensors = {
        _join_key(key[len(selected.prefix) :], wrappers): dictionaries[selected.dictionary_path][key] for key in keys
    }
    if len(tensors) < len(keys):
        raise InputError(f"{path} has keys that differ only by {_format_names(sorted(wrappers))}; save one network")
    _validate_tensors(tensors, path)
    _log_selection(path, dictionaries, selected, alternatives, set(keys))
    return {key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}


def get_tensor_shape(tensors: Mapping[str, Tensor], key: str, rank: int) -> torch.Size:
    """Return the shape of `tensors[key]`. Raise InputError unless it has `rank` non-empty dimensions."""
    if key not in tensors:
        raise InputError(
            f"it is for another architecture: '{key}' is missing, and its first key is '{next(iter(tensors))}'"
        )
    shape = tensors[key].shape
    if len(shape) != rank or 0 in shape:
        raise InputError(f"'{key}' has shape {list(shape)}, expected {rank} non-empty dimensions")
    return shape


def count_indexed_modules(tensors: Mapping[str, Tensor], prefix: str) -> int:
    """Count the distinct indices N in the keys of `tensors` that start with `prefix`.N."""
    return len({match[1] for key in tensors if (match := re.match(rf"{re.escape(prefix)}\.(\d+)\.", key))})


def load_weights(network: nn.Module, tensors: Mapping[str, Tensor], get_checkpoint_key: Callable[[str], str]) -> None:
    """Assign `tensors`, in FP32, to `network` on the meta device. No key may be missing or unexpected."""
    unused, weights = dict(tensors), {}
    for name, expected in network.state_dict().items():
        key = get_checkpoint_key(name)
        if key not in unused:
            raise InputError(f"'{key}' is missing; save the complete model's state_dict()")
        tensor = unused.pop(key)
        if tensor.shape != expected.shape:
            raise InputError(
                f"'{key}' has shape {list(tensor.shape)}, expected {list(expected.shape)} from the other tensors"
            )
        if not tensor.is_floating_point():
            raise InputError(
                f"'{key}' is {tensor.dtype}, expected floats; pass the checkpoint from before quantization"
            )
        weights[name] = tensor.float()
        if not weights[name].isfinite().all():
            raise InputError(f"'{key}' contains NaN or infinity; pass a checkpoint from before training diverged")
    if unused:
        raise InputError(f"'{next(iter(unused))}' is an unexpected key; is the checkpoint from a modified network?")
    network.load_state_dict(weights, assign=True)
    network.eval().requires_grad_(False)


def _collect_dictionaries(content: object) -> Dictionaries:
    """Return the dictionaries in `content` that hold tensors. A list counts as a dictionary keyed by index."""
    dictionaries: Dictionaries = {}
    visited_ids: set[int] = set()  # a pickle may refer to one container many times, or cyclically
    queue: deque[tuple[KeyPath, object]] = deque([((), content)])
    while queue:
        path, container = queue.popleft()
        if not isinstance(container, Mapping | list | tuple) or id(container) in visited_ids:
            continue
        visited_ids.add(id(container))
        for name, value in container.items() if isinstance(container, Mapping) else enumerate(container):
            if isinstance(value, Tensor) and not str(name).endswith(PROFILER_KEYS):
                dictionaries.setdefault(path, {})[tuple(str(name).split("."))] = value
            elif isinstance(value, Mapping | list | tuple):
                queue.append(((*path, *str(name).split(".")), value))
    return dictionaries


def _find_weight_sets(dictionaries: Dictionaries, expected_keys: set[str], wrappers: frozenset[str]) -> list[WeightSet]:
    """Return a set for each prefix before any of `expected_keys`. If there is none, each dictionary is a set."""
    match_counts = Counter(
        (path, key[:index])
        for path, tensors in dictionaries.items()
        for key in tensors
        for index, component in enumerate(key)
        if component not in wrappers and _join_key(key[index:], wrappers) in expected_keys
    ) or {(path, ()): 0 for path in dictionaries}
    # MMEngine's EMAHook saves the EMA weights as `state_dict`, and the raw ones in `ema_state_dict`, beside `steps`.
    is_swapped = ("steps",) in dictionaries.get(("ema_state_dict",), {})

    def is_ema(path: KeyPath) -> bool:
        return path[:1] == ("state_dict",) if is_swapped else bool(EMA_PATTERN.search(".".join(path)))

    return [
        WeightSet(path, prefix, count, len(dictionaries[path]), is_ema(path + prefix))
        for (path, prefix), count in match_counts.items()
    ]


def _select_weight_set(weight_sets: list[WeightSet], weights_key: str | None, path: Path) -> WeightSet:
    weight_sets = candidates = sorted(weight_sets, key=lambda weight_set: weight_set.priority, reverse=True)
    if weights_key is not None:
        name = _join_key(weights_key.strip(".").split(".")) or "."
        candidates = [other for other in weight_sets if other.name == name] or [
            other for other in weight_sets if f".{name}." in f".{other.name}."
        ]
        if not candidates:
            names = _format_names(other.name for other in weight_sets)
            raise InputError(f"{path} has no weights under '{weights_key}'; --weights-key may be {names}")
    if len(tied := [other for other in candidates if other.priority == candidates[0].priority]) > 1:
        names = _format_names(other.name for other in tied)
        raise InputError(f"{path} has several sets of weights, under {names}; select one with --weights-key")
    return candidates[0]


def _validate_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    for key, tensor in tensors.items():
        if tensor.is_meta:
            raise InputError(f"{path} has shapes but no values ('{key}' is on the meta device); save a trained model")
        if tensor.layout != torch.strided:
            raise InputError(f"{path} has the sparse tensor '{key}'; call to_dense() before saving")
    if sum(tensor.nbytes for tensor in tensors.values()) > MAX_BYTES:
        raise InputError(f"{path} expands to over {MAX_BYTES >> 30} GiB, which is the limit for a network's weights")


def _log_selection(
    path: Path, dictionaries: Dictionaries, selected: WeightSet, alternatives: list[WeightSet], used_keys: set[KeyPath]
) -> None:
    """Log one line that names `selected`, its `alternatives`, and what else a user might expect to be loaded."""
    notes = []
    if alternatives:
        notes.append(f"--weights-key can select {_format_names(other.name for other in alternatives)}")
    ignored_names = []
    for dictionary_path, tensors in dictionaries.items():
        is_selected = dictionary_path == selected.dictionary_path
        prefixes = [other.prefix for other in alternatives if other.dictionary_path == dictionary_path]
        for key in tensors:
            if (is_selected and key in used_keys) or any(_has_prefix(key, prefix) for prefix in prefixes):
                continue
            full_key = dictionary_path + key
            ema_index = next((index for index, name in enumerate(full_key) if EMA_PATTERN.search(name)), None)
            if ema_index is not None and not selected.is_ema:
                ignored_names.append(_join_key(full_key[: ema_index + 1]))
            elif is_selected and tensors[key].numel() > 1:  # a module beside the network, and not a step counter
                ignored_names.append(_join_key(full_key[: len(dictionary_path) + max(len(selected.prefix), 1)]))
    if ignored_names:
        notes.append(f"ignoring {_format_names(dict.fromkeys(ignored_names))}, whose keys do not match the network's")
    if notes or selected.name != ".":
        kind = "EMA weights" if selected.is_ema else "weights"
        log.info("%s", "; ".join([f"{path}: using the {kind} under '{selected.name}'", *notes]))


def _has_prefix(key: KeyPath, prefix: KeyPath) -> bool:
    return key[: len(prefix)] == prefix


def _join_key(components: Iterable[str], wrappers: frozenset[str] = WRAPPER_NAMES) -> str:
    return ".".join(component for component in components if component not in wrappers)


def _format_names(names: Iterable[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:MAX_LISTED_NAMES]) + (", ..." if len(quoted) > MAX_LISTED_NAMES else "")


def _deserialize_file(path: Path) -> object:
    content = path.read_bytes()
    for prefix, (tool, command) in POINTER_FILES.items():
        if content.startswith(prefix):
            raise InputError(f"{path} is a {tool} pointer, not the checkpoint; run `{command}` in its repository")
    try:
        if content[8:9] == b"{":
            return safetensors.torch.load(content)
        return load_torch_file(content)
    except UnreadablePickleError as error:
        raise InputError(f"{path} {error}") from error
    except MemoryError:
        raise
    except Exception as error:  # each stage of both readers has its own exception types
        raise InputError(f"{path} is truncated, or is not a safetensors or torch.save file; copy it again") from error
