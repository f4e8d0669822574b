"""The work that an optimizer hands to a driver."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepfuse._devices import upload
from stepfuse._language import randomness, scalars
from stepfuse._language.scalars import Number
from stepfuse._language.trace import Rule

if TYPE_CHECKING:
    from stepfuse._state.blocks import Block


@dataclass(eq=False, slots=True)
class Slot:
    """A parameter's place: its index among all, its group's, and its row in a block."""

    param: Tensor
    index: int
    group: int
    empty: bool
    sharded: bool = False
    block: Block | None = None
    row: int = 0


@dataclass(eq=False)
class Coefficients:
    """What a rule is told on one step. It may branch on ``flags``, never on ``numbers``."""

    flags: Mapping[str, Any]
    numbers: Mapping[str, Number]
    _placed: dict[Any, dict[str, Tensor]] = field(default_factory=dict, init=False)

    def on_host(self) -> dict[str, float]:
        return {name: x for name, x in self.numbers.items() if isinstance(x, int | float)}

    def placed(self, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """The numbers as 0-d tensors."""
        if (dtype, device) not in self._placed:
            host = {"one": 1.0} | self.on_host()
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
    flags: Mapping[str, Any]
    guard: bool
    stochastic: bool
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

    def random_key(self) -> int:
        return randomness.key(self.variant.seed, self.slot.index, self.state["step"])
