"""Evaluates a rule's program in Triton. It is a compile-time constant, so it is unrolled away.

The program travels as text, the one structured constant that Triton hashes quickly and passes
between functions untouched. Its readers can use nothing but builtins.
"""

import triton
import triton.language as tl

from longtail.kernels.catalog import Signature
from longtail.kernels.cuda.rows import KINDS
from longtail.rules.values import Level


def encode(signature: Signature) -> str:
    layout, program = signature.layout, signature.program
    assert program is not None
    instructions = [
        {
            "op": "constant" if op == "dim" else op,
            "number": layout.dim if op == "dim" else number,
            "shared": int(level == Level.TABLE),
            **dict(zip("abc", (*args, 0, 0, 0), strict=False)),
        }
        for op, args, number, level, _ in program.instructions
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
def count_of(program, what):
    return len(program.split("|")[what == "fields"].split(";"))


@triton.constexpr_function
def _part(program, what, at, part):
    record = " " + program.split("|")[what == "fields"].split(";")[at]
    text = record.split(" " + part + "=")[1].split(" ")[0]
    return text if part == "op" else int(text) if text.lstrip("-").isdigit() else float(text)


@triton.constexpr_function
def instruction(program, at, part):
    return _part(program, "instructions", at, part)


@triton.constexpr_function
def field(program, at, part):
    return _part(program, "fields", at, part)


@triton.jit
def _arithmetic(PROGRAM: tl.constexpr, AT: tl.constexpr, values):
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
    else:
        tl.static_assert(OP == "power")
        size = tl.where(b == 0, 1.0, tl.exp(b * tl.log(tl.abs(a))))
        result = tl.where(a < 0, tl.where(b.to(tl.int64) % 2 == 0, size, -size), size)
    return result


@triton.jit(do_not_specialize=["settings_a_table"])
def table_values(members, settings, settings_a_table, steps, shared, PROGRAM: tl.constexpr):
    """Computes in float64 what all of a table's rows share. Each instruction has a place."""
    table = tl.load(members + tl.program_id(0))
    shared += tl.program_id(0) * count_of(PROGRAM, "instructions")
    values = ()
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
def evaluate(PROGRAM: tl.constexpr, shared, fields, grad, in_row):
    """The value of every instruction, for a tile of rows."""
    values = ()
    for at in tl.static_range(count_of(PROGRAM, "instructions")):
        if instruction(PROGRAM, at, "shared"):
            value = tl.load(shared + at)
        elif instruction(PROGRAM, at, "op") == "grad":
            value = grad
        elif instruction(PROGRAM, at, "op") == "field":
            value = fields[instruction(PROGRAM, at, "number")]
        elif instruction(PROGRAM, at, "op") == "sum":
            terms = tl.where(in_row, values[instruction(PROGRAM, at, "a")], 0.0)
            value = tl.sum(terms, axis=1, keep_dims=True)
        else:
            value = _arithmetic(PROGRAM, at, values)
        values = values + (value,)
    return values
