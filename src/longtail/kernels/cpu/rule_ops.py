"""Compiles a rule's program into operations on one row. Each takes a `RowTask`'s token."""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from longtail.core import counts
from longtail.kernels.catalog import MAX_FIELDS, Signature
from longtail.kernels.cpu.compiling import spec_for
from longtail.kernels.cpu.pointers import F32, F64, I32, I64, intrinsic
from longtail.kernels.cpu.row_ops import ORIGIN, TOTAL
from longtail.kernels.cpu.vectors import (
    FUSABLE,
    RowOrigin,
    RowSum,
    Tile,
    last_tiles,
    prefetch_bytes,
    rounding_key,
    tiles,
    whole_tiles,
)
from longtail.rules.program import Instruction
from longtail.rules.values import Level

_PLANES = types.UniTuple(types.int64, MAX_FIELDS)
_BINARY = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_FUNCTIONS = {"sqrt": "llvm.sqrt", "power": "llvm.pow"}


class RowTask(NamedTuple):
    signature: Signature
    stage: int | None
    """The stage whose sums are wanted, or `None` to update the row."""


def _arithmetic(builder: Any, op: str, args: list[Any]) -> Any:
    """`args` are vectors of one type."""
    kind = args[0].type
    if op in _BINARY:
        return getattr(builder, _BINARY[op])(*args, flags=FUSABLE)
    if op == "if_positive":
        return builder.select(builder.fcmp_ordered(">", args[0], kind(None)), *args[1:])
    if op == "next_count":
        return Tile(builder, 1).splat(_next_count(builder, _scalar(builder, args[0])))
    name = f"{_FUNCTIONS[op]}.v{kind.count}{kind.element.intrinsic_name}"
    function_type = ir.FunctionType(kind, [kind] * len(args))
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _next_count(builder: Any, stored: Any) -> Any:
    bits = builder.sext(builder.bitcast(builder.fptrunc(stored, F32), I32), I64)
    is_large = builder.icmp_signed("<", bits, I64(0))
    count = builder.select(is_large, builder.neg(bits), builder.fptosi(stored, I64))
    is_full = builder.icmp_signed(">=", count, I64(counts.MOST))
    count = builder.select(is_full, I64(counts.MOST), builder.add(count, I64(1)))
    result = builder.select(
        builder.icmp_signed(">", count, I64(counts.MOST_AS_FLOAT)),
        builder.bitcast(builder.trunc(builder.neg(count), I32), F32),
        builder.sitofp(count, F32),
    )
    return builder.fpext(result, stored.type)


def _scalar(builder: Any, vector: Any) -> Any:
    return builder.extract_element(vector, I32(0))


@intrinsic
def table_values(_: Any, token: Any, settings: Any, step: Any) -> Any:
    """Computes in float64 what all rows share. The result has a place for each instruction."""
    _, program, full_dim = spec_for(token).signature
    result_type = types.UniTuple(types.float32, len(program.instructions))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        one = Tile(builder, 1)
        setting_array = builder.inttoptr(args[1], F64.as_pointer())
        values: list[Any] = []
        for op, operands, number, level, _ in program.instructions:
            if level != Level.TABLE:
                value = one.constant(F64, 0)
            elif op == "setting":
                value = one.splat(builder.load(builder.gep(setting_array, [I64(number)])))
            elif op == "step":
                value = one.splat(builder.sitofp(args[2], F64))
            elif op in ("constant", "dim"):
                value = one.constant(F64, full_dim if op == "dim" else number)
            else:
                value = _arithmetic(builder, op, [values[at] for at in operands])
            values.append(value)
        narrowed = [builder.fptrunc(_scalar(builder, value), F32) for value in values]
        return context.make_tuple(builder, result_type, narrowed)

    return result_type(token, types.int64, types.int64), emit


