"""State kept stacked, with each parameter's entry in ``optimizer.state`` a view of its row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter, is_, itemgetter
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from stepfuse._devices import upload
from stepfuse._language.trace import StateKey, StateSpec, Trace

T = TypeVar("T")

_KIND = attrgetter("slot.param.shape", "slot.param.dtype", "slot.param.device")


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


class Member(Protocol):
    """A parameter, and its entry in ``optimizer.state``."""

    slot: Slot
    state: dict[str, Any]


def _picked(items: list[T], rows: list[int] | None) -> list[T]:
    return items if rows is None else [items[row] for row in rows]


def _entries(states: list[dict[str, Any]], key: StateKey) -> Iterator[Tensor]:
    if isinstance(key, str):
        return map(itemgetter(key), states)
    return (state[key[0]][key[1]] for state in states)


def _read(state: dict[str, Any], key: StateKey) -> Tensor | None:
    if isinstance(key, str):
        return state.get(key)
    items = state.get(key[0], ())
    return items[key[1]] if key[1] < len(items) else None


def _write(state: dict[str, Any], key: StateKey, view: Tensor) -> None:
    if isinstance(key, str):
        state[key] = view
    else:
        name, at = key
        items = state.get(name, [])
        state[name] = [*items[:at], view, *items[at + 1 :]]


class Block:
    """The state of tensors that have one shape, dtype and device, and first stepped together."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._params = [member.slot.param for member in members]
        self._states = [member.state for member in members]
        first = self._params[0]
        self.shape, self.dtype, self.device = tuple(first.shape), first.dtype, first.device
        self.stacks: dict[StateKey, Tensor] = {}
        self._addresses: dict[StateKey, list[int]] = {}
        for row, member in enumerate(members):
            member.slot.block, member.slot.row = self, row

    def __len__(self) -> int:
        return len(self._params)

    def holds(self, members: Sequence[Member]) -> bool:
        """False once a host has moved or cast a parameter, or some of its state has gone."""
        # On a GPU this is much of a LoRA's step, so the loops are left to `map`.
        kind, states = (self.shape, self.dtype, self.device), [member.state for member in members]
        if not all(map(kind.__eq__, map(_KIND, members))):
            return False
        rows = None if len(members) == len(self) else [member.slot.row for member in members]
        if not all(map(is_, states, _picked(self._states, rows))):
            return False
        try:
            return all(
                list(map(Tensor.data_ptr, _entries(states, key))) == _picked(addresses, rows)
                for key, addresses in self._addresses.items()
            )
        except LookupError:
            return False

    def provide(self, trace: Trace) -> None:
        """Make the state that ``trace`` declares."""
        for key, spec in trace.states.items():
            stack = self.stacks.get(key)
            if stack is None or stack.dtype != spec.dtype or stack.shape[1:] != spec.shape:
                self._stack(key, spec)

    def _stack(self, key: StateKey, spec: StateSpec) -> None:
        stack = torch.empty((len(self), *spec.saved_shape), dtype=spec.dtype, device=self.device)
        entries = [_read(state, key) for state in self._states]
        if any(entry is None for entry in entries):
            if callable(spec.start):
                start = spec.start(torch.stack(self._params))
                sampled = spec.stride > 1
                stack.copy_(start.reshape(len(self), -1)[:, :: spec.stride] if sampled else start)
            else:
                stack.fill_(spec.start)
        views = stack.unbind()
        for view, entry in zip(views, entries, strict=True):
            if entry is None:
                continue
            if entry.shape not in (view.shape, (view.numel(),)):  # some state is saved flat
                raise ValueError(
                    f"The state {key!r} of a parameter of shape {self.shape} has shape "
                    f"{tuple(entry.shape)}, not {spec.saved_shape}. It was made for another model "
                    "or with other options: restore those, or start with a fresh optimizer."
                )
            view.copy_(entry.reshape(view.shape))
        for state, view in zip(self._states, views, strict=True):
            _write(state, key, view)
        self.stacks[key] = stack.view(len(self), *spec.shape)
        self._addresses[key] = [view.data_ptr() for view in views]


class Rows:
    """Some rows of a block's state: a slice where they are adjacent, and otherwise a copy."""

    def __init__(self, block: Block, members: Sequence[Member], trace: Trace) -> None:
        self._block = block
        self._index: Tensor | None = None
        stacks = {key: block.stacks[key] for key in trace.states}
        first = members[0].slot.row
        if len(members) == len(block):
            self.stacks = stacks
        elif adjacent(members):
            self.stacks = {
                key: stack[first : first + len(members)] for key, stack in stacks.items()
            }
        else:
            self._index = upload([member.slot.row for member in members], torch.int64, block.device)
            self.stacks = {key: stack.index_select(0, self._index) for key, stack in stacks.items()}

    def write_back(self) -> None:
        if self._index is not None:
            for key, stack in self.stacks.items():
                self._block.stacks[key].index_copy_(0, self._index, stack)


def adjacent(members: Sequence[Member]) -> bool:
    """Whether members, sorted by row, have no row missing between them."""
    return members[-1].slot.row - members[0].slot.row == len(members) - 1


def largest_state(trace: Trace) -> int:
    return max((math.prod(spec.shape) for spec in trace.states.values()), default=1)
