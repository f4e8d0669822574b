"""The work that an optimizer hands to a driver."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from stepfuse._devices import upload
from stepfuse._language import randomness, scalars
from stepfuse._language.rule import Rule
from stepfuse._language.scalars import Number
from stepfuse._language.trace import ONE, Trace
from stepfuse._state.blocks import Block, Slot

#: Given some parameters and a random key for each, the stack for a `Trace.supplied` value.
Supply: TypeAlias = Callable[[list[Tensor], list[int]], Tensor]


@dataclass(eq=False)
class Coefficients:
    """What a rule is told on one step. It may branch on ``flags``, never on ``numbers``."""

    flags: Mapping[str, Any]
    numbers: Mapping[str, Number]
    supplies: Mapping[str, Supply] = field(default_factory=dict)

    def __post_init__(self) -> None:
        #: The numbers that are known without asking the device.
        self.on_host = {name: x for name, x in self.numbers.items() if isinstance(x, int | float)}
        self._placed: dict[Any, dict[str, Tensor]] = {}

    def placed(self, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """The numbers as 0-d tensors."""
        if (dtype, device) not in self._placed:
            host = {ONE: 1.0} | self.on_host
            placed = dict(zip(host, upload([*host.values()], dtype, device).unbind(), strict=True))
            rest = {name: scalars.scalar(x) for name, x in self.numbers.items() if name not in host}
            if rest:
                values = scalars.evaluate(scalars.record([*rest.values()]), device)
                placed |= dict(zip(rest, torch.stack(values).to(dtype).unbind(), strict=True))
            self._placed[dtype, device] = placed
        return self._placed[dtype, device]


@dataclass(frozen=True, eq=False)
class Variant:
    """All that shapes a program except the tensor. Tensors share a batch only within one."""

    rule: Rule
    host_numbers: frozenset[str]
    stochastic_rounding: bool
    seed: int
    group: int


@dataclass(eq=False, slots=True)
class Task:
    """One tensor to update."""

    slot: Slot
    grad: Tensor
    state: dict[str, Any]
    variant: Variant
    coefficients: Coefficients

    @property
    def block(self) -> Block:
        """Where its state is, once it is in a batch. A sharded tensor has none."""
        assert self.slot.block is not None
        return self.slot.block

    def random_key(self) -> int:
        return randomness.key(self.variant.seed, self.slot.index, self.state["step"])


def step_keys(tasks: list[Task]) -> list[int]:
    """Random keys that tensors share if they are on the same step."""
    moments = [(task.variant.seed, task.state["step"]) for task in tasks]
    keys = {moment: randomness.key(*moment) for moment in set(moments)}
    return [keys[moment] for moment in moments]


def numbers_of(tasks: list[Task], trace: Trace) -> dict[str, Tensor]:
    """The numbers as tensors: shared where the tasks agree, and otherwise one for each."""
    first, device = tasks[0].coefficients, tasks[0].slot.param.device
    numbers = first.placed(trace.working_dtype, device)
    if all(task.coefficients is first for task in tasks):
        return numbers
    numbers = dict(numbers)
    for name in first.on_host:  # device values belong to the group, so only these can differ
        column = [task.coefficients.on_host[name] for task in tasks]
        if len(set(column)) > 1:
            shape = (-1, *[1] * len(trace.shape))
            numbers[name] = upload(column, trace.working_dtype, device).view(shape)
    return numbers
