"""The table that tells a kernel about its tensors: a row of 64-bit integers for each."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from stepfuse._language.domains import Domain
from stepfuse._language.values import Value

from .code import Code
from .schedule import Schedule
from .tiling import VECTOR

# Filled in on every step: three addresses, and the key of the rounding noise.
FRESH = ("param", "grad", "numbers", "key")

ELEMENT_TYPES = {
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",
}


class Setting(NamedTuple):
    """What a kernel depends on, besides the rule."""

    grad_dtype: torch.dtype
    stochastic: bool
    numbers: tuple[str, ...]
    sums: tuple[str, ...]


def columns(schedule: Schedule) -> list[Hashable]:
    """After `FRESH`: the tensor's index and first region, its lengths, where its totals lie in
    the scratch memory, and the addresses of its state."""
    lengths = [("length", axis) for axis in range(len(schedule.tiling.lengths))]
    states = [("state", key) for key in schedule.trace.states]
    return [*FRESH, "index", "first", *lengths, *schedule.totals, *states]


def column_of(leaf: Value) -> Hashable:
    return ("state", leaf.detail) if leaf.op == "state" else leaf.op


class Entry:
    """A kernel's view of its tensor's row. It notes what memory the kernel touches."""

    def __init__(self, schedule: Schedule, setting: Setting, row: str) -> None:
        self.schedule, self.setting, self.code = schedule, setting, Code()
        self._columns = columns(schedule)
        self._address = self.code.let(f"table + {row} * {len(self._columns)}")
        #: For each column read (False) or written (True), a value that lives there.
        self.touched: dict[tuple[Hashable, bool], Value] = {}

    def field(self, column: Hashable) -> str:
        return self.code.let(self._load(column))

    def length(self, axis: int) -> str:
        tiling, load = self.schedule.tiling, self._load(("length", axis))
        hinted = tiling.vectorised and axis == len(tiling.lengths) - 1
        return self.code.let(f"tl.multiple_of({load}, {VECTOR})" if hinted else load)

    def size(self, domain: Domain) -> str:
        whole = self.code.let(" * ".join(map(self.length, sorted(domain.axes))) or "1")
        return whole if domain.stride == 1 else self.ceiling(whole, domain.stride)

    def regions(self, axis: int) -> str:
        return self.ceiling(self.length(axis), self.schedule.tiling.reach(axis))

    def ceiling(self, count: str, divisor: int) -> str:
        return self.code.let(f"({count} + {divisor - 1}) // {divisor}")

    def dtype(self, leaf: Value) -> torch.dtype:
        trace = self.schedule.trace
        if leaf.op == "state":
            return trace.states[leaf.detail].dtype
        return trace.dtype if leaf.op == "param" else self.setting.grad_dtype

    def pointer(self, leaf: Value, writes: bool) -> str:
        tiling = self.schedule.tiling
        self.touched[column_of(leaf), writes] = leaf
        kind = ELEMENT_TYPES[self.dtype(leaf)]
        pointer = f"{self._load(column_of(leaf))}.to(tl.pointer_type({kind}))"
        whole = self.schedule.domains[leaf] == Domain(frozenset(range(len(tiling.lengths))))
        return self.code.let(
            f"tl.multiple_of({pointer}, 16)" if whole and tiling.vectorised else pointer
        )

    def scratch(self, total: Value, writes: bool) -> str:
        self.touched[total, writes] = total
        return self.code.let(f"scratch + {self._load(total)}")

    def number(self, name: str) -> str:
        if name == "one":
            return self.code.let("1.0")
        numbers = self.code.let(f"{self._load('numbers')}.to(tl.pointer_type(tl.float64))")
        at = self.setting.numbers.index(name)
        return self.code.let(f"tl.load({numbers} + {at}).to(tl.float32)")

    def _load(self, column: Hashable) -> str:
        return f"tl.load({self._address} + {self._columns.index(column)})"
