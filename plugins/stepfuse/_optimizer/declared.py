"""The state that a rule declares, found by tracing it and running nothing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from stepfuse._language.rule import Rule
from stepfuse._language.trace import StateSpec, Trace
from stepfuse._state.blocks import Slot
from stepfuse._state.loading import Entry, Shapes
from stepfuse._state.shards import by_row_shape
from stepfuse._torch import is_sharded

from .algorithm import Algorithm


class Declared:
    """What each of a group's tensors will need on its next step."""

    def __init__(self, algorithm: Algorithm, group: Mapping[str, Any]) -> None:
        self._algorithm, self._group = algorithm, dict(group)
        self._traced: dict[Hashable, Trace] = {}

    def specs(self, entry: Entry, fullest: bool = False) -> dict[str, StateSpec]:
        """The entries that are single tensors."""
        specs = self.trace(entry, fullest).states if entry.param.numel() else {}
        return {key: spec for key, spec in specs.items() if isinstance(key, str)}

    def shapes(self, entry: Entry) -> Shapes:
        if entry.param.numel() == 0:
            return {}
        counters = self._next(entry)[1].keys() - entry.state.keys()
        shapes: dict[str, Any] = dict.fromkeys(["step", *counters])
        for key, spec in self.trace(entry).states.items():
            if not isinstance(key, str):
                shapes.setdefault(key[0], []).append(spec.saved_shape)
            elif spec.stride > 1 and is_sharded(entry.param):
                shapes[key] = by_row_shape(entry.param.shape, spec.stride)
            else:
                shapes[key] = spec.saved_shape
        return shapes

    def trace(self, entry: Entry, fullest: bool = False) -> Trace:
        """``fullest`` includes the state that this tensor does without."""
        algorithm, param, phase = self._algorithm, entry.param, self._next(entry)[0]
        key = (phase, param.shape, param.dtype, fullest)
        if key not in self._traced:
            coefficients = algorithm.coefficients(self._group, phase)
            flags = {
                **coefficients.flags,
                **dict.fromkeys(algorithm.state_saving_flags * fullest, False),
            }
            rule = Rule(algorithm.rule, flags, (*coefficients.numbers,), algorithm.sums)
            self._traced[key] = rule.trace(tuple(param.shape), param.dtype)
        return self._traced[key]

    def _next(self, entry: Entry) -> tuple[Hashable, dict[str, Any]]:
        """The phase of the next step, and a copy of the state with its counters advanced."""
        state = {**entry.state, "step": entry.state.get("step", 0) + 1}
        return self._algorithm.phase(self._group, Slot(entry.param, 0, 0, False), state), state
