"""The ``lanes`` of ``row`` for numba: 16 float32 values as one LLVM vector.

numba's own vectoriser fails on ``exp``, on a maximum and on a loop that breaks, and does not
vectorise a row of ten. LLVM splits these vectors to fit AVX2 or NEON. The order of additions is
fixed, so a row's result does not depend on its position in a batch.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy import float32

LANE_COUNT = 16
exp, log1p, sqrt, arctan2 = math.exp, math.log1p, math.sqrt, math.atan2
inline = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"}, _nrt=False)

_FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INTS = ir.VectorType(ir.IntType(32), LANE_COUNT)
_BITS = ir.VectorType(ir.IntType(1), LANE_COUNT)
_LANE_INDICES = ir.Constant(_INTS, list(range(LANE_COUNT)))


class _Vector(types.Type):
    def __init__(self, name: str, llvm_type: ir.VectorType) -> None:
        self.llvm_type = llvm_type
        super().__init__(name)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


_VALUES = _Vector("LaneValues", _FLOATS)
_MASK = _Vector("LaneMask", _BITS)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(_INTS, order))


def _broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANE_COUNT), None)
    return _shuffle(
        builder, builder.insert_element(empty, scalar, ir.IntType(32)(0)), [0] * LANE_COUNT
    )


def _call_llvm(builder: Any, name: str, *operands: Any) -> Any:
    signature = ir.FunctionType(_FLOATS, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _lower(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """Return an intrinsic's signature and code. `emit` gets float32 arguments as vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [_broadcast(builder, v) if v.type == ir.FloatType() else v for v in values]
        return emit(builder, *vectors)

    return result(*arguments), generate


def _define_unary_intrinsic(result: Any, emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, value: _lower(result, (value,), emit))


def _define_binary_intrinsic(result: Any, emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, left, right: _lower(result, (left, right), emit))


def _define_operator(symbol: Any, result: Any, emit: Callable[..., Any]) -> None:
    operation = _define_binary_intrinsic(result, emit)

    @overload(symbol, jit_options={"forceinline": True})
    def _(left: Any, right: Any) -> Any:
        def apply(left: Any, right: Any) -> Any:
            return operation(left, right)

        return apply if isinstance(left, _Vector) or isinstance(right, _Vector) else None


def _add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right, flags=["contract"])


def _maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _define_reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for step in (8, 4, 2, 1):
            partners = _shuffle(builder, vector, [lane ^ step for lane in range(LANE_COUNT)])
            vector = combine(builder, vector, partners)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return _define_unary_intrinsic(types.float32, emit)


def _emit_column_indices(builder: Any, start: Any) -> Any:
    return builder.add(_broadcast(builder, builder.trunc(start, ir.IntType(32))), _LANE_INDICES)


