"""Sorts tensors into batches, and remembers the result, as most steps are like the last."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter, countOf, itemgetter

from torch import Tensor

from stepfuse._devices import chunks
from stepfuse._state.blocks import Block, Members, Picker, Slot, picker
from stepfuse._state.shards import shard_of
from stepfuse._torch import Forms

from .recent import Recent
from .tasks import Batch, Variant, Work

_PARAM, _DTYPE, _DEVICE = map(attrgetter, ("param", "dtype", "device"))
_VARIANT = itemgetter(0)


@dataclass
class _Sorting:
    """Each batch's members and its way to pick from the work's lists, and what decided those."""

    batches: list[tuple[Members, Picker]]
    slots: list[Slot]
    variants: list[Variant]
    grad_dtypes: list[Hashable]
    #: Of the weights and gradients, if they were all `Batch.dense`.
    forms: Forms | None = None


class Sorter:
    def __init__(self) -> None:
        self._sortings: Recent[_Sorting] = Recent()

    @contextmanager
    def sorted(self, work: Work) -> Iterator[list[Batch]]:
        """Members have their state only within this block, so that it is the user's to free."""
        batches = self._batches(work) if work.slots else []
        try:
            yield batches
        finally:
            for batch in batches:
                batch.members.states = ()

    def end_step(self) -> None:
        self._sortings.end_step()

    def _batches(self, work: Work) -> list[Batch]:
        key, variants = (work.slots[0], len(work.slots)), [*map(_VARIANT, work.assignments)]
        tensors, sorting = [*map(_PARAM, work.slots), *work.grads], self._sortings.get(key)
        if sorting is not None and not _has_same_state(sorting, work, variants):
            sorting = None
        if sorting is not None and sorting.forms and sorting.forms.are_those_of(tensors):
            return [
                Batch(x, pick(work.grads), pick(work.assignments), True)
                for x, pick in sorting.batches
            ]
        grad_dtypes = [*map(_DTYPE, work.grads)]
        if (
            sorting is None
            or sorting.grad_dtypes != grad_dtypes
            or not all(members.are_of_their_kind() for members, _ in sorting.batches)
        ):
            found = [(members, picker(places)) for members, places in _sorted(work)]
            sorting = self._sortings.keep(
                key, _Sorting(found, [*work.slots], variants, grad_dtypes)
            )
        batches = [_batch(members, pick, work) for members, pick in sorting.batches]
        sorting.forms = Forms(tensors) if all(batch.dense for batch in batches) else None
        return batches


def _has_same_state(sorting: _Sorting, work: Work, variants: list[Variant]) -> bool:
    if (sorting.slots, sorting.variants) != ([*work.slots], variants):
        return False
    for members, pick in sorting.batches:
        members.states = pick(work.states)
    return all(members.has_state_in_place() for members, _ in sorting.batches)


def _batch(members: Members, pick: Picker, work: Work) -> Batch:
    grads, first = pick(work.grads), members.params[0]
    if countOf(map(Tensor.numel, grads), first.numel()) < len(grads):
        raise RuntimeError(
            f"A parameter of shape {tuple(first.shape)} has a gradient of another size. Its data "
            "was replaced after backward: set its grad to None when you do that."
        )
    if any(map(Tensor.is_neg, members.params)):
        raise ValueError(
            f"A parameter of shape {tuple(first.shape)} is a lazily negated view, as the imaginary "
            "part of a conjugate is. Make the parameter from tensor.resolve_neg()."
        )
    # A gradient may have been offloaded after backward. One that came through a conjugate may be
    # negated by a flag alone, which a kernel would not see.
    if countOf(map(_DEVICE, grads), first.device) < len(grads) or any(map(Tensor.is_neg, grads)):
        plain = [grad.to(first.device).resolve_neg() for grad in grads]
        return Batch(members, plain, pick(work.assignments))
    dense = not members.sharded and all(map(Tensor.is_contiguous, [*members.params, *grads]))
    return Batch(members, grads, pick(work.assignments), dense)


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
        members = _members(work, some)
        if block is None or not (members.has_state_in_place() and members.are_of_their_kind()):
            for at in some:
                param = work.slots[at].param
                homeless[work.assignments[at][0], param.shape, param.dtype, param.device].append(at)
    for some in homeless.values():
        some.sort(key=lambda at: work.slots[at].index)
        first = work.slots[some[0]].param
        for chunk in chunks(some, first.numel(), first.device):
            _members(work, chunk).move_to_new_block()
