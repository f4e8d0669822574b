"""The state that a rule declares, found by tracing it and running nothing."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from .graph import Shape
from .loading import Entry, SavedGroup, Shapes
from .tasks import Slot
from .trace import Trace

if TYPE_CHECKING:
    from .optimizer import Optimizer


def state_shapes(optimizer: Optimizer, saved: SavedGroup) -> list[Shapes]:
    """What each of a saved group's tensors will need on its next step."""
    # A rule may do less at a rate of 0, where many runs are saved.
    group = {**saved.values, "lr": saved.values["lr"] or 1.0}

    @cache
    def traced(phase: Hashable, shape: Shape, dtype: torch.dtype) -> Shapes:
        coefficients = optimizer._coefficients(group, phase)
        trace = Trace(shape, dtype, guard=False)
        numbers = {name: trace.number(name) for name in coefficients.numbers}
        optimizer._rule(trace, SimpleNamespace(**coefficients.flags, **numbers))
        shapes: dict[str, Any] = {}
        for key, spec in trace.states.items():
            if isinstance(key, str):
                shapes[key] = spec.saved_shape
            else:
                shapes.setdefault(key[0], []).append(spec.saved_shape)
        return shapes

    def needs(entry: Entry) -> Shapes:
        if entry.param.numel() == 0:
            return {}
        state = {**entry.state, "step": entry.state.get("step", 0) + 1}
        phase = optimizer._phase(group, Slot(entry.param, 0, 0, empty=False), state)
        counters = dict.fromkeys(["step", *state.keys() - entry.state.keys()])
        return {**counters, **traced(phase, tuple(entry.param.shape), entry.param.dtype)}

    return [needs(entry) for entry in saved.entries]
