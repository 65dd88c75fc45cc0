"""Reports each kernel's registers, spills and instruction counts from its SASS. It needs no GPU."""

import argparse
import math
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import triton

from export.models import find_model
from export.target import DTYPES
from plugins.adapter.compiled_kernel import DEFAULT_CONFIG
from plugins.adapter.op import Specialization
from plugins.adapter.ptx import compile_ptx

from .launches import count_launches, format_kernel_label
from .markdown import print_markdown

TOOL_DIRECTORY = Path(triton.__file__).parent / "backends/nvidia/bin"
REGISTERS_PER_SM = 65536
REGISTER_STEP = 8  # allocation granularity, per thread
LABEL_OR_INSTRUCTION = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+ )?(.*?);", re.MULTILINE)
BRANCH = re.compile(r"BRA.*(\.L_x_\d+)")


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    blocks_per_sm: int  # the occupancy limit from registers
    instructions: list[str]
    longest_loop: list[str]


def analyze_machine_code(plugin: Specialization, capability: int, config_name: str = DEFAULT_CONFIG) -> MachineCode:
    """Assemble the PTX of `plugin` for compute `capability`, such as 90, and disassemble the result."""
    kernel = compile_ptx(plugin, config_name)
    ptxas = TOOL_DIRECTORY / ("ptxas-blackwell" if capability >= 100 else "ptxas")
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "kernel.ptx")
        binary = Path(directory, "kernel.cubin")
        source.write_text(kernel.ptx)
        usage = _run_tool(ptxas, "-v", "-arch", f"sm_{capability}", source, "-o", binary)
        listing = _run_tool(TOOL_DIRECTORY / "nvdisasm", "--print-code", binary)

    instructions, loops = _parse_listing(listing)
    registers = int(_find_first(r"Used (\d+) registers", usage))
    registers_per_block = math.ceil(registers / REGISTER_STEP) * REGISTER_STEP * kernel.threads
    return MachineCode(
        registers=registers,
        spilled_bytes=int(_find_first(r"(\d+) bytes spill stores", usage)),
        blocks_per_sm=REGISTERS_PER_SM // registers_per_block,
        instructions=instructions,
        longest_loop=max(loops, key=len, default=[]),
    )


def print_kernel_costs(
    model_name: str, precision: str, batch: int, capability: int, sm_count: int, opcodes: bool
) -> None:
    model = find_model(model_name)
    network, _ = model.load()
    rows = []
    for plugin, launch_count in count_launches(model, network, DTYPES[precision], sm_count, batch):
        code = analyze_machine_code(plugin, capability)
        loop = Counter(opcode.split(".")[0] for opcode in code.longest_loop)
        waves = math.prod(plugin.launch.grid) / (code.blocks_per_sm * sm_count)
        row = {
            "kernel": format_kernel_label(plugin),
            "launches": launch_count,
            "MB": f"{plugin.bytes_moved / 1e6:.1f}",
            "registers": code.registers,
            "spilled bytes": code.spilled_bytes,
            "waves": f"{waves:.2f}",
            "instructions": len(code.instructions),
            "longest loop": loop.total(),
            "loop MUFU": loop["MUFU"],
        }
        if opcodes:
            row["loop opcodes"] = " ".join(f"{count} {name}" for name, count in loop.most_common())
        rows.append(row)
    print_markdown(f"{model_name} in {precision}, sm_{capability}, {sm_count} SMs", rows)


def _parse_listing(listing: str) -> tuple[list[str], list[list[str]]]:
    """Return the opcodes of nvdisasm's `listing`, and those of each loop: from a label to a backward branch to it."""
    instructions: list[str] = []
    loops = []
    labels = {}
    for label, text in LABEL_OR_INSTRUCTION.findall(listing):
        if label:
            labels[label] = len(instructions)
        elif not text.startswith("NOP"):
            instructions.append(text.split()[0])
            branch = BRANCH.search(text)
            body = instructions[labels[branch[1]] :] if branch and branch[1] in labels else []
            if len(body) > 1:  # every kernel ends with a branch to itself
                loops.append(body)
    return instructions, loops


def _run_tool(*command: object) -> str:
    completed = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return completed.stdout + completed.stderr


def _find_first(pattern: str, text: str) -> str:
    return str(re.findall(pattern, text)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sass", description=__doc__)
    parser.add_argument("model_name", metavar="MODEL")
    parser.add_argument("--precision", choices=DTYPES, default="fp16")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--capability", type=int, default=90, help="default: 90, an H100's")
    parser.add_argument("--multiprocessors", dest="sm_count", type=int, default=132, help="default: 132, an H100's")
    parser.add_argument("--opcodes", action="store_true", help="count each opcode of the longest loop")
    print_kernel_costs(**vars(parser.parse_args()))