class _RowUpdate:
    """Emits one row's update: a pass over its columns for each stage, then one that stores.

    Later passes compute elementwise values afresh, so that no temporary row is needed. For a row
    that fits in the registers, LLVM merges the passes.
    """

    def __init__(self, builder: Any, task: RowTask, args: Any) -> None:
        signature, self.last_stage = task
        self.shares_sums = signature.shares_sums
        assert signature.program is not None
        self.builder, self.layout, self.program = builder, signature.layout, signature.program
        _, shared, self.grad, self.grad_scale, planes, slot, origin, id_, self.step = args[:-2]
        self.sums, self.sums_stride = args[-2:]
        self.one = Tile(builder, 1)
        self.origin = RowOrigin(*cgutils.unpack_tuple(builder, origin))
        self.row_key = self.origin.row_key(builder, id_)
        self.addresses = _field_addresses(builder, signature, planes, slot)
        self.scalars = {
            at: value
            for at, value in enumerate(cgutils.unpack_tuple(builder, shared))
            if self.program.instructions[at].level == Level.TABLE
        }

    def emit(self) -> None:
        instructions = list(enumerate(self.program.instructions))
        for stage in range(self.program.stages + 1):
            now = [(at, step) for at, step in instructions if step.stage == stage]
            sums = [(at, step) for at, step in now if step.op == "sum"]
            if self.shares_sums and stage != self.last_stage:
                self.scalars.update({at: self.builder.load(self._shared_sum(at)) for at, _ in sums})
            else:
                self._sum_over_columns(sums)
            if stage == self.last_stage:
                for at, _ in sums:
                    self.builder.store(self.scalars[at], self._shared_sum(at))
                return
            for at, step in now:
                if step.level == Level.ROW and step.op != "sum":
                    self.scalars[at] = _scalar(self.builder, self._value(self.one, at, {}))
        # The last tile shares columns with the one before it, so it reads them first.
        dim = self.layout.dim
        last = [(tile, self._results(tile)) for tile in last_tiles(self.builder, dim)]
        for tile in whole_tiles(self.builder, dim):
            self._store(tile, self._results(tile))
        for tile, results in last:
            self._store(tile, results)
        self._store(self.one, self._results(self.one))

    def _shared_sum(self, at: int) -> Any:
        offset = self.builder.mul(self.sums_stride, I64(self.program.sums.index(at)))
        return self.builder.inttoptr(self.builder.add(self.sums, offset), F32.as_pointer())

    def _sum_over_columns(self, sums: list[tuple[int, Instruction]]) -> None:
        if not sums:
            return
        builder = self.builder
        totals = {at: RowSum(builder, self.layout.dim) for at, _ in sums}
        for tile in tiles(builder, self.layout.dim):
            known: dict[int, Any] = {}
            for at, step in sums:
                totals[at].add(tile, self._value(tile, step.args[0], known))
        self.scalars.update({at: total.result() for at, total in totals.items()})

    def _value(self, tile: Tile, at: int, known: dict[int, Any]) -> Any:
        if at in self.scalars:
            return tile.splat(self.scalars[at])
        if at not in known:
            op, operands, number, _, _ = self.program.instructions[at]
            if op == "grad":
                known[at] = self.builder.fmul(
                    tile.load_total(self.grad), tile.splat(self.grad_scale)
                )
            elif op == "field":
                field = int(number)
                known[at] = tile.load(self.addresses[field], self.layout.fields[field].dtype)
            else:
                args = [self._value(tile, operand, known) for operand in operands]
                known[at] = _arithmetic(self.builder, op, args)
        return known[at]

    def _results(self, tile: Tile) -> dict[int, Any]:
        """All are computed before any is stored, because each may read the others' old values."""
        known: dict[int, Any] = {}
        return {
            index: self._value(tile, self.program.results[index], known)
            for index, field in enumerate(self.layout.fields)
            if field.per_row == (tile is self.one)
        }

    def _store(self, tile: Tile, results: dict[int, Any]) -> None:
        fields = self.layout.fields
        narrow = [index for index, field in enumerate(fields) if field.dtype != torch.float32]
        for index, value in results.items():
            noise = None
            if self.program.stochastic_rounding and index in narrow:
                draw, half = divmod(narrow.index(index), 2)
                key = rounding_key(self.builder, self.row_key, self.step, draw)
                first_column = I64(0) if tile is self.one else self.origin.first_column
                noise = tile.half_of(tile.random_bits(key, first_column), half)
            tile.store(self.addresses[index], value, fields[index].dtype, noise)


def _field_addresses(builder: Any, signature: Signature, planes: Any, slot: Any) -> list[Any]:
    layout = signature.layout
    return [
        builder.add(plane, builder.mul(slot, I64(layout.field_bytes(field))))
        for plane, field in zip(cgutils.unpack_tuple(builder, planes), layout.fields, strict=False)
    ]


@intrinsic
def update_row(
    _: Any,
    token: Any,
    shared: Any,
    grad: Any,
    grad_scale: Any,
    planes: Any,
    slot: Any,
    origin: Any,
    id_: Any,
    step: Any,
    sums: Any,
    sums_stride: Any,
) -> Any:
    """Applies the rule to the row in `slot`, or takes one stage's sums.

    `shared` comes from `table_values`. The row's shared sums are `sums_stride` bytes apart.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _RowUpdate(builder, spec_for(token), args).emit()

    row = _PLANES, types.int64, ORIGIN, *[types.int64] * 4
    return types.void(token, shared, TOTAL, types.float32, *row), emit


@intrinsic
def prefetch_fields(_: Any, token: Any, planes: Any, slot: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        layout = spec_for(token).signature.layout
        addresses = _field_addresses(builder, spec_for(token).signature, args[1], args[2])
        for address, field in zip(addresses, layout.fields, strict=True):
            prefetch_bytes(builder, address, layout.field_bytes(field))

    return types.void(token, _PLANES, types.int64), emit