_define_operator(operator.add, _VALUES, _add)
_define_operator(operator.sub, _VALUES, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_define_operator(operator.mul, _VALUES, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_define_operator(operator.truediv, _VALUES, lambda b, x, y: b.fdiv(x, y))
_define_operator(operator.lt, _MASK, lambda b, x, y: b.fcmp_ordered("<", x, y))
_define_operator(operator.gt, _MASK, lambda b, x, y: b.fcmp_ordered(">", x, y))
_define_operator(operator.eq, _MASK, lambda b, x, y: b.fcmp_ordered("==", x, y))
_define_operator(operator.ne, _MASK, lambda b, x, y: b.fcmp_unordered("!=", x, y))
_define_operator(operator.or_, _MASK, lambda b, x, y: b.or_(x, y))

fill = _define_unary_intrinsic(_VALUES, lambda b, value: value)
get_column_indices = _define_unary_intrinsic(
    _VALUES, lambda b, start: b.sitofp(_emit_column_indices(b, start), _FLOATS)
)
vector_sqrt = _define_unary_intrinsic(
    _VALUES, lambda b, x: _call_llvm(b, f"llvm.sqrt.v{LANE_COUNT}f32", x)
)
maximum = _define_binary_intrinsic(_VALUES, _maximum)
reduce_sum = _define_reduction(_add)
reduce_max = _define_reduction(_maximum)
reduce_any = _define_unary_intrinsic(
    types.boolean,
    lambda b, mask: b.icmp_unsigned(
        "!=", b.bitcast(mask, ir.IntType(LANE_COUNT)), ir.IntType(LANE_COUNT)(0)
    ),
)
_low_bits_to_exponent = _define_unary_intrinsic(
    _VALUES, lambda b, x: b.bitcast(b.shl(b.bitcast(x, _INTS), _INTS([23] * LANE_COUNT)), _FLOATS)
)


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    return _lower(_VALUES, (mask, chosen, other), lambda b, *values: b.select(*values))


@intrinsic
def load(_: Any, array: Any, row: Any, start: Any, width: Any, padding: Any) -> Any:
    """Load columns from `start` of the row at offset `row`, with `padding` beyond `width`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flat, row, start, width, padding = values
        data = context.make_array(signature.args[0])(context, builder, flat).data
        pointer = builder.bitcast(
            builder.gep(data, [builder.add(row, start)]), _FLOATS.as_pointer()
        )
        remaining = _broadcast(builder, builder.trunc(builder.sub(width, start), ir.IntType(32)))
        mask = builder.icmp_signed("<", _LANE_INDICES, remaining)
        name, alignment = f"llvm.masked.load.v{LANE_COUNT}f32.p0", ir.IntType(32)(4)
        return _call_llvm(builder, name, pointer, alignment, mask, _broadcast(builder, padding))

    return _VALUES(array, types.int64, types.int64, types.int64, types.float32), generate


# Adding this rounds to an integer, and leaves that plus the exponent bias in the low bits.
_ROUNDING_CONSTANT = float32(1.5 * 2**23 + 127)
_EXP_COEFFICIENTS = tuple(float32(1 / math.factorial(power)) for power in range(7, -1, -1))
# Fitted to arctan(t) / t as a polynomial in t squared on [0, 1], highest power first.
_ARCTAN_COEFFICIENTS = tuple(
    map(
        float32,
        (
            -0.00466805,
            0.02416362,
            -0.05936347,
            0.09905837,
            -0.14016486,
            0.19969216,
            -0.33331958,
            0.99999990,
        ),
    )
)


@inline
def _evaluate_polynomial(coefficients: Any, value: Any) -> Any:
    result = fill(coefficients[0])
    for term in range(1, len(coefficients)):
        result = result * value + coefficients[term]
    return result


@inline
def exp_nonpositive(power: Any) -> Any:
    """Return ``exp`` for -87 to 0, as 2**n times the series of the remainder."""
    rounded = power * float32(1 / math.log(2)) + _ROUNDING_CONSTANT
    exponent = rounded - _ROUNDING_CONSTANT
    # ln 2 in two parts, so that the first product is exact.
    remainder = (
        power - exponent * float32(0.693359375) - exponent * float32(math.log(2) - 0.693359375)
    )
    return _evaluate_polynomial(_EXP_COEFFICIENTS, remainder) * _low_bits_to_exponent(rounded)


@inline
def vector_arctan2(y: Any, x: Any) -> Any:
    """Return ``arctan2`` for a positive `y`, with a relative error of 1e-6, faster than libm."""
    magnitude = maximum(x, float32(0) - x)
    is_steep = y > magnitude
    ratio = where(is_steep, magnitude, y) / where(is_steep, y, magnitude)
    acute = _evaluate_polynomial(_ARCTAN_COEFFICIENTS, ratio * ratio) * ratio
    acute = where(is_steep, float32(math.pi / 2) - acute, acute)
    return where(x < float32(0), float32(math.pi) - acute, acute)


@inline
def is_first_lane() -> bool:
    return True


@inline
def get_row_offset() -> int:
    return 0


@inline
def get_row_step() -> int:
    return 1
