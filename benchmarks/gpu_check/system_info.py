"""The first check of every report: the hardware and the library versions."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess

from runtime import __version__
from runtime.gpu import find_gpu, get_cuda_version

from ..markdown import format_markdown_table
from .check import CheckContext

PACKAGES = re.compile(r"torch$|triton$|cupy|tensorrt|onnx|numpy$|mamba|nvidia.(cuda.(nvrtc|runtime)|cudnn)", re.I)
SMI_FIELDS = "driver_version,memory.total,memory.used,clocks.max.sm,power.limit"


def print_system_info(context: CheckContext) -> None:
    properties = {
        "GPU": find_gpu(),
        "CUDA driver version": get_cuda_version(),
        "system": f"{platform.platform()}, {len(os.sched_getaffinity(0))} CPUs",
        "Python": platform.python_version(),
        "lftrt": __version__,
    }
    if not context.is_dry_run and shutil.which("nvidia-smi"):  # older Jetsons have no nvidia-smi
        command = ["nvidia-smi", "--id=0", f"--query-gpu={SMI_FIELDS}", "--format=csv,noheader"]
        properties[SMI_FIELDS.replace(",", ", ")] = subprocess.run(
            command, capture_output=True, text=True
        ).stdout.strip()
    installed = sorted((package.name, package.version) for package in importlib.metadata.distributions())
    properties |= {name: version for name, version in installed if PACKAGES.match(name)}
    print(format_markdown_table([{"property": name, "value": value} for name, value in properties.items()]))
