"""The distance that a tensor has travelled from its start, which drives Prodigy's estimate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepfuse._language.trace import Trace
from stepfuse._language.values import Value
from stepfuse._optimizer.part import Part
from stepfuse._torch import is_sharded


class Distance(Part):
    """A tensor that starts at zero, like half of a LoRA, needs no copy of its start."""

    def prepare(self, params: list[Tensor]) -> None:
        states = self.run.states
        for param in params:
            states.note(param, "zero_start", False)
        # A shard cannot tell, so it keeps a copy.
        params = [param for param in params if not param.is_meta and not is_sharded(param)]
        for device in {param.device for param in params}:
            here = [param for param in params if param.device == device]
            nonzero = torch.stack([param.any() for param in here]).tolist()
            for param, has_values in zip(here, nonzero, strict=True):
                states.note(param, "zero_start", not has_values)


def starts_at_zero(state: Mapping[str, Any]) -> bool:
    return bool(state.get("zero_start"))


def back_to_start(t: Trace, w: Value, stride: int, dtype: torch.dtype, zero_start: bool) -> Value:
    """The start less ``w``, at every ``stride``-th element."""
    here = w.every(stride)
    if zero_start:
        return 0 - here
    return t.sampled_state("p0", dtype, stride, lambda params: params) - here


def adopt_start(state: dict[str, Any]) -> None:
    """The published releases keep a lone 0 as the start of a tensor that began at zero."""
    start = state.get("p0")
    state["zero_start"] = isinstance(start, Tensor) and start.ndim == 0 and not start.any()
    if state["zero_start"]:
        del state["p0"]
