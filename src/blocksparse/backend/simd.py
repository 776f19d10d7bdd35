"""SIMD vectors on the CPU: eight float64, which LLVM splits to fit the host's registers.

Numba does not vectorize loops as short as the width of a Gaussian, so kernels use explicit vectors.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8
VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
INTEGERS = ir.VectorType(ir.IntType(64), WIDTH)
FUSABLE = ("contract",)

EXP_LIMIT = 700.0
EXP_DEGREE = 12  # of the Taylor series on |x| <= ln(2) / 2, which is then exact to rounding
ROUNDING_SHIFT = 1.5 * 2.0**52  # adding this leaves the nearest integer in the low bits


class VectorType(numba.types.Type):
    def __init__(self) -> None:
        super().__init__(name="simd_vector")


vector = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, dtype: Any) -> None:
        super().__init__(manager, dtype, VECTOR)


def _make_splat(value: float, dtype: Any = VECTOR) -> Any:
    return ir.Constant(dtype, [value] * WIDTH)


def _broadcast_value(context: Any, builder: Any, value: Any, dtype: Any) -> Any:
    if dtype == vector:
        return value
    scalar = context.cast(builder, value, dtype, numba.float64)
    first = builder.insert_element(_make_splat(0.0), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _make_splat(0, ir.VectorType(ir.IntType(32), WIDTH)))


def _make_ir_emitter(operation: Callable[..., Any]) -> Callable[..., Any]:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = (_broadcast_value(context, builder, *x) for x in zip(values, signature.args, strict=True))
        return operation(builder, *operands)

    return emit_ir


def _call_llvm(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    dtype = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, dtype, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(function, values, **flags)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    emit_ir = _make_ir_emitter(lambda b, x, y: getattr(b, instruction)(x, y, flags=FUSABLE))
    type_callable(function)(lambda context: lambda left, right: vector if vector in (left, right) else None)
    number = numba.types.Number
    for types in (VectorType, VectorType), (VectorType, number), (number, VectorType):
        lower_builtin(function, *types)(emit_ir)


for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, _name), f"f{_name}")
    _define_operator(getattr(operator, f"i{_name}"), f"f{_name}")


def _get_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), VECTOR.as_pointer())


@intrinsic
def simd_iota(typing: Any) -> Any:
    return vector(), lambda context, builder, signature, values: ir.Constant(VECTOR, list(range(WIDTH)))


@intrinsic
def simd_load(typing: Any, array: Any, index: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_get_address(context, builder, signature, values), align=8, typ=VECTOR)

    return (vector(array, numba.intp), emit_ir) if array.dtype == numba.float64 else None


def _make_store(accumulate: bool) -> Any:
    @intrinsic
    def store_vector(typing: Any, array: Any, index: Any, value: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address = _get_address(context, builder, signature, values)
            result = _broadcast_value(context, builder, values[2], value)
            if accumulate:
                result = builder.fadd(builder.load(address, align=8, typ=VECTOR), result, flags=FUSABLE)
            builder.store(result, address, align=8)
            return context.get_dummy_value()

        return (numba.void(array, numba.intp, value), emit_ir) if array.dtype == numba.float64 else None

    return store_vector


simd_store, simd_add = _make_store(accumulate=False), _make_store(accumulate=True)


@intrinsic
def simd_sum(typing: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = ir.DoubleType()(-0.0)
        return _call_llvm(builder, "vector.reduce.fadd", zero.type, zero, values[0], fastmath=("reassoc",))

    return numba.float64(vector), emit_ir


@intrinsic
def simd_exp(typing: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            # Numba adds fast-math flags to instructions without any, which would undo the rounding.
            return builder.fadd(builder.fmul(a, b, flags=FUSABLE), c, flags=FUSABLE)

        x = values[0]
        for comparison, limit in (("<", _make_splat(-EXP_LIMIT)), (">", _make_splat(EXP_LIMIT))):
            x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
        rounding_sum = multiply_add(x, _make_splat(1 / math.log(2)), _make_splat(ROUNDING_SHIFT))
        power = builder.fsub(rounding_sum, _make_splat(ROUNDING_SHIFT), flags=FUSABLE)
        remainder = multiply_add(power, _make_splat(-math.log(2)), x)
        # Estrin's scheme has a third of the latency of Horner's.
        terms = [_make_splat(1 / math.factorial(k)) for k in range(EXP_DEGREE + 1)]
        while len(terms) > 1:
            pairs = (terms[k : k + 2] for k in range(0, len(terms), 2))
            terms = [
                multiply_add(pair[1], remainder, pair[0]) if len(pair) == 2 else pair[0] for pair in pairs
            ]
            remainder = builder.fmul(remainder, remainder, flags=FUSABLE)
        exponent = builder.add(builder.bitcast(rounding_sum, INTEGERS), _make_splat(1023, INTEGERS))
        scale = builder.bitcast(builder.shl(exponent, _make_splat(52, INTEGERS)), VECTOR)
        return builder.fmul(terms[0], scale, flags=FUSABLE)

    return vector(vector), emit_ir


@intrinsic
def simd_rsqrt(typing: Any, value: Any) -> Any:
    return vector(value), _make_ir_emitter(
        lambda b, x: b.fdiv(_make_splat(1.0), _call_llvm(b, "sqrt", VECTOR, x))
    )


@intrinsic
def simd_round(typing: Any, value: Any) -> Any:
    return vector(value), _make_ir_emitter(lambda b, x: _call_llvm(b, "rint", VECTOR, x))


@intrinsic
def simd_maximum(typing: Any, left: Any, right: Any) -> Any:
    return vector(left, right), _make_ir_emitter(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def simd_where(typing: Any, condition: Any, left: Any, right: Any) -> Any:
    def select_elements(builder: Any, condition: Any, left: Any, right: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", condition, _make_splat(0.0)), left, right)

    return vector(condition, left, right), _make_ir_emitter(select_elements)


@intrinsic
def simd_any(typing: Any, condition: Any) -> Any:
    def has_positive(builder: Any, condition: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered(">", condition, _make_splat(0.0)), ir.IntType(WIDTH))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return numba.boolean(condition), _make_ir_emitter(has_positive)


def _get_element_addresses(context: Any, builder: Any, signature: Any, values: Any) -> list[tuple[Any, Any]]:
    start = builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])
    offsets = builder.fptosi(values[2], ir.VectorType(ir.IntType(32), WIDTH))
    element_indices = [ir.IntType(32)(k) for k in range(WIDTH)]
    return [(k, builder.gep(start, [builder.extract_element(offsets, k)])) for k in element_indices]


@intrinsic
def simd_gather(typing: Any, array: Any, index: Any, offsets: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = _make_splat(0.0)
        for element_index, address in _get_element_addresses(context, builder, signature, values):
            result = builder.insert_element(result, builder.load(address), element_index)
        return result

    return (vector(array, numba.intp, vector), emit_ir) if array.dtype == numba.float64 else None


@intrinsic
def simd_scatter(typing: Any, array: Any, index: Any, offsets: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for element_index, address in _get_element_addresses(context, builder, signature, values):
            term = builder.extract_element(values[3], element_index)
            builder.store(builder.fadd(builder.load(address), term, flags=FUSABLE), address)
        return context.get_dummy_value()

    return (numba.void(array, numba.intp, vector, vector), emit_ir) if array.dtype == numba.float64 else None


@intrinsic(prefer_literal=True)
def simd_array(typing: Any, size: Any, dtype: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, VECTOR, size=size.literal_value)

    is_supported = isinstance(size, numba.types.IntegerLiteral) and dtype.dtype == numba.float64
    return (numba.types.CPointer(vector)(size, dtype), emit_ir) if is_supported else None


INTRINSICS = {"SIMD_WIDTH": WIDTH} | {name: x for name, x in globals().items() if name.startswith("simd_")}
