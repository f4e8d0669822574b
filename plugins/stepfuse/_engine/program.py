"""Compiles a traced rule to a straight list of torch calls on stacked tensors.

Products are merged into sums, and parameter-sized results reuse memory that is no longer
needed, so a rule written as plain formulas runs like hand-written in-place code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from .gating import unconditional
from .graph import Value
from .primitives import POINTWISE, allocating
from .trace import Trace


class Instruction(NamedTuple):
    """``registers[result] = function(*registers[args], out=registers[out])``."""

    function: Callable[..., Tensor]
    args: tuple[int, ...]
    out: int | None
    result: int


@dataclass(frozen=True)
class Input:
    """A register to fill first. ``scratch`` names the buffer for an input that is copied."""

    value: Value
    register: int
    scratch: int | None


@dataclass(frozen=True)
class Output:
    """A result to write back, and the scratch buffer that it was left in, if any."""

    old: Value
    register: int
    scratch: int | None


def _operands(value: Value) -> list[Value]:
    return [arg for arg in value.args if isinstance(arg, Value)]


def _in_order(roots: Iterable[Value]) -> list[Value]:
    """Everything that ``roots`` need, each value after its operands."""
    seen: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in seen:
            # The first operand comes last, as it is the one that gets overwritten.
            for operand in reversed(_operands(value)):
                visit(operand)
            seen[value] = None

    for root in roots:
        visit(root)
    return list(seen)


def _simplified(roots: list[Value]) -> list[Value]:
    """Merge equal values, then fuse each product into the one sum that uses it."""
    unique: dict[Any, Value] = {}

    @cache
    def merged(value: Value) -> Value:
        args = tuple(merged(arg) if isinstance(arg, Value) else arg for arg in value.args)
        return unique.setdefault((value.op, args, value.detail), replace(value, args=args))

    roots = [merged(root) for root in roots]
    uses = Counter(roots + [arg for value in _in_order(roots) for arg in _operands(value)])

    @cache
    def fused(value: Value) -> Value:
        args = tuple(fused(arg) if isinstance(arg, Value) else arg for arg in value.args)
        if value.op in ("add", "sub"):
            term = value.args[1]
            if isinstance(term, Value) and term.op == "mul" and uses[term] == 1:
                factors = fused(term).args
                if all(isinstance(factor, Value) for factor in factors):
                    return Value(f"{value.op}_product", (args[0], *factors), value.shape)
        return replace(value, args=args)

    return [fused(root) for root in roots]


class Program:
    """A rule for one shape, dtype and set of flags.

    With ``in_place`` the parameter and its gradient are used where they lie, which suits a
    tensor too large to share a batch. Otherwise they are copied to scratch buffers.
    """

    def __init__(self, trace: Trace, in_place: bool) -> None:
        self.trace = trace
        self.in_place = in_place
        self.registers: list[Any] = []
        self.scratch: list[int] = []  # the register of each scratch buffer
        self.inputs: list[Input] = []
        self.instructions: list[Instruction] = []
        self._register: dict[Value, int] = {}
        self._memory: dict[Value, int] = {}  # for a value that may be overwritten: its register
        self._free: list[int] = []

        pairs, sums = unconditional(trace)
        count = len(pairs)
        roots = _simplified([new for _, new in pairs] + [*sums.values()] + [o for o, _ in pairs])
        results, olds = roots[: count + len(sums)], roots[count + len(sums) :]
        stores = list(zip(olds, results[:count], strict=True))
        # Sums go first: most read old values, which the stores can then overwrite.
        self._compile(_in_order(results[count:] + results[:count] + olds), stores, results)
        self.sums = {
            name: self._register[share] for name, share in zip(sums, results[count:], strict=True)
        }
        self.outputs = [
            Output(old, self._register[new], self._scratch_of(new))
            for old, new in stores
            if not self._lies_in_place(old) or self._memory.get(new) != self._register[old]
        ]

    def _compile(
        self, order: list[Value], stores: list[tuple[Value, Value]], results: list[Value]
    ) -> None:
        steps = [value for value in order if value.args]
        last_use = {arg: at for at, value in enumerate(steps) for arg in _operands(value)}
        last_use |= dict.fromkeys(results, len(steps))
        for value in order:
            if not value.args:
                self._add_input(value, needed=value in last_use)
        homes = {new: old for old, new in stores if self._lies_in_place(old)}
        # The values on the way from a stored tensor to its successor may use its memory.
        heirs: dict[Value, Value] = {}
        for link, old in homes.items():
            while link.args and link.shape == old.shape:
                heirs.setdefault(link, old)
                link = _operands(link)[0]
                if link in results:
                    break
        spoilt: set[Value] = set()

        for at, value in enumerate(steps):
            dying = [arg for arg in dict.fromkeys(_operands(value)) if last_use[arg] == at]
            freed = [self._memory[arg] for arg in dying if arg in self._memory]
            out = None
            if value.op in POINTWISE:
                owner = heirs.get(value)
                if owner is not None and self._register[owner] in freed:
                    out = self._register[owner]
                    spoilt.add(owner)
                elif (home := homes.get(value)) is not None:
                    if home not in spoilt and last_use.get(home, -1) <= at:
                        out = self._register[home]
                        spoilt.add(home)
                if out is None and value.shape == self.trace.shape and value.size > 1:
                    own = [register for register in freed if register in self.scratch]
                    out = own[0] if own else self._take_scratch()
            self._free += [r for r in freed if r in self.scratch and r != out]
            self._emit(value, out)

    def _lies_in_place(self, value: Value) -> bool:
        """Whether a parameter or state can be computed on without a copy."""
        if value.op == "state":
            return self.trace.states[value.detail].dtype == self.trace.wide
        return self.in_place and self.trace.dtype == self.trace.wide

    def _add_input(self, value: Value, needed: bool) -> None:
        register = self._register[value] = self._new_register()
        scratch = None
        if value.op in ("param", "grad", "state"):
            if self._lies_in_place(value):
                if value.op != "grad":
                    self._memory[value] = register
            elif not needed:
                return
            elif value.shape == self.trace.shape:
                self._memory[value] = self._take_scratch()
                scratch = self._scratch_of(value)
        self.inputs.append(Input(value, register, scratch))

    def _emit(self, value: Value, out: int | None) -> None:
        args = tuple(
            self._register[arg] if isinstance(arg, Value) else self._new_register(arg)
            for arg in value.args
        )
        function = POINTWISE.get(value.op) or allocating(value)
        if value.op == "round":
            function = partial(function, dtype=value.detail)
        if out is not None:
            self._memory[value] = out
        self._register[value] = self._new_register()
        self.instructions.append(Instruction(function, args, out, self._register[value]))

    def _new_register(self, constant: float | None = None) -> int:
        self.registers.append(constant)
        return len(self.registers) - 1

    def _take_scratch(self) -> int:
        if self._free:
            return self._free.pop()
        self.scratch.append(self._new_register())
        return self.scratch[-1]

    def _scratch_of(self, value: Value) -> int | None:
        memory = self._memory.get(value)
        return self.scratch.index(memory) if memory in self.scratch else None
