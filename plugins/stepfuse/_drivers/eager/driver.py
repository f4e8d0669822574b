"""The driver that needs nothing but torch. It takes any rule, on tensors that are not sharded."""

from __future__ import annotations

import math
from collections.abc import Hashable

from stepfuse._devices import chunk_elements, chunks
from stepfuse._drivers.protocol import Batch
from stepfuse._drivers.sums import Sums
from stepfuse._drivers.tasks import Task
from stepfuse._state.blocks import Rows, adjacent, largest_state

from .batch import run_batch
from .program import Program
from .workspace import Workspace


class EagerDriver:
    def __init__(self) -> None:
        self._programs: dict[Hashable, Program] = {}
        self._workspace = Workspace()

    def accepts(self, batch: Batch) -> bool:
        return not batch[0].slot.sharded

    def run(self, batches: list[Batch], sums: Sums) -> None:
        for batch in batches:
            block, program = batch[0].block, self._program(batch[0])
            block.provide(program.trace)
            # Scattered rows are copied, and state can be much larger than its parameter.
            parts = [batch]
            if not adjacent(batch):
                parts = [*chunks(batch, largest_state(program.trace), block.device)]
            for tasks in parts:
                rows = Rows(block, tasks, program.trace)
                shares = run_batch(program, tasks, rows.stacks, self._workspace)
                rows.write_back()
                sums.record([task.slot.index for task in tasks], shares)

    def end_step(self) -> None:
        self._workspace.trim()

    def _program(self, task: Task) -> Program:
        block = task.block
        alone = 2 * math.prod(block.shape) > chunk_elements(block.device)
        dense = (
            alone
            and task.slot.param.is_contiguous()
            and task.grad.is_contiguous()
            and task.grad.dtype == block.dtype
        )
        key = (task.variant, block.shape, block.dtype, block.device, dense)
        if key not in self._programs:
            trace = task.variant.rule.trace(block.shape, block.dtype)
            self._programs[key] = Program(trace, task.variant, block.device, alone, dense)
        return self._programs[key]
