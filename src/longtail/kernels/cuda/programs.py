"""Evaluates a rule's program in Triton. It is a compile-time constant, so it is unrolled away.

The program travels as text, the one structured constant that Triton hashes quickly and passes
between functions untouched. Its readers can use nothing but builtins.
"""

import triton
import triton.language as tl

from longtail.core import counts
from longtail.kernels.catalog import Signature
from longtail.kernels.cuda.rows import KINDS
from longtail.rules.values import Level

# A sum over the row is all here, is given to the other blocks, or is taken from all of them.
OWN_SUM, GIVEN_SUM, TAKEN_SUM = (tl.constexpr(mode) for mode in range(3))
MOST_COUNT, MOST_AS_FLOAT = tl.constexpr(counts.MOST), tl.constexpr(counts.MOST_AS_FLOAT)


def encode(signature: Signature, stage: int | None = None) -> str:
    """With `stage`, the program takes that stage's sums and stores no field."""
    layout, program = signature.layout, signature.program
    assert program is not None

    def sum_mode(own_stage: int) -> object:
        if not signature.shares_sums:
            return OWN_SUM.value
        return GIVEN_SUM.value if own_stage == stage else TAKEN_SUM.value

    instructions = [
        {
            "op": "constant" if op == "dim" else op,
            "number": signature.full_dim
            if op == "dim"
            else program.sums.index(at)
            if op == "sum"
            else number,
            "mode": sum_mode(own_stage),
            "shared": int(level == Level.TABLE),
            **dict(zip("abc", (*args, 0, 0, 0), strict=False)),
        }
        for at, (op, args, number, level, own_stage) in enumerate(program.instructions)
    ]
    narrow = [f for f in layout.fields if KINDS[f.dtype] and program.stochastic_rounding]
    fields = [
        {
            "kind": KINDS[field.dtype],
            "per_row": int(field.per_row),
            "result": result,
            "nth_narrow": narrow.index(field) if field in narrow else -1,
        }
        for field, result in zip(layout.fields, program.results, strict=True)
    ]
    return "|".join(
        ";".join(" ".join(f"{key}={value}" for key, value in record.items()) for record in records)
        for records in (instructions, fields)
    )


@triton.constexpr_function
def count_of(program: str, what: str) -> int:
    return len(program.split("|")[what == "fields"].split(";"))


@triton.constexpr_function
def _part(program: str, what: str, at: int, part: str) -> tl.constexpr:
    record = " " + program.split("|")[what == "fields"].split(";")[at]
    text = record.split(" " + part + "=")[1].split(" ")[0]
    return text if part == "op" else int(text) if text.lstrip("-").isdigit() else float(text)


@triton.constexpr_function
def instruction(program: str, at: int, part: str) -> tl.constexpr:
    return _part(program, "instructions", at, part)


@triton.constexpr_function
def field(program: str, at: int, part: str) -> tl.constexpr:
    return _part(program, "fields", at, part)


@triton.jit
def _arithmetic(PROGRAM: tl.constexpr, AT: tl.constexpr, values: tl.tuple) -> tl.tensor:
    OP: tl.constexpr = instruction(PROGRAM, AT, "op")
    a, b = values[instruction(PROGRAM, AT, "a")], values[instruction(PROGRAM, AT, "b")]
    # In float32 the plain division and root are approximations; in float64 they are exact.
    EXACT: tl.constexpr = instruction(PROGRAM, AT, "shared")
    if OP == "add":
        result = a + b
    elif OP == "subtract":
        result = a - b
    elif OP == "multiply":
        result = a * b
    elif OP == "if_positive":
        result = tl.where(a > 0, b, values[instruction(PROGRAM, AT, "c")])
    elif OP == "divide":
        result = a / b if EXACT else tl.div_rn(a, b)
    elif OP == "sqrt":
        result = tl.sqrt(a) if EXACT else tl.sqrt_rn(a)
    elif OP == "next_count":
        bits = a.to(tl.float32).to(tl.int32, bitcast=True)
        plain = tl.minimum(tl.maximum(a, 0.0), MOST_COUNT).to(tl.int32)
        count = tl.minimum(tl.where(bits < 0, -bits, plain) + 1, MOST_COUNT)
        large = (-count).to(tl.float32, bitcast=True)
        result = tl.where(count > MOST_AS_FLOAT, large, count.to(tl.float32)).to(a.dtype)
    else:
        tl.static_assert(OP == "power")
        size = tl.where(b == 0, 1.0, tl.exp(b * tl.log(tl.abs(a))))
        result = tl.where(a < 0, tl.where(b.to(tl.int64) % 2 == 0, size, -size), size)
    return result


@triton.jit(do_not_specialize=["settings_a_table"])
def table_values(
    members: tl.tensor,
    settings: tl.tensor,
    settings_a_table: tl.tensor,
    steps: tl.tensor,
    shared: tl.tensor,
    PROGRAM: tl.constexpr,
) -> None:
    """Computes in float64 what all of a table's rows share. Each instruction has a place."""
    table = tl.load(members + tl.program_id(0))
    shared += tl.program_id(0) * count_of(PROGRAM, "instructions")
    values = ()  # type: tl.tuple
    for at in tl.static_range(count_of(PROGRAM, "instructions")):
        if not instruction(PROGRAM, at, "shared"):
            value = tl.zeros((), tl.float64)
        elif instruction(PROGRAM, at, "op") == "setting":
            value = tl.load(
                settings + table * settings_a_table + instruction(PROGRAM, at, "number")
            )
        elif instruction(PROGRAM, at, "op") == "step":
            value = tl.load(steps + table).to(tl.float64)
        elif instruction(PROGRAM, at, "op") == "constant":
            value = tl.full((), instruction(PROGRAM, at, "number"), tl.float64)
        else:
            value = _arithmetic(PROGRAM, at, values)
        values = values + (value,)
        tl.store(shared + at, value.to(tl.float32))


@triton.jit
def evaluate(
    PROGRAM: tl.constexpr,
    shared: tl.tensor,
    fields: tl.tuple,
    grad: tl.tensor,
    in_row: tl.tensor,
    sums: tl.tensor,
    sums_stride: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """The value of every instruction, for a tile of rows. `sums` points at their shared sums."""
    values = ()  # type: tl.tuple
    for at in tl.static_range(count_of(PROGRAM, "instructions")):
        if instruction(PROGRAM, at, "shared"):
            value = tl.load(shared + at)
        elif instruction(PROGRAM, at, "op") == "grad":
            value = grad
        elif instruction(PROGRAM, at, "op") == "field":
            value = fields[instruction(PROGRAM, at, "number")]
        elif instruction(PROGRAM, at, "op") == "sum":
            if instruction(PROGRAM, at, "mode") == TAKEN_SUM:
                total = tl.load(sums + instruction(PROGRAM, at, "number") * sums_stride, mask=live)
            else:
                total = tl.sum(tl.where(in_row, values[instruction(PROGRAM, at, "a")], 0.0), axis=1)
            if instruction(PROGRAM, at, "mode") == GIVEN_SUM:
                tl.store(sums + instruction(PROGRAM, at, "number") * sums_stride, total, mask=live)
            value = total[:, None]
        else:
            value = _arithmetic(PROGRAM, at, values)
        values = values + (value,)
    return values
