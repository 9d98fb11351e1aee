"""SIMD vectors of 1, 4, 8 or 16 floats as a numba type.

Numba does not vectorize a loop over four factors. With this type, kernels use ordinary arithmetic,
which LLVM lowers to AVX-512, AVX2, SSE or NEON. A scalar operand is broadcast to every lane. A
quarter is a group of four consecutive lanes of a 16-lane vector.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ffmcli.kernels.intrinsics import INT32, emit_address, emit_call
from ffmcli.kernels.jit import inline

LANES = 16
Vector = Any  # for annotations: only compiled code can hold one


class VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.width))


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def _broadcast_arguments(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return `arguments` with each scalar broadcast to the width of the result vector."""
    vectors = []
    for value, value_type in zip(arguments, signature.args, strict=True):
        if not isinstance(value_type, VectorType):
            scalar = context.cast(builder, value, value_type, types.float32)
            value = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
            value = _emit_shuffle(builder, value, value, [0] * signature.return_type.width)
        vectors.append(value)
    return vectors


def _register_lanewise(function: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """Register `function` with numba as an elementwise operation on vectors and scalars."""

    def infer_type(*value_types: Any) -> Any:
        return next(
            (value_type for value_type in value_types if isinstance(value_type, VectorType)), None
        )

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.features = context.codegen().magic_tuple()[2].split(",")
        return emit(builder, *_broadcast_arguments(context, builder, signature, arguments))

    typers = (
        lambda a: infer_type(a),
        lambda a, b: infer_type(a, b),
        lambda a, b, c: infer_type(a, b, c),
    )
    type_callable(function)(lambda _: typers[arity - 1])
    for vector_position in range(arity):
        trailing_types = [types.Any] * (arity - vector_position - 1)
        lower_builtin(function, *[types.Number] * vector_position, VectorType, *trailing_types)(
            lower
        )
    return function


def _define_lanewise(emit: Callable[..., Any]) -> Any:
    """Define an elementwise function from `emit`, which generates its LLVM IR."""
    return _register_lanewise(emit, emit.__code__.co_argcount - 1, emit)


def _emit_intrinsic(builder: Any, name: str, *vectors: Any) -> Any:
    value_type = vectors[0].type
    return emit_call(builder, f"llvm.{name}.v{value_type.count}f32", value_type, list(vectors))


for _operators, _emit in {
    (operator.add, operator.iadd): ir.IRBuilder.fadd,
    (operator.sub, operator.isub): ir.IRBuilder.fsub,
    (operator.mul, operator.imul): ir.IRBuilder.fmul,
    (operator.truediv,): ir.IRBuilder.fdiv,
}.items():
    for _operator in _operators:
        _register_lanewise(_operator, 2, _emit)


@_define_lanewise
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a·b + c, as one fused instruction if the processor has it."""
    return _emit_intrinsic(builder, "fmuladd", a, b, c)


@_define_lanewise
def sqrt(builder: Any, a: Any) -> Any:
    return _emit_intrinsic(builder, "sqrt", a)


@_define_lanewise
def rsqrt(builder: Any, a: Any) -> Any:
    """Return 1/√a. On x86 it is an estimate with at least 12 bits, enough for a step size."""
    width = a.type.count
    if width == LANES and "+avx512f" in builder.features:
        return emit_call(
            builder, "llvm.x86.avx512.rsqrt14.ps.512", a.type, [a, a, ir.IntType(16)(-1)]
        )
    if "+avx" not in builder.features:
        return builder.fdiv(a.type([1.0] * width), _emit_intrinsic(builder, "sqrt", a))
    if width == 8:
        return emit_call(builder, "llvm.x86.avx.rsqrt.ps.256", a.type, [a])
    if width == LANES:
        halves = [_emit_shuffle(builder, a, a, range(offset, offset + 8)) for offset in (0, 8)]
        low, high = (
            emit_call(builder, "llvm.x86.avx.rsqrt.ps.256", half.type, [half]) for half in halves
        )
        return _emit_shuffle(builder, low, high, range(LANES))
    sse_vector = _emit_shuffle(builder, a, a, [lane % width for lane in range(4)])
    sse_vector = emit_call(builder, "llvm.x86.sse.rsqrt.ps", sse_vector.type, [sse_vector])
    return _emit_shuffle(builder, sse_vector, sse_vector, range(width))


@_define_lanewise
def clip(builder: Any, a: Any, low: Any, high: Any) -> Any:
    """Clamp `a` to [`low`, `high`]. NaN stays NaN."""
    a = builder.select(builder.fcmp_ordered("<", a, low), low, a)
    return builder.select(builder.fcmp_ordered(">", a, high), high, a)


@_define_lanewise
def mask_by_nonzero(builder: Any, mask: Any, value: Any) -> Any:
    """Return `value` in the lanes where `mask` is nonzero, and zero in the others."""
    zero = mask.type(None)
    return builder.select(builder.fcmp_unordered("!=", mask, zero), value, zero)


@_define_lanewise
def _compute_power_of_two(builder: Any, rounded: Any) -> Any:
    """Return 2ⁿ, given a float whose lowest bits contain n + 127."""
    words = ir.VectorType(INT32, rounded.type.count)
    shifted = builder.shl(builder.bitcast(rounded, words), words([23] * words.count))
    return builder.bitcast(shifted, rounded.type)


@inline
def exp(x: Vector) -> Vector:
    """Return eˣ to float32 precision, with x clamped to ±80, as 2ⁿ·eʳ with |r| < 0.35."""
    x = clip(x, -80.0, 80.0)
    rounding_bias = 1.5 * 2**23 + 127
    rounded = fma(x, 1.4426950408889634, rounding_bias)
    n = rounded - rounding_bias
    r = fma(n, 2.1219444e-4, fma(n, -0.693359375, x))  # ln 2 in two parts, the first exact
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    return fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0) * _compute_power_of_two(rounded)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


def _build_splat(width: int) -> Any:
    def broadcast_scalar(_: Any, scalar: Any) -> Any:
        return VectorType(width)(scalar), lambda *lowering: _broadcast_arguments(*lowering)[0]

    return intrinsic(broadcast_scalar)


splat_single, splat_quarter, splat_half, splat = map(_build_splat, (1, 4, 8, LANES))


def _emit_vector_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    vector = signature.args[2]
    first = emit_address(context, builder, signature, arguments, vector.width)
    return builder.bitcast(first, context.get_value_type(vector).as_pointer())


@intrinsic
def load_like(_: Any, array: Any, offset: Any, template: Any) -> Any:
    """Load a vector as wide as `template` from `array`, starting at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_vector_address(context, builder, signature, arguments), align=4)

    return template(array, offset, template), emit


