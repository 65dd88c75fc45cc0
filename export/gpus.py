"""Parses and formats the `--gpu` option of `lftrt export`."""

import re

from plugins.adapter.compiled_kernel import PTX_CAPABILITY
from runtime.errors import InputError
from runtime.gpu import Gpu

# The compute capability, and the SM count, which sets the scan's chunk length. A capability alone means its first GPU.
GPUS = {
    "t4": (75, 40),
    "a100": (80, 108),
    "rtx3090": (86, 82),
    "rtx3060": (86, 28),
    "a10": (86, 72),
    "orin": (87, 16),
    "orin-nx": (87, 8),
    "orin-nano": (87, 8),
    "rtx4090": (89, 128),
    "rtx4070": (89, 46),
    "l4": (89, 58),
    "l40s": (89, 142),
    "h100": (90, 132),
    "h200": (90, 132),
    "b200": (100, 148),
    "b300": (103, 148),
    "thor": (110, 20),
    "rtx5090": (120, 170),
    "gb10": (121, 48),
}


def parse_gpu(text: str) -> Gpu:
    """Parse `text`: a name (`orin`, `RTX 4090`), a compute capability (`sm_87`), or with an SM count (`sm_87:8`)."""
    for name, (capability, sm_count) in GPUS.items():
        if _normalize_name(name) == _normalize_name(text):
            return Gpu(name, capability, sm_count)
    if match := re.fullmatch(r"sm(\d{2,3})(?::([1-9]\d{0,3}))?", _normalize_name(text)):
        capability = int(match[1])
        known_sm_counts = [count for known_capability, count in GPUS.values() if known_capability == capability]
        if known_sm_counts or (match[2] and capability >= PTX_CAPABILITY):
            return Gpu(f"sm_{capability}", capability, int(match[2] or known_sm_counts[0]))
    capabilities = dict.fromkeys(f"sm_{capability}" for capability, _ in GPUS.values())
    choices = ", ".join([*GPUS, *capabilities])
    raise InputError(f"unknown GPU '{text}'; choose one of {choices}, or add an SM count: sm_87:8")


def format_gpu_option(gpu: Gpu) -> str:
    return f"sm_{gpu.capability}:{gpu.multiprocessors}"


def _normalize_name(name: str) -> str:
    return re.sub(r"[ _-]", "", name.lower())
