"""The arithmetic in which a rule is written.

A rule's `update` runs once, on stand-in values that record what is done to them. Each backend
turns that record into its own kernel.
"""

from enum import IntEnum

from longtail.core.errors import InputError


class Level(IntEnum):
    """How often a value changes. Table values are computed in float64, the others in float32."""

    TABLE = 0
    ROW = 1
    ELEMENT = 2


class Value:
    """A number for the whole table, for each row, or for each element of a row."""

    def __init__(
        self, op: str, level: Level, args: tuple["Value", ...] = (), number: float = 0
    ) -> None:
        self.op, self.level, self.args, self.number = op, level, args, number

    def __add__(self, other: "Operand") -> "Value":
        return _apply("add", self, other)

    def __radd__(self, other: float) -> "Value":
        return _apply("add", other, self)

    def __sub__(self, other: "Operand") -> "Value":
        return _apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Value":
        return _apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return _apply("multiply", self, other)

    def __rmul__(self, other: float) -> "Value":
        return _apply("multiply", other, self)

    def __truediv__(self, other: "Operand") -> "Value":
        divisor = as_value(other)
        if divisor.level < self.level:
            # One division and many multiplications, instead of many divisions.
            return self * (1 / divisor)
        return _apply("divide", self, divisor)

    def __rtruediv__(self, other: float) -> "Value":
        return _apply("divide", other, self)

    def __neg__(self) -> "Value":
        return -1 * self

    def __abs__(self) -> "Value":
        return maximum(self, -self)

    def __pow__(self, exponent: "Operand") -> "Value":
        if not isinstance(exponent, Value) and exponent == 2:
            return self * self
        power = _apply("power", self, exponent)
        if power.level != Level.TABLE:
            raise InputError(
                "A rule can raise only settings and the step to a power; "
                "for a row's values use x ** 2, products and sqrt."
            )
        return power

    def __rpow__(self, base: float) -> "Value":
        return as_value(base) ** self

    def _refuse_branch(self, *_: object) -> bool:
        raise InputError(
            "A rule cannot branch on a number, because its value is not known until the step; "
            "use if_positive, minimum or maximum, or make the setting a bool."
        )

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse_branch
    __hash__ = object.__hash__


Operand = Value | float


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    return Value("constant", Level.TABLE, number=float(operand))


def _apply(op: str, *operands: Operand) -> Value:
    args = tuple(as_value(operand) for operand in operands)
    return Value(op, max(arg.level for arg in args), args)


def sqrt(x: Operand) -> Value:
    return _apply("sqrt", x)


def if_positive(test: Operand, then: Operand, otherwise: Operand) -> Value:
    """`then` where `test` is above zero, `otherwise` elsewhere."""
    return _apply("if_positive", test, then, otherwise)


def minimum(a: Operand, b: Operand) -> Value:
    return if_positive(as_value(a) - b, b, a)


def maximum(a: Operand, b: Operand) -> Value:
    return if_positive(as_value(b) - a, b, a)


def row_sum(x: Value) -> Value:
    """The sum over the whole row: the only way in which one column sees another."""
    if x.level != Level.ELEMENT:
        raise InputError("A rule can sum only a value that has one number for each column.")
    return Value("sum", Level.ROW, (x,))


def row_mean(x: Value) -> Value:
    return row_sum(x) / Value("dim", Level.TABLE)


def row_norm(x: Value) -> Value:
    return sqrt(row_sum(x * x))
