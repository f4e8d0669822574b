"""The distance that a tensor has travelled from its start, which drives Prodigy's estimate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepfuse._language.trace import Trace
from stepfuse._language.values import Value
from stepfuse._torch import is_sharded


def note_zero_starts(params: list[Tensor], state: Mapping[Tensor, dict[str, Any]]) -> None:
    """A tensor that starts at zero, like half of a LoRA, needs no copy of its start.

    A shard cannot tell, so it keeps one.
    """
    for param in params:
        state[param]["zero_start"] = False
    params = [param for param in params if not param.is_meta and not is_sharded(param)]
    for device in {param.device for param in params}:
        here = [param for param in params if param.device == device]
        nonzero = torch.stack([param.any() for param in here]).tolist()
        for param, has_values in zip(here, nonzero, strict=True):
            state[param]["zero_start"] = not has_values


def back_to_start(t: Trace, w: Value, stride: int, dtype: torch.dtype, zero_start: bool) -> Value:
    """The start less ``w``, at every ``stride``-th element."""
    here = w.every(stride)
    if zero_start:
        return 0 - here
    return t.sampled_state("p0", dtype, stride, lambda params: params) - here
