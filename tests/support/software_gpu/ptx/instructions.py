"""Generates the C implementation of each opcode. An unlisted opcode or modifier is an error.

Approximate instructions, such as `ex2.approx`, give the exact result, which is within their stated error.
"""

import ctypes
import enum
import functools
import re

from tests.support.software_gpu.compiler import compile_and_load
from tests.support.software_gpu.errors import CudaError, Status


class Kind(enum.IntEnum):
    """As in warp.h."""

    PLAIN = 0
    WARP_WIDE = 1
    BRANCH = 2
    BARRIER = 3
    EXIT = 4


SOURCE = """
#include "warp.h"
#include "arithmetic.h"
#include "memory.h"
#include "warp_wide.h"
void run(Warp *warp, const Instruction *instruction) {{ {body} }}
"""

INTEGER = r"(?P<T>[sub](?P<bits>16|32|64))"
FLOAT = r"(?P<T>f16x2|f16|f32|f64)"
ANY = r"(?P<T>[subf](?:16|32|64)|pred)"
BITS = r"(?P<T>b16|b32|b64|pred)"
OPTIONAL_RN = r"(?:\.rn)?"
RN_OR_APPROX = r"\.(?:rn|approx|full)"
SPACE = r"(?:\.(?P<space>global|param|shared|local|const)(?:::cta)?)?"
QUALIFIERS = r"(?:\.(?:nc|ca|cg|cs|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|L1::\w+))*"

