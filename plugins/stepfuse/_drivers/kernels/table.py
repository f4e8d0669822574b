"""The table that tells a kernel about its tensors: a row of 64-bit integers for each."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from functools import reduce
from typing import NamedTuple

import torch

from stepfuse._language.domains import Domain
from stepfuse._language.operations import Op
from stepfuse._language.trace import ONE
from stepfuse._language.values import Value
from stepfuse._state.storage import Encoding, encoding_of

from .builder import Builder
from .ir import Expression, KernelOp, apply, argument, load
from .schedule import Schedule
from .tiling import VECTOR

#: Of every kernel that updates tensors: this table, the row of each region, memory for the
#: totals, and the ledger of the groups' sums.
ARGUMENTS = ("table", "owners", "scratch", "ledger")
# Filled in on every step: three addresses, and the key of the rounding noise.
FRESH = (Op.PARAM, Op.GRAD, "numbers", "key")


class Setting(NamedTuple):
    """What a kernel depends on, besides the trace."""

    grad_dtype: torch.dtype
    stochastic_rounding: bool
    numbers: tuple[str, ...]
    sums: tuple[str, ...]


def columns(schedule: Schedule) -> list[Hashable]:
    """After `FRESH`: the tensor's index and first region, its lengths, where its totals lie in
    the scratch memory, and the addresses of its state."""
    lengths = [("length", axis) for axis in range(len(schedule.tiling.lengths))]
    states = [(Op.STATE, key) for key in schedule.trace.states]
    return [*FRESH, "index", "first", *lengths, *schedule.totals, *states]


def column_of(leaf: Value) -> Hashable:
    return (Op.STATE, leaf.detail) if leaf.op is Op.STATE else leaf.op


class Entry:
    """A kernel's view of its tensor's row. It notes what memory the kernel touches."""

    def __init__(self, schedule: Schedule, setting: Setting, row: Expression) -> None:
        self.schedule, self.setting, self.code = schedule, setting, Builder()
        self._columns = columns(schedule)
        self._address = self.code.let(argument("table") + row * len(self._columns))
        #: For each column read (False) or written (True), a value that lives there.
        self.touched: dict[tuple[Hashable, bool], Value] = {}

    def field(self, column: Hashable) -> Expression:
        return self.code.let(self._load(column))

    def length(self, axis: int) -> Expression:
        tiling, length = self.schedule.tiling, self._load(("length", axis))
        if tiling.vectorised and axis == len(tiling.lengths) - 1:
            length = apply(KernelOp.MULTIPLE_OF, length, detail=VECTOR)
        return self.code.let(length)

    def size(self, domain: Domain) -> Expression:
        lengths = [*map(self.length, sorted(domain.axes))]
        whole = self.code.let(reduce(operator.mul, lengths) if lengths else 1)
        return whole if domain.stride == 1 else self.ceiling(whole, domain.stride)

    def regions(self, axis: int) -> Expression:
        return self.ceiling(self.length(axis), self.schedule.tiling.reach(axis))

    def ceiling(self, count: Expression, divisor: int) -> Expression:
        return self.code.let((count + (divisor - 1)) // divisor)

    def encoding(self, leaf: Value) -> Encoding:
        if leaf.op is Op.GRAD:
            return Encoding(self.setting.grad_dtype)
        return encoding_of(self.schedule.trace, leaf, self.setting.stochastic_rounding)

    def pointer(self, leaf: Value, writes: bool) -> Expression:
        tiling, column = self.schedule.tiling, column_of(leaf)
        self.touched[column, writes] = leaf
        pointer = apply(KernelOp.POINTER, self._load(column), detail=self.encoding(leaf).dtype)
        whole = self.schedule.domains[leaf] == Domain(frozenset(range(len(tiling.lengths))))
        if whole and tiling.vectorised:
            pointer = apply(KernelOp.MULTIPLE_OF, pointer, detail=16)
        return self.code.let(pointer)

    def scratch(self, total: Value, writes: bool) -> Expression:
        self.touched[total, writes] = total
        return self.code.let(argument("scratch") + self._load(total))

    def number(self, name: str) -> Expression:
        if name == ONE:
            return self.code.let(1.0)
        numbers = apply(KernelOp.POINTER, self._load("numbers"), detail=torch.float64)
        number = load(self.code.let(numbers) + self.setting.numbers.index(name))
        return self.code.let(apply(KernelOp.CAST, number, detail=torch.float32))

    def _load(self, column: Hashable) -> Expression:
        return load(self._address + self._columns.index(column))
