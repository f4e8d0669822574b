"""Orders a rule's work into passes over the tensor.

A *sweep* has a program for each region. A reduction that crosses regions leaves a partial sum
from each, which the *settle* that follows adds up in a fixed order, with a program for each
tensor. Only these sums are kept between passes: anything else is cheaper to compute again than
to store. Weights and state are written in the last sweep and the last settle.
"""

from __future__ import annotations

from .._engine.domains import REDUCTIONS
from .._engine.graph import Value
from .._engine.rewriting import operands
from .._engine.trace import Trace
from .tiling import tile


def source_of(reduction: Value) -> Value:
    return operands(reduction)[0]


def inputs(value: Value) -> list[Value]:
    """A kernel skips the stores of a bad gradient, so it need not screen it."""
    return operands(value)[:1] if value.op == "screen" else operands(value)


class Schedule:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tiling, self.domains = tile(trace)
        #: The reductions that cross regions, each after those that it needs.
        self.totals = [value for value in self.domains if self._crosses(value)]
        self.swept_stores = [store for store in trace.stores if self.is_swept(store.old)]
        self.settled_stores = [store for store in trace.stores if not self.is_swept(store.old)]

        ready: dict[Value, int] = {}  # the first sweep that could use each value
        for value in self.domains:
            ready[value] = max((ready[operand] for operand in inputs(value)), default=0)
            if value in self.totals:
                swept = self.is_swept(source_of(value))
                ready[value] = ready[value] + 1 if swept else max(ready[value], 1)

        needs = [x for store in self.swept_stores for x in (store.new, store.when, trace.healthy)]
        needs += [source_of(total) for total in self.totals if self.is_swept(source_of(total))]
        early = {x for x in needs if x is not None}
        self.last = max((ready[value] for value in early), default=0)
        for value in reversed(self.domains):
            if value in early:
                early.update(inputs(value))
        #: The pass that makes each total. The last sweep reads everything anyway, so it takes
        #: those that no sweep needs.
        self.made_in = {x: ready[x] - 1 if x in early else self.last for x in self.totals}

    def is_swept(self, value: Value) -> bool:
        """Whether each of the value's elements belongs to one region."""
        return self.tiling.tiled <= self.domains[value].axes

    def reduced_axes(self, reduction: Value) -> frozenset[int]:
        return self.domains[source_of(reduction)].axes - self.domains[reduction].axes

    def parts(self, total: Value) -> int:
        """The number of partial sums behind each element of a total."""
        swept = self.is_swept(source_of(total))
        return self.tiling.regions(self.reduced_axes(total)) if swept else 1

    def _crosses(self, value: Value) -> bool:
        return value.op in REDUCTIONS and bool(self.reduced_axes(value) & self.tiling.tiled)