# The opcode, the types of the result and the operands, and the result from the operands a, b, c and d.
# The opcode's named groups fill the braces.
FORMULAS = [
    (rf"mov\.{ANY}", "{T} {T}", "a"),
    (r"cvta(?:\.to)?\.(?:global|shared|local|const|param)\.u64", "u64 u64", "a"),  # see memory.h
    (rf"selp\.{ANY}", "{T} {T} {T} pred", "c & 1 ? a : b"),
    # Integers
    (rf"add\.{INTEGER}", "{T} {T} {T}", "a + b"),
    (rf"sub\.{INTEGER}", "{T} {T} {T}", "a - b"),
    (rf"mul\.lo\.{INTEGER}", "{T} {T} {T}", "a * b"),
    (rf"mul\.hi\.{INTEGER}", "{T} {T} {T}", "(__int128)a * b >> {bits}"),
    (rf"mad\.lo\.{INTEGER}", "{T} {T} {T} {T}", "a * b + c"),
    (r"mul\.wide\.(?P<sign>[su])16", "{sign}32 {sign}16 {sign}16", "({sign}32)a * b"),
    (r"mul\.wide\.(?P<sign>[su])32", "{sign}64 {sign}32 {sign}32", "({sign}64)a * b"),
    (r"mad\.wide\.(?P<sign>[su])16", "{sign}32 {sign}16 {sign}16 {sign}32", "({sign}32)a * b + c"),
    (r"mad\.wide\.(?P<sign>[su])32", "{sign}64 {sign}32 {sign}32 {sign}64", "({sign}64)a * b + c"),
    # The CPU would trap on a divisor of 0, and on the lowest integer over -1.
    (rf"div\.{INTEGER}", "{T} {T} {T}", "b == 0 ? -1 : b < 0 && b == -1 ? -a : a / b"),
    (rf"rem\.{INTEGER}", "{T} {T} {T}", "b == 0 ? -1 : b < 0 && b == -1 ? 0 : a % b"),
    (rf"neg\.{INTEGER}", "{T} {T}", "-a"),
    (rf"abs\.{INTEGER}", "{T} {T}", "a < 0 ? -a : a"),
    (rf"min\.{INTEGER}", "{T} {T} {T}", "MIN(a, b)"),
    (rf"max\.{INTEGER}", "{T} {T} {T}", "MAX(a, b)"),
    # Bits. Only the lowest bit of a predicate counts.
    (rf"and\.{BITS}", "{T} {T} {T}", "a & b"),
    (rf"or\.{BITS}", "{T} {T} {T}", "a | b"),
    (rf"xor\.{BITS}", "{T} {T} {T}", "a ^ b"),
    (rf"not\.{BITS}", "{T} {T}", "~a"),
    (rf"shl\.{INTEGER}", "{T} {T} u32", "b < {bits} ? a << b : 0"),
    (rf"shr\.{INTEGER}", "{T} {T} u32", "b < {bits} ? a >> b : a < 0 ? -1 : 0"),
    (r"shf\.l\.wrap\.b32", "u32 u32 u32 u32", "((u64)b << 32 | a) << c % 32 >> 32"),
    (r"shf\.r\.wrap\.b32", "u32 u32 u32 u32", "((u64)b << 32 | a) >> c % 32"),
    (rf"clz\.{INTEGER}", "u32 {T}", "a ? __builtin_clzll(a) - 64 + {bits} : {bits}"),
    (rf"popc\.{INTEGER}", "u32 {T}", "__builtin_popcountll(a)"),
    (rf"bfe\.{INTEGER}", "{T} {T} u8 u8", "extract_bit_field(a, b, c, ({T})-1 < 0)"),
    (rf"bfi\.{INTEGER}", "{T} {T} {T} u8 u8", "insert_bit_field(a, b, c, d)"),
    (r"prmt\.b32", "u32 u32 u32 u32", "permute_bytes(a, b, c)"),
    (r"lop3\.b32", "u32 u32 u32 u32 u32", "apply_truth_table(a, b, c, d)"),
    # Floats. f16 is computed in f32, which is wide enough that rounding twice equals rounding once, except in fma.
    (rf"add{OPTIONAL_RN}\.{FLOAT}", "{T} {T} {T}", "a + b"),
    (rf"sub{OPTIONAL_RN}\.{FLOAT}", "{T} {T} {T}", "a - b"),
    (rf"mul{OPTIONAL_RN}\.{FLOAT}", "{T} {T} {T}", "a * b"),
    (rf"div{RN_OR_APPROX}\.{FLOAT}", "{T} {T} {T}", "a / b"),
    (r"fma\.rn\.f32", "f32 f32 f32 f32", "__builtin_fmaf(a, b, c)"),
    (r"fma\.rn\.f64", "f64 f64 f64 f64", "__builtin_fma(a, b, c)"),
    (r"fma\.rn\.(?P<T>f16|f16x2)", "{T} {T} {T} {T}", "add_rounding_to_odd(a * b, c)"),  # the product is exact
    (r"add\.rz\.f32", "f32 f32 f32", "round_toward((f64)a + b, 0)"),
    (r"fma\.rm\.f32", "f32 f32 f32 f32", "round_toward(__builtin_fma(a, b, c), -__builtin_inff())"),
    (rf"neg\.{FLOAT}", "{T} {T}", "-a"),
    (rf"abs\.{FLOAT}", "{T} {T}", "__builtin_fabs(a)"),
    (rf"copysign\.{FLOAT}", "{T} {T} {T}", "__builtin_copysign(b, a)"),
    (rf"min\.{FLOAT}", "{T} {T} {T}", "MIN(a, b)"),
    (rf"max\.{FLOAT}", "{T} {T} {T}", "MAX(a, b)"),
    (rf"min\.NaN\.{FLOAT}", "{T} {T} {T}", "IS_NAN(a) || a < b ? a : b"),
    (rf"max\.NaN\.{FLOAT}", "{T} {T} {T}", "IS_NAN(a) || a > b ? a : b"),
    (rf"rcp{RN_OR_APPROX}\.{FLOAT}", "{T} {T}", "1 / a"),
    (rf"sqrt{RN_OR_APPROX}\.{FLOAT}", "{T} {T}", "__builtin_sqrt(a)"),
    (r"rsqrt\.approx\.f32", "f32 f32", "1 / __builtin_sqrtf(a)"),
    (r"ex2\.approx\.(?P<T>f32|f16|f16x2)", "{T} {T}", "__builtin_exp2f(a)"),
    (r"lg2\.approx\.f32", "f32 f32", "__builtin_log2f(a)"),
    (r"(?P<function>sin|cos|tanh)\.approx\.f32", "f32 f32", "__builtin_{function}f(a)"),
    (r"testp\.finite\.(?P<T>f32|f64)", "pred {T}", "__builtin_isfinite(a)"),
    # Conversions that C does as PTX does. Those from floats to integral values are in `_match_rounding`.
    (r"cvt\.(?P<to>[su]\d+)\.(?P<T>[su]\d+)", "{to} {T}", "a"),
    (rf"cvt{OPTIONAL_RN}\.(?P<to>f16|f32|f64)\.(?P<T>[suf]\d+)", "{to} {T}", "a"),
]
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
RELATIONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
ROUNDINGS = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
ATOMICS = {"add": "a + b", "min": "MIN(a, b)", "max": "MAX(a, b)", "and": "a & b", "or": "a | b", "xor": "a ^ b"}
ATOMICS |= {"exch": "b", "cas": "a == b ? c : a"}
CONTROL = {
    "bra": Kind.BRANCH,
    "bra.uni": Kind.BRANCH,
    "bar.sync": Kind.BARRIER,
    "barrier.sync": Kind.BARRIER,
    "ret": Kind.EXIT,
    "exit": Kind.EXIT,
}


