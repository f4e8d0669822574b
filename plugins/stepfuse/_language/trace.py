"""What a rule sees of one tensor, and the record of what it does to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from .values import Shape, Value, flat, pointwise

Start: TypeAlias = float | Callable[[torch.Tensor], torch.Tensor]
# An entry of a parameter's state, or one item of an entry that is a list.
StateKey: TypeAlias = str | tuple[str, int]
# A rule: given one tensor, and its flags and numbers as attributes, records an update.
Rule: TypeAlias = Callable[["Trace", Any], None]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of all arithmetic on a parameter stored as ``dtype``."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """The usual dtype of state: the parameter's, but float16 has too little range."""
    return torch.float32 if dtype == torch.float16 else dtype


@dataclass(frozen=True)
class StateSpec:
    shape: Shape
    saved_shape: Shape
    dtype: torch.dtype
    start: Start
    stochastic: bool = False
    # Shapes cannot tell these from the rest: on small tensors they coincide.
    stride: int = 1  # above 1 for state of a sample, as `Value.every` takes it
    scalar: bool = False


@dataclass(frozen=True)
class Store:
    """``old`` is replaced by ``new``, unless ``when`` is 0."""

    old: Value
    new: Value
    when: Value | None


class Trace:
    """One parameter, its gradient and its state, as symbolic values.

    With ``guard``, a gradient that is not finite reads as zero, and nothing is stored or
    added to a sum for that tensor. So a rule must stay finite on a zero gradient.
    """

    def __init__(self, shape: Shape, dtype: torch.dtype, guard: bool) -> None:
        self.true_shape = shape
        self.shape = shape or (1,)
        self.dtype = dtype
        self.wide = working_dtype(dtype)
        self.state_dtype = stored_dtype(dtype)
        self.states: dict[StateKey, StateSpec] = {}
        self.stores: list[Store] = []
        self.sums: dict[str, Value] = {}
        self.descent: Value | None = None  # the rate, if the rule calls `descend`
        self.param = Value("param", (), self.shape)
        self.grad = Value("grad", (), self.shape)
        self.healthy: Value | None = None
        if guard:
            # A sum is the cheapest pass, and also shows entries whose squares would overflow.
            total = Value("rough_sum", (self.grad,), flat(len(self.shape), 1))
            self.healthy = total.abs() < math.sqrt(torch.finfo(self.wide).max) / 16
            self.grad = pointwise("screen", self.grad, self.healthy)
            self.sums["nonfinite"] = 1 - self.healthy

    def follow(self, rule: Rule, flags: Mapping[str, Any], numbers: Iterable[str]) -> Trace:
        """Record what ``rule`` does, given its flags and the names of its numbers."""
        rule(self, SimpleNamespace(**flags, **{name: self.number(name) for name in numbers}))
        return self

    def number(self, name: str) -> Value:
        """A coefficient that may change from step to step."""
        return Value("number", (), flat(len(self.shape), 1), name)

    def supplied(self, name: str) -> Value:
        """A tensor of the parameter's shape that the optimizer supplies on each step."""
        return Value("supplied", (), self.shape, name)

    def state(
        self,
        key: StateKey,
        dtype: torch.dtype,
        shape: Shape | None = None,
        *,
        saved_shape: Shape | None = None,
        start: Start = 0.0,
        stochastic: bool = False,
    ) -> Value:
        """Declare a state tensor and return its value before this step.

        ``start`` is a number, or a function of the stacked parameters. ``stochastic`` marks
        a copy of the weights, which is rounded as they are.
        """
        if saved_shape is None:
            saved_shape = self.true_shape if shape is None else shape
        shape = shape or self.shape
        self.states[key] = StateSpec(shape, saved_shape, dtype, start, stochastic)
        return Value("state", (), shape, key)

    def sampled_state(self, key: str, dtype: torch.dtype, stride: int, start: Start = 0.0) -> Value:
        """State for every ``stride``-th element: a vector, unless that is all of them."""
        if stride == 1:
            return self.state(key, dtype, start=start)
        sample = self.param.every(stride)
        self.states[key] = StateSpec(sample.shape, (sample.size,), dtype, start, stride=stride)
        return Value("state", (), sample.shape, key)

    def scalar_state(self, key: str, start: float = 0.0) -> Value:
        shape = flat(len(self.shape), 1)
        self.states[key] = StateSpec(shape, (), self.wide, start, scalar=True)
        return Value("state", (), shape, key)

    def buffer(self, key: StateKey, dtype: torch.dtype, shape: Shape, start: Start) -> Value:
        """Declare state for a `call`, which gets it as stored and changes it in place."""
        self.states[key] = StateSpec(shape, shape, dtype, start)
        return Value("buffer", (), shape, key)

    def store(self, old: Value, new: Value, when: Value | None = None) -> Value:
        """Make ``new`` the next value of the parameter or state ``old``, and return it."""
        self.stores.append(Store(old, new, self._condition(when)))
        return new

    def descend(self, direction: Value, rate: Value) -> None:
        """Store ``param - rate * direction``, which saves a pass if that is all the rule does.

        ``rate`` is a host number that the group shares, and ``direction`` is 0 for a tensor that
        the guard skips.
        """
        self.descent = rate
        self.stores.append(Store(self.param, self.param - pointwise("mul", direction, rate), None))

    def add_to(self, name: str, share: Value, when: Value | None = None) -> None:
        """Contribute to a sum over the group's tensors, known when the step closes."""
        condition = self._condition(when)
        self.sums[name] = share if condition is None else share * condition

    def count(self, name: str, when: Value | None = None) -> None:
        """Add 1 to a sum."""
        condition = self._condition(when)
        self.sums[name] = self.number("one") if condition is None else condition

    def if_healthy(self, value: Value) -> Value:
        """``value``, or 0 for a tensor that the guard skips."""
        return value if self.healthy is None else value * self.healthy

    def _condition(self, when: Value | None) -> Value | None:
        return self.healthy if when is None else self.if_healthy(when)
