"""What every driver does, and the batches that it is given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Protocol, TypeAlias

from stepfuse._devices import chunks
from stepfuse._state.blocks import Block
from stepfuse._state.shards import shard_of

from .sums import Sums
from .tasks import Task

#: Tasks of one variant, shape, dtype and device, in order. They share a block or a sharding.
Batch: TypeAlias = list[Task]

_INDEX = attrgetter("slot.index")


class Driver(Protocol):
    """A way to run rules. A tensor's result must not depend on what else is in its batch."""

    def accepts(self, batch: Batch) -> bool:
        """Whether it can update these tensors."""

    def run(self, batches: list[Batch], sums: Sums) -> None:
        """Update weights and state, making any state that is missing, and record the sums."""

    def end_step(self) -> None:
        """Let go of what should not be kept between steps."""


def in_batches(tasks: list[Task]) -> list[Batch]:
    whole: list[Task] = []
    alike: dict[Hashable, Batch] = defaultdict(list)
    for task in sorted(tasks, key=_INDEX):
        if task.slot.sharded:
            param = task.slot.param
            kind = (param.shape, param.dtype, param.device, shard_of(param))
            alike[task.variant, kind].append(task)
        else:
            whole.append(task)
    for block, members in _by_block(whole):
        device = block.device
        for task in members:
            if task.grad.device != device:  # the weights were offloaded after backward
                task.grad = task.grad.to(device)
            alike[task.variant, block, task.grad.dtype].append(task)
    return [*alike.values()]


def _by_block(tasks: list[Task]) -> Iterator[tuple[Block, list[Task]]]:
    """Tasks without a sound block get a new one."""
    known: dict[Block | None, list[Task]] = defaultdict(list)
    for task in tasks:
        known[task.slot.block].append(task)
    homeless: dict[Hashable, list[Task]] = defaultdict(list)
    for block, members in known.items():
        if block is not None and block.holds(members):
            yield block, members
            continue
        for task in members:
            param = task.slot.param
            homeless[task.variant, param.shape, param.dtype, param.device].append(task)
    for members in homeless.values():
        members.sort(key=_INDEX)
        first = members[0].slot.param
        for chunk in chunks(members, first.numel(), first.device):
            yield Block(chunk), chunk
