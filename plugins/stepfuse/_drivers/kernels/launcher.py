"""Launches kernels on many tensors at once, through tables of their addresses."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from stepfuse._devices import chunk_elements, send
from stepfuse._drivers.sums import Sums
from stepfuse._drivers.tasks import Coefficients, Task, step_keys
from stepfuse._language import scalars
from stepfuse._state.blocks import Block
from stepfuse._torch import copy_each

from . import bookkeeping
from .plan import Plan
from .table import FRESH
from .target import Target


class Job(NamedTuple):
    """Tasks of one variant, in one block."""

    plan: Plan
    block: Block
    tasks: list[Task]


class _Operands(NamedTuple):
    """A job with the weights and gradients to run it on, and their addresses."""

    job: Job
    params: list[Tensor]
    grads: list[Tensor]
    param_addresses: list[int]
    grad_addresses: list[int]

    @classmethod
    def of(cls, job: Job, copied: bool = False) -> _Operands:
        params, grads = [task.slot.param for task in job.tasks], [task.grad for task in job.tasks]
        if copied:
            params, grads = _dense_copies(params), _dense_copies(grads)
        return cls(
            job, params, grads, [*map(Tensor.data_ptr, params)], [*map(Tensor.data_ptr, grads)]
        )

    def fit(self) -> bool:
        """Whether the kernels can use the tensors where they lie."""
        addresses = self.param_addresses + self.grad_addresses
        aligned = not self.job.plan.tiling.vectorised or math.gcd(*addresses) % 16 == 0
        return aligned and all(map(Tensor.is_contiguous, self.params + self.grads))


class _Layout:
    """What stays the same for a launch from step to step."""

    def __init__(self, jobs: list[Job]) -> None:
        rows, counts = [], []
        self.regions = self.scratch = 0
        for plan, block, tasks in jobs:
            stacks = [block.stacks[key] for key in plan.trace.states]
            places = [(stack.data_ptr(), stack.nbytes // len(block)) for stack in stacks]
            for task in tasks:
                row = [0] * len(FRESH) + [task.slot.index, self.regions, *plan.tiling.lengths]
                row += [self.scratch + offset for offset in plan.total_offsets]
                rows.append(row + [start + task.slot.row * size for start, size in places])
                counts.append(plan.regions)
                self.regions += plan.regions
                self.scratch += plan.scratch
        self.table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        owners = torch.repeat_interleave(torch.tensor(counts, device="cpu"))
        self.owners = send(owners, jobs[0].block.device)  # the row of each region


class Launcher:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._layouts: dict[Hashable, _Layout] = {}
        self._last_layouts: dict[Hashable, _Layout] = {}
        self._numbers: dict[torch.device, dict[Coefficients, Tensor]] = defaultdict(dict)

    def run(self, jobs: Iterable[Job], sums: Sums) -> None:
        launches: dict[Hashable, list[_Operands]] = defaultdict(list)
        misfits: dict[Hashable, list[Job]] = defaultdict(list)
        for job in jobs:
            key, operands = (job.plan.executables, job.block.device), _Operands.of(job)
            if operands.fit():
                launches[key].append(operands)
            else:  # kernels of their own would sum in another order, and so give other bits
                misfits[key].append(job)
        for alike in launches.values():
            self._launch(alike, sums)
            for operands in alike:
                # Autograd must still notice a weight that changed after it was saved for backward.
                torch.autograd.graph.increment_version(operands.params)
        for waiting in misfits.values():
            while waiting:
                self._launch_on_copies(waiting, sums)

    def end_step(self) -> None:
        self._last_layouts, self._layouts = self._layouts, {}
        self._numbers.clear()

    def _launch_on_copies(self, waiting: list[Job], sums: Sums) -> None:
        """Take about a chunk of elements from ``waiting``."""
        some, room = [], chunk_elements(waiting[0].block.device)
        while waiting and room > 0:
            some.append(_Operands.of(waiting.pop(), copied=True))
            room -= sum(map(Tensor.numel, some[-1].params))
        self._launch(some, sums)
        for operands in some:
            copy_each([task.slot.param for task in operands.job.tasks], operands.params)

    def _launch(self, alike: list[_Operands], sums: Sums) -> None:
        jobs = [operands.job for operands in alike]
        plan, device, layout = jobs[0].plan, jobs[0].block.device, self._layout(jobs)
        tasks = [task for job in jobs for task in job.tasks]
        coefficients = [task.coefficients for task in tasks]
        addresses = {each: self._placed(each, device).data_ptr() for each in set(coefficients)}
        fresh = array("q")
        for column in ("param_addresses", "grad_addresses"):
            for operands in alike:
                fresh.fromlist(getattr(operands, column))
        fresh.fromlist([*map(addresses.__getitem__, coefficients)])
        fresh.fromlist(
            [key >> 32 for key in step_keys(tasks)] if plan.dithers else [0] * len(tasks)
        )
        layout.table[:, : len(FRESH)] = (
            torch.frombuffer(fresh, dtype=torch.int64).view(len(FRESH), -1).T
        )
        table = send(layout.table, device)
        scratch = torch.empty(max(layout.scratch, 1), dtype=torch.float32, device=device)
        arguments = (table, layout.owners, scratch, sums.ledger(device))
        for stage, executable in zip(plan.stages, plan.executables, strict=True):
            executable.launch(layout.regions if stage.kernel.sweep else len(tasks), *arguments)

    def _layout(self, jobs: list[Job]) -> _Layout:
        key = tuple(
            (
                plan,
                *(block.stacks[name].data_ptr() for name in plan.trace.states),
                *[task.slot.row for task in tasks],
                *[task.slot.index for task in tasks],
            )
            for plan, block, tasks in jobs
        )
        layout = self._layouts[key] = self._last_layouts.get(key) or _Layout(jobs)
        return layout

    def _placed(self, coefficients: Coefficients, device: torch.device) -> Tensor:
        placed = self._numbers[device]
        if coefficients not in placed:
            recording = scalars.record([*map(scalars.scalar, coefficients.numbers.values())])
            placed[coefficients] = bookkeeping.evaluate(self._target, recording, device)
        return placed[coefficients]


def _dense_copies(tensors: list[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in tensors]
    copy_each(copies, tensors)
    return copies
