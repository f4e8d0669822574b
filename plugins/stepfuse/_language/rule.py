"""A rule with its flags settled, which can be traced for any tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from .operations import RuleError
from .trace import Trace
from .values import Shape
from .verifier import verify


class _Coefficients(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise RuleError(f"The rule reads {name!r}, and its coefficients are {[*vars(self)]}.")


@dataclass(frozen=True)
class Rule:
    """``formulas`` records one tensor's update, and reads ``flags`` and ``numbers`` by name."""

    formulas: Callable[[Trace, Any], object]
    flags: Mapping[str, Any]
    numbers: tuple[str, ...]
    #: The sums that it may add to.
    sums: tuple[str, ...] = ()
    guard: bool = False
    #: As `Trace` takes it.
    scaled: bool = False

    def __hash__(self) -> int:
        """Equal rules share their kernels, between optimizers too."""
        return hash((self.formulas, frozenset(self.flags.items()), self.numbers, self.guard))

    def trace(self, shape: Shape, dtype: torch.dtype) -> Trace:
        """What it does to a tensor like this. Raises `RuleError` if that makes no sense."""
        trace = Trace(shape, dtype, self.guard, self.scaled)
        numbers = {name: trace.number(name) for name in self.numbers}
        if self.formulas(trace, _Coefficients(**self.flags, **numbers)) is not None:
            raise RuleError(
                "The rule returns a value, which would train nothing. Record the update with "
                "t.store(t.param, ...), and return None."
            )
        verify(trace, self.numbers, self.sums)
        return trace

    def guard_alone(self) -> Rule:
        """The pass that must come before a scaled rule. It changes nothing."""
        return Rule(_nothing, {}, (), self.sums, guard=True)


def _nothing(t: Trace, c: Any) -> None:
    pass
