"""Instructions that Numba has no name for. LLVM lowers each to what the processor has."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES, FLOATS = 64, 32  # the bytes, and the float32 numbers, that are compared at once

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), kind.as_pointer())


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, lanes)(None))


def _load_word(_: Any, data: Any, at: Any) -> Any:
    """The eight bytes from `data[at]` on, with the first one lowest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, _I64), align=1)

    return types.uint64(data, types.int64), emit


def _store_word(_: Any, data: Any, at: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, _I64)
        builder.store(arguments[2], address, align=1)

    return types.void(data, types.int64, types.uint64), emit


def _bytes_between(_: Any, data: Any, at: Any, low: Any, high: Any) -> Any:
    """Bit `k` says whether `low <= data[at + k] <= high`, for `LANES` bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(_I8, LANES)

        loaded = builder.load(_address(context, builder, signature, arguments, vector), align=1)
        above = builder.sub(loaded, _spread(builder, arguments[2], LANES))
        width = _spread(builder, builder.sub(arguments[3], arguments[2]), LANES)
        return builder.bitcast(builder.icmp_unsigned("<=", above, width), _I64)

    return types.uint64(data, types.int64, types.uint8, types.uint8), emit


def _floats_below(_: Any, data: Any, at: Any, limit: Any) -> Any:
    """Bit `k` says whether `data[at + k] < limit`, for `FLOATS` numbers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), FLOATS)
        loaded = builder.load(_address(context, builder, signature, arguments, vector), align=4)
        below = builder.fcmp_ordered("<", loaded, _spread(builder, arguments[2], FLOATS))
        return builder.zext(builder.bitcast(below, ir.IntType(FLOATS)), _I64)

    return types.uint64(data, types.int64, types.float32), emit


def _lowest_bit(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), emit


def _count_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit


def _prefetch(_: Any, data: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, _I8)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])

    return types.void(data, types.int64), emit


load_word = intrinsic(_load_word)
store_word = intrinsic(_store_word)
bytes_between = intrinsic(_bytes_between)
floats_below = intrinsic(_floats_below)
lowest_bit = intrinsic(_lowest_bit)
count_bits = intrinsic(_count_bits)
prefetch = intrinsic(_prefetch)