@functools.cache
def compile_opcode(opcode, widths):
    """Return the kind of `opcode` and its C function's address. `widths` has each operand's register count."""
    if opcode in CONTROL and widths in ((), (1,)):
        return CONTROL[opcode], None
    for kind, generate in GENERATORS:
        if (body := generate(opcode, widths)) is not None:
            return kind, ctypes.cast(compile_and_load(SOURCE.format(body=body)).run, ctypes.c_void_p).value
    raise CudaError(Status.NotSupported, f"the software GPU does not support the instruction {opcode}")


def _generate_arithmetic(opcode, widths):
    base_opcode = opcode.replace(".ftz", "")
    if re.search(r"\.sat\.f(16|32)", base_opcode):
        base_opcode = base_opcode.replace(".sat", "")
    match = _match_formula(base_opcode) or _match_comparison(base_opcode) or _match_rounding(base_opcode)
    if match is None or widths != (1,) * len(match[0]):
        return None
    (result_type, *operand_types), formula = match
    flush = "flush_to_zero" if ".ftz" in opcode else ""

    # f16 operands and results are converted for the whole warp at once, which is several times faster than per lane.
    setup, loads = "", ""
    for index, (name, kind) in enumerate(zip("abcd", operand_types, strict=False), 1):
        if kind.startswith("f16"):
            setup += f"Halves {name}_halves; widen_halves({name}_halves, OPERAND({index})); "
            loads += f"f32 {name} = {name}_halves[2 * lane + {'half' if kind == 'f16x2' else 0}]; "
        else:
            loads += f"{kind} {name} = {flush if kind == 'f32' else ''}(get_{kind}(OPERAND({index}), lane)); "
    if ".sat" in opcode:
        formula = f"SATURATE({formula})"
    if result_type.startswith("f16") and "f64" not in operand_types:  # f64 must not be rounded to f32 first
        loop = f"EACH_LANE for (int half = 0; half < {2 if result_type == 'f16x2' else 1}; half++)"
        setup += "Halves halves = {0}; "
        loop += f" {{ {loads} halves[2 * lane + half] = {formula}; }} narrow_halves(&result, halves);"
    else:
        value = f"{flush if result_type == 'f32' else ''}({formula})"
        loop = f"EACH_LANE {{ {loads} set_{result_type}(&result, lane, {value}); }}"
    # Only a conversion may write a narrow integer to a wide register.
    is_wide = result_type.endswith("64") or (opcode.startswith("cvt") and result_type[0] in "su")
    return f"Register result; {setup} {loop} write_back(warp, OPERAND(0), &result, {int(is_wide)});"


def _match_formula(opcode):
    for pattern, types, formula in FORMULAS:
        if parts := re.fullmatch(pattern, opcode):
            return types.format(**parts.groupdict()).split(), formula.format(**parts.groupdict())
    return None


def _match_comparison(opcode):
    """Match a `setp` `opcode`. A comparison with NaN is false, unless its name ends in `u`."""
    parts = re.fullmatch(rf"setp\.(?P<test>nan|num|(?:{'|'.join(RELATIONS)})u?)\.{ANY}", opcode)
    if parts is None:
        return None
    test, has_nan = parts["test"], "(IS_NAN(a) | IS_NAN(b))"
    if test in ("nan", "num"):
        formula = has_nan if test == "nan" else f"!{has_nan}"
    else:
        relation = f"(a {RELATIONS[test[:2]]} b)"
        formula = f"{has_nan} | {relation}" if test.endswith("u") else f"!{has_nan} & {relation}"
    return ["pred", parts["T"], parts["T"]], formula


