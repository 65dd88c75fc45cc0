"""A SIMD vector of 32 floats as a Numba type. LLVM maps it to the CPU's vector registers, whatever their width.

Numba does not vectorize loops as short as a token's channels, and its `exp` is a scalar call.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import float32, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 32
FLOAT_VECTOR, INT_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
FMA_FLAGS = ("contract",)  # allow fused multiply-add
LOG2_E = math.log2(math.e)
MIN_EXPONENT = -60.0  # 2**-60 is negligible, and far above the slow subnormal numbers
MANTISSA_BITS = 23
ROUNDING_CONSTANT = 1.5 * 2**MANTISSA_BITS  # adding it rounds to an integer, held in the low mantissa bits


class SimdVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("SimdVector")


SimdVector = SimdVectorType()


@register_model(SimdVectorType)
class SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: SimdVectorType) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), FLOAT_VECTOR.as_pointer())


def _to_vector(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    """Broadcast `value` to every lane if it is a scalar."""
    if numba_type == SimdVector:
        return value
    first = builder.insert_element(
        FLOAT_VECTOR(None), context.cast(builder, value, numba_type, float32), ir.IntType(32)(0)
    )
    return builder.shuffle_vector(first, first, INT_VECTOR(None))


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Load a vector from the contiguous FP32 `array`, at `offset` elements."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, array, *values), align=4)

    return SimdVector(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_vector_pointer(context, builder, array, *values[:2]), align=4)

    return types.void(array, types.intp, SimdVector), generate


@intrinsic
def reduce_sum(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), FLOAT_VECTOR])
        reduce_fadd = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.vector.reduce.fadd.v{LANES}f32"
        )
        return builder.call(reduce_fadd, [ir.FloatType()(-0.0), *values], fastmath=("reassoc",))

    return float32(SimdVector), generate


def _make_binary_intrinsic(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Wrap `emit` as an intrinsic of two operands, each a vector or a scalar."""

    @intrinsic
    def apply_operator(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = (_to_vector(context, builder, *typed) for typed in zip(signature.args, values, strict=True))
            return emit(builder, *operands)

        return SimdVector(left, right), generate

    return apply_operator


def _overload_operator(symbol: Any, instruction: str) -> None:
    apply_operator = _make_binary_intrinsic(
        lambda builder, left, right: getattr(builder, instruction)(left, right, flags=FMA_FLAGS)
    )

    @overload(symbol)
    def select_implementation(left: Any, right: Any) -> Any:
        def call_intrinsic(left: Any, right: Any) -> Any:
            return apply_operator(left, right)

        return call_intrinsic if SimdVector in (left, right) else None


for _symbol, _instruction in {"add": "fadd", "iadd": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _overload_operator(getattr(operator, _symbol), _instruction)

# A NaN in the right operand propagates.
maximum = _make_binary_intrinsic(
    lambda builder, left, right: builder.select(builder.fcmp_ordered(">", left, right), left, right)
)


def _add_to_exponent(builder: Any, value: Any, rounded: Any) -> Any:
    exponent = builder.shl(builder.bitcast(rounded, INT_VECTOR), INT_VECTOR([MANTISSA_BITS] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, INT_VECTOR), exponent), FLOAT_VECTOR)


_scale_by_power_of_two = _make_binary_intrinsic(_add_to_exponent)


@njit(inline="always")
def exp2(x: Any) -> Any:
    """Return 2**x for `x` <= 0, by a Taylor series of the fractional part. The maximum relative error is 3e-6."""
    x = maximum(MIN_EXPONENT, x)
    rounded = x + ROUNDING_CONSTANT
    f = x - (rounded - ROUNDING_CONSTANT)
    series = ((((f * 1.3333558e-3 + 9.6181291e-3) * f + 5.5504109e-2) * f + 0.24022651) * f + 0.69314718) * f + 1.0
    return _scale_by_power_of_two(series, rounded)
