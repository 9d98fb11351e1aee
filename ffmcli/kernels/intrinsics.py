"""Machine instructions that numba does not expose, in portable LLVM IR."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ffmcli.kernels.jit import inline
from ffmcli.kernels.pipeline import emit_array_members

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

to_int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]  # numba's int() does not widen

GOLDEN_RATIO_64 = (
    -0x61C8864680B583EB
)  # 2^64 divided by the golden ratio; its multiples spread evenly


def emit_call(builder: Any, name: str, return_type: Any, arguments: list[Any]) -> Any:
    """Emit a call of an LLVM intrinsic or of a function of the C library."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def emit_address(
    context: Any, builder: Any, signature: Any, arguments: Any, element_count: int
) -> Any:
    """Emit `&array[index]` for a call `f(array, index, ...)` that accesses `element_count` items.

    A negative `index` does not wrap around. NUMBA_BOUNDSCHECK checks the whole range.
    """
    data, size = emit_array_members(context, builder, signature.args[0], arguments[0])
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    if element_count and context.enable_boundscheck:
        for end in (index, builder.add(index, index.type(element_count - 1))):
            cgutils.do_boundscheck(context, builder, end, size)
    return builder.gep(data, [index])


def _build_lowering(instruction: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
    """Return a lowering that emits one `instruction` on the call's arguments and `constants`."""
    return lambda _context, builder, _signature, args: instruction(builder, *args, *constants)


def _build_element_lowering(element_count: int, emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a lowering of `f(array, index, *rest)` that calls `emit(builder, pointer, *rest)`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = emit(
            builder,
            emit_address(context, builder, signature, arguments, element_count),
            *arguments[2:],
        )
        return None if signature.return_type == types.void else result

    return lower


@intrinsic
def get_element(_: Any, array: Any, index: Any) -> Any:
    """Return `array[index]` without negative-index wraparound, for inner loops."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_address(context, builder, signature, arguments, 1)
        return context.unpack_value(builder, array.dtype, pointer)

    return array.dtype(array, index), emit


@intrinsic
def set_element(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Set `array[index] = value` without negative-index wraparound."""
    return types.void(array, index, array.dtype), _build_element_lowering(
        1, lambda builder, pointer, operand: builder.store(operand, pointer)
    )


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of `array[index]`. An out-of-bounds `index` is safe."""

    def emit(builder: Any, pointer: Any) -> None:
        line = builder.bitcast(pointer, cgutils.voidptr_t)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, INT32(0), INT32(3), INT32(1)])

    return types.void(array, index), _build_element_lowering(0, emit)


def _build_word_loader(element_count: int) -> Any:
    """Return an intrinsic that loads `element_count` elements as one little-endian int64."""
    emit = _build_element_lowering(
        element_count,
        lambda builder, pointer: builder.load(
            builder.bitcast(pointer, INT64.as_pointer()), align=1
        ),
    )
    return intrinsic(lambda _, array, index: (types.int64(array, index), emit))


load_eight_bytes, load_two_words = _build_word_loader(8), _build_word_loader(2)


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of `word`, or 64 if it is 0."""
    return types.int64(types.int64), _build_lowering(ir.IRBuilder.cttz, cgutils.false_bit)


@intrinsic
def shift_right(_: Any, word: Any, bit_count: Any) -> Any:
    """Shift `word` right logically. Numba promotes mixed signed and unsigned operands to float."""
    return types.int64(types.int64, types.int64), _build_lowering(ir.IRBuilder.lshr)


@intrinsic
def float_from_bits(_: Any, word: Any) -> Any:
    return types.float32(types.uint32), _build_lowering(ir.IRBuilder.bitcast, ir.FloatType())


@intrinsic
def float_to_bits(_: Any, value: Any) -> Any:
    return types.uint32(types.float32), _build_lowering(ir.IRBuilder.bitcast, INT32)


@intrinsic
def load_acquire(_: Any, array: Any, index: Any) -> Any:
    """Load an int64 atomically, with acquire ordering."""
    return types.int64(array, index), _build_element_lowering(
        1, lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8)
    )


@intrinsic
def store_release(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store an int64 atomically, with release ordering."""
    emit = _build_element_lowering(
        1, lambda builder, pointer, operand: builder.store_atomic(operand, pointer, "release", 8)
    )
    return types.void(array, index, types.int64), emit


@intrinsic
def exchange_element(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store an int64 atomically, and return the previous value."""
    emit = _build_element_lowering(
        1, lambda builder, pointer, operand: builder.atomic_rmw("xchg", pointer, operand, "acq_rel")
    )
    return types.int64(array, index, types.int64), emit


@intrinsic
def yield_core(_: Any) -> Any:
    """Yield the CPU to another thread."""
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return types.int32(), lambda _context, builder, *_: emit_call(builder, name, INT32, [])


@inline
def hash_splitmix64(word: int) -> int:
    """Return the 64-bit SplitMix64 hash of `word` (Steele et al. 2014)."""
    mixed = to_int64(word) * GOLDEN_RATIO_64
    mixed = (mixed ^ shift_right(mixed, 30)) * -0x40A7B892E31B1A47
    mixed = (mixed ^ shift_right(mixed, 27)) * -0x6B2FB644ECCEEE15
    return mixed ^ shift_right(mixed, 31)


@inline
def hash_to_uniform(word: int) -> float:
    """Return a pseudorandom float in [0, 1) that depends only on `word`."""
    return shift_right(hash_splitmix64(word), 11) * 2.0**-53
