"""Parses one kernel from PTX text."""

import re
from dataclasses import dataclass, field

from tests.support.software_gpu.errors import CudaError, Status

VARIABLE = re.compile(
    r"(?:\.(?:extern|visible|weak) )?\.(?P<space>param|shared|local|const|global) (?:\.align (?P<alignment>\d+) )?"
    r"\.[busf](?P<bits>\d+) (?:\.ptr (?:\.global )?\.align \d+ )?(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?"
    r"(?: = \{?(?P<values>[^}]*)\}?)?"
)
MODULE_VARIABLE = re.compile(r"^((?:\.\w+ )?\.(?:shared|const|global)\s[^;]*);", re.MULTILINE)
STATEMENT = re.compile(r"(?:@(?P<negated>!?)(?P<guard>\S+) )?(?P<opcode>[\w.:]+) ?(?P<operands>.*)")
LABEL_OR_BRACE = re.compile(r"(?:[{}]|(?P<label>[\w$]+):(?!:)) ?")


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    element_bytes: int
    count: int  # 0 for dynamic shared memory
    alignment: int
    values: list[str]

    @property
    def size(self):
        return self.element_bytes * self.count


@dataclass(frozen=True)
class Statement:
    text: str
    opcode: str
    operands: list[list[str]]  # the names in each operand: one, or several for `{a, b}` or `a|b`
    guard: str | None
    guard_is_negated: bool


@dataclass
class Entry:
    required_threads: int | None
    variables: list[Variable] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # the index of the statement after each
    registers: set[str] = field(default_factory=set)  # `%r<9>` declares %r0 to %r8, and is kept as `%r<>`

    def has_register(self, register):
        return register in self.registers or f"{register.rstrip('0123456789')}<>" in self.registers


def parse_entry(ptx, name):
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx, flags=re.MULTILINE)
    header = re.search(rf"\.entry\s+{re.escape(name)}\s*\((?P<parameters>[^)]*)\)(?P<directives>[^{{]*)\{{", ptx)
    if header is None:
        raise CudaError(Status.InvalidValue, f"the module has no kernel {name}")
    required = re.search(r"\.reqntid (\d+)", header["directives"])
    entry = Entry(required and int(required[1]))

    for declaration in MODULE_VARIABLE.findall(ptx[: header.start()]) + header["parameters"].split(","):
        if declaration.strip():
            entry.variables.append(_parse_variable(" ".join(declaration.split())))
    for text in _extract_body(ptx[header.end() :]).split(";"):
        _add_statement(entry, " ".join(text.split()))
    return entry


def _extract_body(text):
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    raise CudaError(Status.InvalidPtx, "the kernel has no closing brace")


def _add_statement(entry, text):
    """Add the statement `text` to `entry`. Inner scopes are flattened: their short-lived registers can share names."""
    while start := LABEL_OR_BRACE.match(text):
        if start["label"] in entry.labels:
            raise CudaError(Status.NotSupported, f"the label {start['label']} is used twice")
        if start["label"]:
            entry.labels[start["label"]] = len(entry.statements)
        text = text[start.end() :]
    if not text or text.startswith(".pragma"):
        return
    if declared := re.fullmatch(r"\.reg ?\.\w+ (.*)", text):
        entry.registers.update(re.sub(r"<\d+>", "<>", declared[1]).replace(" ", "").split(","))
        return
    if text.startswith("."):
        entry.variables.append(_parse_variable(text))
        return
    parts = _match_pattern(STATEMENT, text)
    operands = re.findall(r"\{[^}]*\}|[^,]+", parts["operands"].replace(" ", ""))
    names = [re.split(r"[,|]", operand.strip("{}")) for operand in operands]
    entry.statements.append(Statement(text, parts["opcode"], names, parts["guard"], bool(parts["negated"])))


def _parse_variable(text):
    parts = _match_pattern(VARIABLE, text)
    element_bytes = int(parts["bits"]) // 8
    return Variable(
        space=parts["space"],
        name=parts["name"],
        element_bytes=element_bytes,
        count=1 if parts["count"] is None else int(parts["count"] or 0),
        alignment=int(parts["alignment"] or element_bytes),
        values=parts["values"].replace(" ", "").split(",") if parts["values"] else [],
    )


def _match_pattern(pattern, text):
    if parts := pattern.fullmatch(text):
        return parts
    raise CudaError(Status.NotSupported, f"the software GPU cannot parse `{text}`")
