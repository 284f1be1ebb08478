"""Raw memory inside kernels. Addresses are int64, and indexing a pointer checks nothing."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

from longtail.kernels.cpu.compiling import helper

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
BYTE_POINTER = ir.IntType(8).as_pointer()


def intrinsic(typer: Callable[..., Any]) -> Any:
    """Numba's `intrinsic`, with constant arguments known while compiling."""
    return numba_intrinsic(prefer_literal=True)(typer)


def _pointer_maker(element: Any) -> Any:
    def pointer(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return intrinsic(pointer)


int8s = _pointer_maker(types.int8)
uint16s = _pointer_maker(types.uint16)
int32s = _pointer_maker(types.int32)
int64s = _pointer_maker(types.int64)
float32s = _pointer_maker(types.float32)


@intrinsic
def on_stack(_: Any, size: Any) -> Any:
    """The address of a constant number of bytes, which last as long as the calling kernel."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        space = cgutils.alloca_once(builder, ir.ArrayType(I64, -(-size.literal_value // 8)))
        return builder.ptrtoint(space, I64)

    return types.int64(size), emit


def record_reader(dtype: np.dtype) -> Any:
    """Makes `read(address, index)`, which gives a record of an array, to read and to write."""

    def record(_: Any, address: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            start = builder.add(args[0], builder.mul(args[1], I64(dtype.itemsize)))
            return builder.inttoptr(start, context.get_value_type(signature.return_type))

        return numba.from_dtype(dtype)(types.int64, types.int64), emit

    return intrinsic(record)


def int64_record(*names: str) -> np.dtype:
    return np.dtype([(name, "i8") for name in names], align=True)


def emit_prefetch(builder: Any, address: Any, level: int = 2) -> None:
    """The second level of cache can await more lines at once than the first."""
    kind = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    pointer = builder.inttoptr(address, BYTE_POINTER)
    builder.call(function, [pointer, I32(0), I32(4 - level), I32(1)])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Starts loading a line from memory. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), emit


@intrinsic
def prefetch_near(_: Any, address: Any) -> Any:
    """The same for a line of scratch space, which the second level already holds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0], level=1)

    return types.void(types.int64), emit


@intrinsic
def add_to(_: Any, counter: Any, amount: Any) -> Any:
    """Adds to the int64 at an address, atomically, and returns what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], I64.as_pointer())
        return builder.atomic_rmw("add", pointer, args[1], "monotonic")

    return types.int64(types.int64, types.int64), emit


@helper
def take_next(counter: int) -> Any:
    return add_to(counter, 1)


@intrinsic
def thread_time(_: Any, clock_gettime: Any, clock: Any) -> Any:
    """Nanoseconds. The C function comes by its address, which kernels on disk may not hold."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        moment = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        kind = ir.FunctionType(I32, [I32, moment.type])
        function = builder.inttoptr(args[0], kind.as_pointer())
        builder.call(function, [builder.trunc(args[1], I32), moment])
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(moment), 2)
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def call(_: Any, kernel: Any, arguments: Any) -> Any:
    """Calls the compiled kernel at an address with a tuple of int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        function = builder.inttoptr(args[0], kind.as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit
