"""Turns the moments that bitsandbytes saved into ours, without ever holding them all in float32.

Its 8-bit moments are indices into a saved table of 256 values, times the largest size in their
block. Small tensors have plain ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .forms import Form, flat_outer_axes, scale_key, scales_shape
from .loading import Entry, SavedGroup, check_entry, drop
from .pieces import Holder, Piece, spans

_WRAPPER = "__bnb_optimizer_quant_state__"
_UNUSED = ("alpha", "t_alpha", "t_beta3")
_GROUP_KEYS = {"params", "lr", "initial_lr", "betas", "eps", "weight_decay", *_UNUSED}
_BLOCK_SIZES = (256, 2048)  # from release 0.44, and before it


def wrote(saved: SavedGroup, moments: int) -> bool:
    """Whether it did, for an optimizer with so many moments."""
    states = [*map(_unwrapped, saved.states())]
    counts = {("state1" in state) + ("state2" in state) for state in states}
    if not counts:  # a group that never stepped has only its options to tell by
        return saved.has("betas", "eps") and saved.values.keys() <= _GROUP_KEYS
    return saved.has("betas", "eps") and counts == {moments}


def adopt(groups: list[SavedGroup], moments: Mapping[str, Form]) -> None:
    """``moments`` has our key and 8-bit form for each of its ``state1`` and ``state2``."""
    packed = False
    for group in groups:
        drop(group.values, *_UNUSED)
        for param, key, state in group.entries:
            theirs = Entry(param, key, _unwrapped(state))
            state.clear()
            state["step"] = int(theirs.state["step"])
            for at, (name, form) in enumerate(moments.items(), 1):
                check_entry(theirs, {f"state{at}": tuple(param.shape)})
                if theirs.state[f"state{at}"].is_floating_point():
                    state[name] = theirs.state[f"state{at}"]
                else:
                    state.update(_repacked(theirs, at, name, form))
                    packed = True
    for group in groups if packed else ():
        group.values["state_bits"] = 8


def _unwrapped(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, **state.get(_WRAPPER, {})}


def _repacked(entry: Entry, at: int, key: str, form: Form) -> dict[str, Tensor]:
    indices, shape = entry.state[f"state{at}"].contiguous(), tuple(entry.param.shape) or (1,)
    size, name = indices.numel(), f"max{at}"  # with block_wise=False
    block = size
    if name not in entry.state:
        name, counts = f"absmax{at}", {-(-size // x): x for x in _BLOCK_SIZES[::-1]}
        block = counts.get(len(entry.state.get(name, ())), _BLOCK_SIZES[0])
    check_entry(entry, {f"qmap{at}": (256,), name: (-(-size // block),)})
    table, peaks = (entry.state[x].to(indices.device, torch.float32) for x in (f"qmap{at}", name))
    ours = {
        key + form.value: torch.empty_like(indices, dtype=form.dtype),
        scale_key(key): indices.new_empty(scales_shape(shape, flat_outer_axes(shape))),
    }
    holder = Holder(indices, ours, torch.float32)
    for start, stop in spans(holder):
        blocks = torch.arange(start, stop, device=indices.device) // block
        values = table[indices.view(-1)[start:stop].int()] * peaks[blocks]
        Piece([holder], start, stop).write(key, values[None])
    return ours