def _match_rounding(opcode):
    """Match a `cvt` `opcode` that rounds to an integral value. An integer result saturates, and NaN becomes 0."""
    parts = re.fullmatch(r"cvt\.(?P<rounding>r[nzmp]i)\.(?P<to>[suf](?P<bits>\d+))\.(?P<T>f16|f32|f64)", opcode)
    if parts is None:
        return None
    to, bits = parts["to"], int(parts["bits"])
    formula = f"__builtin_{ROUNDINGS[parts['rounding']]}(a)"
    if to[0] != "f":
        low, high = (0, 2**bits - 1) if to[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        formula = f"IS_NAN(a) ? 0 : a <= {low}. ? ({to}){low}. : a >= {high}. ? ({to}){high}ull : ({to}){formula}"
    return [to, parts["T"]], formula


def _generate_packing(opcode, widths):
    """Generate an `opcode` that packs or unpacks a register's two halves, the lower half first."""
    if opcode == "cvt.rn.f16x2.f32":  # the upper half first
        loop = "for (int half = 0; half < 2; half++) EACH_LANE x[2 * lane + half] = get_f32(OPERAND(2 - half), lane);"
        return f"Register result; Halves x; {loop} narrow_halves(&result, x); write_back(warp, OPERAND(0), &result, 0);"
    if opcode not in ("mov.b32", "mov.b64"):
        return None
    bits = int(opcode[-2:])
    half, is_wide = bits // 2, int(bits == 64)
    if widths == (1, 2):
        value = f"get_u{half}(OPERAND(1), lane) | (u{bits})get_u{half}(OPERAND(2), lane) << {half}"
        lane_code = f"set_u{bits}(&result, lane, {value});"
        return f"Register result; EACH_LANE {lane_code} write_back(warp, OPERAND(0), &result, {is_wide});"
    if widths == (2, 1):
        lane_code = f"set_u{half}(&result, lane, get_u{bits}(&source, lane) >> n * {half});"
        loop = f"for (int n = 0; n < 2; n++) {{ EACH_LANE {lane_code} write_back(warp, OPERAND(n), &result, 0); }}"
        return f"Register result, source = *OPERAND(2); {loop}"
    return None


def _generate_memory_access(opcode, widths):
    start = rf"{QUALIFIERS}{SPACE}{QUALIFIERS}"
    if parts := re.fullmatch(rf"(?P<action>ld|st){start}(?:\.v(?P<count>[24]))?\.(?P<T>[subf]\d+)", opcode):
        macro = "LOAD" if parts["action"] == "ld" else "STORE"
        return f"{macro}({_get_address_space(parts)}, {parts['T']}, {parts['count'] or 1})"
    if parts := re.fullmatch(rf"(?P<action>atom|red){start}\.(?P<update>{'|'.join(ATOMICS)})\.{ANY}", opcode):
        has_result = int(parts["action"] == "atom")
        return f"ATOMIC({_get_address_space(parts)}, {parts['T']}, {has_result}, {ATOMICS[parts['update']]})"
    return 'raise_fault(warp, 0, "trap", 0);' if opcode == "trap" else None


def _get_address_space(parts):
    return "SPACE_global" if parts["space"] == "const" else f"SPACE_{parts['space'] or 'generic'}"


def _generate_warp_wide(opcode, widths):
    if parts := re.fullmatch(r"shfl\.sync\.(up|down|bfly|idx)\.b32", opcode):
        return f"shuffle(warp, instruction, SHUFFLE_{parts[1]}, {widths[0] - 1});"
    if parts := re.fullmatch(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16", opcode):
        return f"load_matrices(warp, instruction, {parts[1]}, {int(bool(parts[2]))});"
    if parts := re.fullmatch(r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.f16\.f16\.f32", opcode):
        return f"multiply_matrices(warp, instruction, {parts[1]});"
    return "" if opcode == "bar.warp.sync" else None


GENERATORS = [
    (Kind.PLAIN, _generate_arithmetic),
    (Kind.PLAIN, _generate_packing),
    (Kind.PLAIN, _generate_memory_access),
    (Kind.WARP_WIDE, _generate_warp_wide),
]
