"""Compiles a traced rule to a straight list of torch calls on stacked tensors.

Products are merged into sums, and parameter-sized results reuse memory that is no longer
needed, so a rule written as plain formulas runs like hand-written in-place code.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stepfuse._language.stacked import chunk_elements
from stepfuse._language.trace import Trace
from stepfuse._language.values import Value

from .gating import unconditional
from .primitives import POINTWISE, Instruction, allocating
from .rewriting import in_order, increment, operands, simplified
from .slabs import Slabs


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


def _direction(descended: Value) -> Value:
    """``direction``, from ``param - direction * rate``."""
    _, product = operands(descended)
    return operands(product)[0]


class Program:
    """A rule for one shape, dtype and set of flags.

    A tensor that is too large to share a batch is ``alone``. If it and its gradient are also
    ``dense`` they are used where they lie, and otherwise they are copied to scratch buffers.
    """

    def __init__(self, trace: Trace, device: torch.device, alone: bool, dense: bool) -> None:
        self.trace = trace
        self._device = device
        self._in_place = alone and dense
        self.registers: list[Any] = []
        self.scratch: list[int] = []  # the register of each scratch buffer
        self.inputs: list[Input] = []
        self.instructions: list[Instruction] = []
        self._register: dict[Value, int] = {}
        self._memory: dict[Value, int] = {}  # for a value that may be overwritten: its register
        self._free: list[int] = []

        pairs, sums = unconditional(trace)
        #: Whether the parameter's output is a change to add to it, and the number, if any, whose
        #: negative that change is first multiplied by.
        self.increments = False
        self.rate: str | None = None
        if not alone and trace.dtype == trace.wide:
            pairs = self._as_increment(pairs, [*sums.values()])
        count = len(pairs)
        roots = simplified([new for _, new in pairs] + [*sums.values()] + [o for o, _ in pairs])
        results, olds = roots[: count + len(sums)], roots[count + len(sums) :]
        stores = list(zip(olds, results[:count], strict=True))
        # Sums go first: most read old values, which the stores can then overwrite.
        order = in_order(results[count:] + results[:count] + olds)
        self._compile(order, stores, results)
        self.sums = {
            name: self._register[share] for name, share in zip(sums, results[count:], strict=True)
        }
        self.outputs = [
            Output(old, self._register[new], self._scratch_of(new))
            for old, new in stores
            if not self._lies_in_place(old) or self._memory.get(new) != self._register[old]
        ]
        self.slabs = None
        oversized = device.type == "cpu" and trace.param.size > chunk_elements(device)
        copies = any(out.old.size > 1 for out in self.outputs) or any(
            source.scratch is not None for source in self.inputs
        )
        if oversized and not copies:
            self.slabs = Slabs.of([value for value in order if value.args], self.instructions)

    def _as_increment(
        self, pairs: list[tuple[Value, Value]], sums: list[Value]
    ) -> list[tuple[Value, Value]]:
        """Where a rule only adds to the parameter, that need not be gathered."""
        if self.trace.descent is not None:
            self.increments, self.rate = True, self.trace.descent.detail
            return [(old, _direction(new) if old.op == "param" else new) for old, new in pairs]
        changed = []
        for old, new in pairs:
            change = increment(new, old) if old.op == "param" else None
            changed.append((old, new if change is None else change))
        needed = in_order([new for _, new in changed] + sums)
        self.increments = changed != pairs and all(value.op != "param" for value in needed)
        return changed if self.increments else pairs

    def _compile(
        self, order: list[Value], stores: list[tuple[Value, Value]], results: list[Value]
    ) -> None:
        steps = [value for value in order if value.args]
        last_use = {arg: at for at, value in enumerate(steps) for arg in operands(value)}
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
                link = operands(link)[0]
                if link in results:
                    break
        spoilt: set[Value] = set()

        for at, value in enumerate(steps):
            dying = [arg for arg in dict.fromkeys(operands(value)) if last_use[arg] == at]
            freed = [self._memory[arg] for arg in dying if arg in self._memory]
            out = None
            if value.op in POINTWISE:
                owner, home = heirs.get(value), homes.get(value)
                if owner is not None and self._register[owner] in freed:
                    out = self._register[owner]
                    spoilt.add(owner)
                elif home is not None and home not in spoilt and last_use.get(home, -1) <= at:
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
        return self._in_place and self.trace.dtype == self.trace.wide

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
        # torch would convert a Python number to a tensor on every call.
        self.registers.append(
            constant
            if constant is None
            else torch.full((), constant, dtype=self.trace.wide, device=self._device)
        )
        return len(self.registers) - 1

    def _take_scratch(self) -> int:
        if self._free:
            return self._free.pop()
        self.scratch.append(self._new_register())
        return self.scratch[-1]

    def _scratch_of(self, value: Value) -> int | None:
        memory = self._memory.get(value)
        return self.scratch.index(memory) if memory in self.scratch else None
