"""Sorts tensors into batches, and remembers the result, as most steps are like the last."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from operator import attrgetter, is_, itemgetter
from typing import NamedTuple

from stepfuse._devices import chunks
from stepfuse._state.blocks import Block, Members, Picker, picker
from stepfuse._state.shards import shard_of

from .recent import Recent
from .tasks import Batch, Variant, Work

_DTYPE, _DEVICE, _VARIANT = attrgetter("dtype"), attrgetter("device"), itemgetter(0)


class _Sorting(NamedTuple):
    """Each batch's members and its way to pick from the work's lists, and what decided those."""

    batches: list[tuple[Members, Picker]]
    variants: list[Variant]
    grad_dtypes: list[Hashable]


class Sorter:
    def __init__(self) -> None:
        self._sortings: Recent[_Sorting] = Recent()

    def batches(self, work: Work) -> list[Batch]:
        key = tuple(work.slots)
        kinds = ([*map(_VARIANT, work.assignments)], [*map(_DTYPE, work.grads)])
        sorting = self._sortings.get(key)
        if sorting is None or sorting[1:] != kinds or not _still_holds(sorting, work):
            found = [(members, picker(places)) for members, places in _sorted(work)]
            sorting = self._sortings.keep(key, _Sorting(found, *kinds))
        batches = []
        for members, pick in sorting.batches:
            grads, device = pick(work.grads), members.params[0].device
            if [*map(_DEVICE, grads)].count(device) < len(grads):  # offloaded after backward
                grads = [grad.to(device) for grad in grads]
            batches.append(Batch(members, grads, pick(work.assignments)))
        return batches

    def end_step(self) -> None:
        self._sortings.end_step()


def _still_holds(sorting: _Sorting, work: Work) -> bool:
    return all(
        all(map(is_, pick(work.states), members.states)) and members.are_in_place()
        for members, pick in sorting.batches
    )


def _sorted(work: Work) -> Iterator[tuple[Members, list[int]]]:
    slots, alike = work.slots, defaultdict(list)
    places = sorted(range(len(slots)), key=lambda at: slots[at].index)
    _give_blocks(work, [at for at in places if not slots[at].sharded])
    for at in places:
        slot, param = slots[at], slots[at].param
        kind = (param.shape, param.dtype, param.device, shard_of(param)) if slot.sharded else None
        alike[work.assignments[at][0], kind or slot.block, work.grads[at].dtype].append(at)
    return ((_members(work, some), some) for some in alike.values())


def _members(work: Work, places: list[int]) -> Members:
    pick = picker(places)
    return Members(pick(work.slots), pick(work.states))


def _give_blocks(work: Work, places: list[int]) -> None:
    """Tensors without a sound block get a new one."""
    known: dict[Block | None, list[int]] = defaultdict(list)
    for at in places:
        known[work.slots[at].block].append(at)
    homeless: dict[Hashable, list[int]] = defaultdict(list)
    for block, some in known.items():
        if block is None or not _members(work, some).are_in_place():
            for at in some:
                param = work.slots[at].param
                homeless[work.assignments[at][0], param.shape, param.dtype, param.device].append(at)
    for some in homeless.values():
        some.sort(key=lambda at: work.slots[at].index)
        first = work.slots[some[0]].param
        for chunk in chunks(some, first.numel(), first.device):
            _members(work, chunk).move_to_new_block()
