"""Encodes a kernel for scheduler.c, with an index for each register and an address for each variable."""

import ctypes
import functools
import re
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from tests.support.software_gpu.compiler import compile_and_load
from tests.support.software_gpu.errors import CudaError, Status
from tests.support.software_gpu.ptx.instructions import Kind, compile_opcode
from tests.support.software_gpu.ptx.parser import parse_entry

WINDOWS = {"param": 2 << 24, "shared": 3 << 24, "local": 4 << 24}  # as in memory.h
SPECIAL_REGISTERS = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"] + ["%laneid"]
ADDRESS = re.compile(r"\[?(?P<base>[^+\]]+)(?:\+(?P<offset>-?\w+))?\]?")


class Instruction(ctypes.Structure):
    _fields_ = (
        ("run", c_void_p),
        ("offset", c_int64),
        ("kind", c_int32),
        ("guard", c_int32),
        ("guard_is_negated", c_int32),
        ("operands", c_int32 * 15),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("instructions", POINTER(Instruction)),
        ("constants", POINTER(c_uint64)),
        ("buffers", POINTER(c_uint64 * 2)),
        ("parameters", c_char_p),
        ("constant_count", c_uint32),
        ("register_count", c_uint32),
        ("buffer_count", c_uint32),
        ("parameter_bytes", c_uint32),
        ("shared_bytes", c_uint32),
        ("local_bytes", c_uint32),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("fault", c_char_p),
        ("fault_address", c_uint64),
        ("fault_instruction", c_uint32),
        ("fault_thread", c_uint32),
        ("fault_block", c_uint32 * 3),
    )


class Kernel:
    def __init__(self, ptx, name):
        self.name = name
        self._entry = parse_entry(ptx, name)
        self.required_threads = self._entry.required_threads
        self._parameters = [variable for variable in self._entry.variables if variable.space == "param"]
        self.parameter_sizes = [parameter.size for parameter in self._parameters]
        self._assign_addresses()
        self._assign_registers()
        instructions = [*map(self._encode_statement, self._entry.statements), Instruction(kind=Kind.EXIT, guard=-1)]
        self._instructions = (Instruction * len(instructions))(*instructions)

    @property
    def static_shared_bytes(self):
        return self._sizes["shared"]

    def pack_parameters(self, values):
        """Return the contents of the parameter space. `values` has the bytes of each parameter."""
        memory = bytearray(_align_offset(self._sizes["param"], 8))
        for parameter, value in zip(self._parameters, values, strict=True):
            offset = self._addresses[parameter.name] - WINDOWS["param"]
            memory[offset : offset + parameter.size] = value
        return bytes(memory)

    @staticmethod
    def find_possible_pointers(parameters):
        """Return each word of `parameters` that is large enough for a pointer: CuPy passes pointers in structures."""
        return {word for word in memoryview(parameters).cast("Q") if word >= 2**32}

    def run(self, grid, block, shared_bytes, parameters, buffers):
        """Execute the kernel. `buffers` has the (address, size) of each global memory range that it may access."""
        buffers = [*buffers, *((table.ctypes.data, table.nbytes) for table in self._tables)]
        launch = Launch(
            instructions=self._instructions,
            constants=self._constants,
            buffers=(c_uint64 * 2 * len(buffers))(*buffers),
            parameters=parameters,
            constant_count=len(self._constants),
            register_count=len(self._registers),
            buffer_count=len(buffers),
            parameter_bytes=len(parameters),
            shared_bytes=self.static_shared_bytes + shared_bytes,
            local_bytes=self._sizes["local"],
            grid=grid,
            block=block,
        )
        _load_scheduler().run_launch(ctypes.byref(launch))
        if launch.fault:
            statement = self._entry.statements[launch.fault_instruction].text
            thread = f"thread {launch.fault_thread} of block {tuple(launch.fault_block)}"
            message = (
                f"{self.name}: {launch.fault.decode()}, at {launch.fault_address:#x}, by `{statement}` in {thread}"
            )
            raise CudaError(Status.IllegalAddress, message)

    def _assign_addresses(self):
        self._addresses, self._tables = {}, []
        self._sizes = dict.fromkeys(WINDOWS, 0)
        # Dynamic shared memory follows static shared memory.
        for variable in sorted(self._entry.variables, key=lambda variable: variable.count == 0):
            if variable.space in WINDOWS:
                offset = _align_offset(self._sizes[variable.space], variable.alignment)
                self._addresses[variable.name] = WINDOWS[variable.space] + offset
                self._sizes[variable.space] = offset + variable.size
            else:
                table = np.zeros(variable.count, f"u{variable.element_bytes}")
                table[: len(variable.values)] = np.array(list(map(_parse_constant, variable.values)), np.uint64)
                self._tables.append(table)
                self._addresses[variable.name] = table.ctypes.data

    def _assign_registers(self):
        """Index the special registers first, then one register per constant, then the declared registers."""
        names = {}
        for statement in self._entry.statements:
            names |= {ADDRESS.fullmatch(name)["base"]: None for operand in statement.operands for name in operand}
        constants = {name: _parse_constant(name) for name in names if re.match(r"-?\d", name)} | self._addresses
        declared = [name for name in names if name not in constants and name not in SPECIAL_REGISTERS]
        for name in declared:
            if name not in self._entry.labels and name != "_" and not self._entry.has_register(name):
                raise CudaError(Status.NotSupported, f"the software GPU does not support the operand {name}")
        self._constants = (c_uint64 * len(constants))(*constants.values())
        self._registers = {name: index for index, name in enumerate([*SPECIAL_REGISTERS, *constants, *declared])}

    def _encode_statement(self, statement):
        kind, function = compile_opcode(statement.opcode, tuple(map(len, statement.operands)))
        guard = self._registers[statement.guard] if statement.guard else -1
        instruction = Instruction(function, 0, kind, guard, statement.guard_is_negated)
        if kind == Kind.BRANCH:
            instruction.offset = self._entry.labels[statement.operands[0][0]]
            return instruction
        for index, name in enumerate(name for operand in statement.operands for name in operand):
            parts = ADDRESS.fullmatch(name)
            instruction.operands[index] = self._registers[parts["base"]]
            if parts["offset"]:
                instruction.offset = int(parts["offset"], 0)
        return instruction


load_kernel = functools.cache(Kernel)


@functools.cache
def _load_scheduler():
    return compile_and_load(Path(__file__).with_name("scheduler.c").read_text())


def _parse_constant(constant):
    """Return the bits of `constant`. PTX writes a float as its hexadecimal bits, after `0f` or `0d`."""
    if constant[:2].lower() in ("0f", "0d"):
        return int(constant[2:], 16)
    return int(constant.removesuffix("U"), 0) % 2**64


def _align_offset(offset, alignment):
    return -(-offset // alignment) * alignment
