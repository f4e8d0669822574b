"""Kernels as data, in no target's language. The lowering writes these, and printers read them.

An expression is a number, an address, or a tile of either, and operands broadcast. A rule's own
`Op` acts on float32, and a `ScalarOp` on float64.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from stepfuse._language.operations import Op
from stepfuse._language.scalars import ScalarOp

Term: TypeAlias = "Expression | int | float"


class KernelOp(Enum):
    """An expression's operands are in brackets, and its ``detail`` follows."""

    INTEGER = auto()  # () the value
    REAL = auto()  # () the value
    VARIABLE = auto()  # () its number
    ARGUMENT = auto()  # () its name
    PROGRAM = auto()  # () which of the launch's programs this is
    LANES = auto()  # () a count: the vector 0, 1, 2...
    ZEROS = auto()  # () the shape

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FLOOR_DIV = auto()
    MOD = auto()
    LESS = auto()
    GREATER = auto()
    AND = auto()
    LEAST = auto()  # (two integers)
    SELECT = auto()  # (condition, then, otherwise)
    ALONG = auto()  # (a vector) an axis and a rank: the vector laid along that axis of a tile
    SUM = auto()  # (a tile) all its elements
    AXIS_SUM = auto()  # (a tile) the axis, which is kept
    CAST = auto()  # (a number) the dtype
    BITS = auto()  # (a float64) its bits, as an integer
    MULTIPLE_OF = auto()  # (an integer or address) a divisor that the compiler may rely on

    POINTER = auto()  # (an integer) the dtype of what lies at that address
    LOAD = auto()  # (address)
    MASKED_LOAD = auto()  # (address, mask)
    DECODE = auto()  # (a stored value) its dtype: the value as float32
    ENCODE = auto()  # (float32) the dtype: the nearest stored value
    NOISE = auto()  # (offset, key) 16 random bits
    DITHER = auto()  # (float32, noise) a stored bfloat16, rounded stochastically


@dataclass(frozen=True)
class Expression:
    op: KernelOp | Op | ScalarOp
    args: tuple[Expression, ...] = ()
    detail: Any = None

    def __add__(self, other: Term) -> Expression:
        return apply(KernelOp.ADD, self, other)

    def __sub__(self, other: Term) -> Expression:
        return apply(KernelOp.SUB, self, other)

    def __mul__(self, other: Term) -> Expression:
        return apply(KernelOp.MUL, self, other)

    def __rtruediv__(self, other: Term) -> Expression:
        return apply(KernelOp.DIV, other, self)

    def __floordiv__(self, other: Term) -> Expression:
        return apply(KernelOp.FLOOR_DIV, self, other)

    def __mod__(self, other: Term) -> Expression:
        return apply(KernelOp.MOD, self, other)

    def __lt__(self, other: Term) -> Expression:
        return apply(KernelOp.LESS, self, other)

    def __gt__(self, other: Term) -> Expression:
        return apply(KernelOp.GREATER, self, other)

    def __and__(self, other: Term) -> Expression:
        return apply(KernelOp.AND, self, other)


def expression(term: Term) -> Expression:
    if isinstance(term, Expression):
        return term
    return Expression(KernelOp.INTEGER if isinstance(term, int) else KernelOp.REAL, (), term)


def apply(op: KernelOp | Op | ScalarOp, *args: Term, detail: Any = None) -> Expression:
    return Expression(op, tuple(map(expression, args)), detail)


def argument(name: str) -> Expression:
    return apply(KernelOp.ARGUMENT, detail=name)


def load(address: Expression, mask: Expression | None = None) -> Expression:
    if mask is None:
        return apply(KernelOp.LOAD, address)
    return apply(KernelOp.MASKED_LOAD, address, mask)


class Assign(NamedTuple):
    variable: Expression
    value: Expression


class Accumulate(NamedTuple):
    variable: Expression
    value: Expression


class Write(NamedTuple):
    address: Expression
    value: Expression
    mask: Expression | None = None


class Barrier(NamedTuple):
    """No thread of the program goes on until all have come this far."""


class AddParts(NamedTuple):
    """Replace the first row of a ``parts`` by ``size`` matrix with the sum of its rows.

    It is read in tiles of shape ``tile``, which fixes the order of the sum.
    """

    address: Expression
    parts: Expression
    size: Expression
    tile: tuple[int, int]


class If(NamedTuple):
    condition: Expression
    then: Statement


class Loop(NamedTuple):
    """``counter`` has been assigned its first value, and rises by 1 while it is below ``end``."""

    counter: Expression
    end: Expression
    body: tuple[Statement, ...]


Statement: TypeAlias = Assign | Accumulate | Write | Barrier | AddParts | If | Loop


class Sweep(NamedTuple):
    """What a kernel that walks whole tensors keeps in hand, for a target to size its threads by."""

    stores: bool
    running_sums: int
    vectorised: bool


class Kernel(NamedTuple):
    """Each of ``arguments`` is the address of a tensor."""

    name: str
    arguments: tuple[str, ...]
    body: tuple[Statement, ...]
    sweep: Sweep | None = None
