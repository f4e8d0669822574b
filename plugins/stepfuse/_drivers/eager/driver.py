"""The batched torch driver: sorts tensors into batches and runs their rule on each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch

from stepfuse._drivers.sums import Sums
from stepfuse._drivers.tasks import Task
from stepfuse._language.stacked import chunk_elements
from stepfuse._language.trace import Trace
from stepfuse._language.values import Shape
from stepfuse._state.blocks import Block, Rows, adjacent, largest_state

from .batch import Supply, run_batch
from .program import Program
from .workspace import Workspace

T = TypeVar("T")

_INDEX = attrgetter("slot.index")


def chunks(items: Sequence[T], size: int, device: torch.device) -> Iterator[list[T]]:
    """Split items of ``size`` elements each evenly, into lists of one chunk at most."""
    count = -(-len(items) // max(1, chunk_elements(device) // size))
    for at in range(count):
        yield list(items[at * len(items) // count : (at + 1) * len(items) // count])


def trace_rule(task: Task, shape: Shape, dtype: torch.dtype) -> Trace:
    variant = task.variant
    trace = Trace(shape, dtype, variant.guard)
    return trace.follow(variant.rule, variant.flags, task.coefficients.numbers)


def batches(tasks: list[Task]) -> Iterator[tuple[Block, list[Task]]]:
    """Tasks that share a block, a variant and their gradients' dtype, in order of row."""
    # Bookkeeping comes first, all together: between batches the cache is cold.
    for block, members in list(_by_block(tasks)):
        alike: dict[Any, list[Task]] = defaultdict(list)
        device = block.device
        for task in members:
            if task.grad.device != device:  # the weights were offloaded after backward
                task.grad = task.grad.to(device)
            alike[task.variant, task.grad.dtype].append(task)
        for same in alike.values():
            yield block, same


def _by_block(tasks: list[Task]) -> Iterator[tuple[Block, list[Task]]]:
    """Tasks without a sound block get a new one."""
    known: dict[Block | None, list[Task]] = defaultdict(list)
    for task in sorted(tasks, key=_INDEX):
        known[task.slot.block].append(task)
    homeless: dict[Any, list[Task]] = defaultdict(list)
    for block, members in known.items():
        if block is not None and block.holds(members):
            yield block, members
            continue
        for task in members:
            param = task.slot.param
            homeless[task.variant, param.shape, param.dtype, param.device].append(task)
    known.clear()  # lets each old block go as soon as its rows have moved
    for (_, shape, _, device), members in homeless.items():
        members.sort(key=_INDEX)
        for chunk in chunks(members, shape.numel(), device):
            yield Block(chunk), chunk


class TorchDriver:
    def __init__(self) -> None:
        self._programs: dict[Any, Program] = {}
        self._workspace = Workspace()

    def run(self, block: Block, tasks: list[Task], sums: Sums, supply: Supply | None) -> None:
        """Update one of the `batches`."""
        program = self._program(tasks[0], block)
        block.provide(program.trace)
        # Scattered rows are copied, and state can be much larger than its parameter.
        size = largest_state(program.trace)
        for batch in [tasks] if adjacent(tasks) else chunks(tasks, size, block.device):
            rows = Rows(block, batch, program.trace)
            shares = run_batch(program, batch, rows.stacks, self._workspace, supply)
            rows.write_back()
            sums.record([task.slot.index for task in batch], shares)

    def end_step(self) -> None:
        self._workspace.trim()

    def _program(self, task: Task, block: Block) -> Program:
        alone = 2 * math.prod(block.shape) > chunk_elements(block.device)
        dense = (
            alone
            and task.slot.param.is_contiguous()
            and task.grad.is_contiguous()
            and task.grad.dtype == block.dtype
        )
        key = (task.variant, block.shape, block.dtype, block.device, dense)
        if key not in self._programs:
            trace = trace_rule(task, block.shape, block.dtype)
            self._programs[key] = Program(trace, block.device, alone, dense)
        return self._programs[key]