@inline
def load_vector(array: Any, offset: int) -> Vector:
    """Load `array[offset : offset + 16]`."""
    return load_like(array, offset, splat(0.0))


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _emit_vector_address(context, builder, signature, arguments), align=4
        )

    return types.void(array, offset, vector), emit


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in the same order on every processor."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        while half := sums.type.count // 2:
            low, high = (
                _emit_shuffle(builder, sums, sums, range(offset, offset + half))
                for offset in (0, half)
            )
            sums = builder.fadd(low, high)
        return builder.extract_element(sums, INT32(0))

    return types.float32(vector), emit


def _build_quarter_shuffle(*quarters: int) -> Any:
    """Return an intrinsic that selects four of the eight quarters of two 16-lane vectors."""
    lanes = [4 * quarter_index + lane for quarter_index in quarters for lane in range(4)]

    def select_quarters(_: Any, first: Any, second: Any) -> Any:
        return first(first, second), lambda _context, builder, _signature, args: _emit_shuffle(
            builder, args[0], args[1], lanes
        )

    return intrinsic(select_quarters)


_replace_quarter_0, _replace_quarter_1 = (
    _build_quarter_shuffle(4, 1, 2, 3),
    _build_quarter_shuffle(0, 5, 2, 3),
)
_replace_quarter_2, _replace_quarter_3 = (
    _build_quarter_shuffle(0, 1, 6, 3),
    _build_quarter_shuffle(0, 1, 2, 7),
)

Tile = tuple[Vector, Vector, Vector, Vector]  # 4 by 4 quarters


@intrinsic
def join_quarters(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Concatenate four vectors of four lanes."""

    def emit(context: Any, builder: Any, signature: Any, quarters: Any) -> Any:
        low = _emit_shuffle(builder, quarters[0], quarters[1], range(8))
        high = _emit_shuffle(builder, quarters[2], quarters[3], range(8))
        return _emit_shuffle(builder, low, high, range(LANES))

    return VectorType(LANES)(a, b, c, d), emit


@inline
def subtract_diagonal(tile: Tile, other: Tile) -> Tile:
    """Return `tile` minus the diagonal of `other`, which is quarter i of each vector i."""
    a, b, c, d = tile
    return (
        _replace_quarter_0(a, a - other[0]),
        _replace_quarter_1(b, b - other[1]),
        _replace_quarter_2(c, c - other[2]),
        _replace_quarter_3(d, d - other[3]),
    )
