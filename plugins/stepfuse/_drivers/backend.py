"""Chooses a driver for each batch: Triton's kernels, or torch's operations."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from stepfuse._language import scalars
from stepfuse._optimizer.options import OptionError
from stepfuse._state.blocks import Block

from .eager.batch import Supply
from .eager.driver import TorchDriver, batches
from .kernels import bookkeeping, trial
from .kernels.driver import Job, TritonDriver
from .kernels.plan import Plan, plan_for
from .kernels.triton import runtime
from .sharded.driver import ShardDriver
from .sums import Sums
from .tasks import Task

logger = logging.getLogger("stepfuse")


def auto_obstacle(device: torch.device) -> str | None:
    """Why ``backend="auto"`` leaves ``device`` to torch, if it does."""
    if device.type != "cuda":
        return f"the kernels need a CUDA GPU, and the weights are on {device}"
    return trial.device_fault(device)


def require_triton(device: torch.device, may_move: bool = False) -> None:
    """``may_move``: hosts build the optimizer before they move the weights to the GPU."""
    reason = runtime.obstacle(device)
    if reason and may_move and torch.cuda.is_available():
        reason = runtime.obstacle(torch.device("cuda"))
    if reason:
        raise OptionError(
            f"backend='triton' cannot run: {reason}. With backend='auto', torch takes over "
            "wherever Triton cannot."
        )


class Backend:
    def __init__(self, name: str) -> None:
        self._name = name
        self._torch, self._triton, self._shards = TorchDriver(), TritonDriver(), ShardDriver()
        self._plans: dict[Hashable, Plan | None] = {}
        self._has_kernels: set[torch.device] = set()
        self._said: set[str] = set()

    def run(self, tasks: list[Task], sums: Sums, supply: Supply) -> None:
        if shards := [task for task in tasks if task.slot.sharded]:
            self._say("sharded tensors have no kernels", logging.INFO)
            self._shards.run(shards, sums)
            tasks = [task for task in tasks if not task.slot.sharded]
        jobs = []
        for block, alike in batches(tasks):
            plan = self._plan(alike[0], block, sums.names)
            if plan is None:
                self._torch.run(block, alike, sums, supply)
            else:
                block.provide(plan.trace)
                jobs.append(Job(plan, block, alike))
        self._triton.run(jobs, sums)

    def evaluate(self, recording: scalars.Recording, device: torch.device) -> Sequence[Tensor]:
        if device in self._has_kernels:
            return bookkeeping.evaluate(recording, device).unbind()
        return scalars.evaluate(recording, device)

    def end_step(self) -> None:
        self._torch.end_step()
        self._triton.end_step()

    def _plan(self, task: Task, block: Block, sums: Sequence[str]) -> Plan | None:
        key = (task.variant, block.shape, block.dtype, task.grad.dtype, block.device)
        if key not in self._plans:
            self._plans[key] = None if self._name == "torch" else self._choose(task, block, sums)
        return self._plans[key]

    def _choose(self, task: Task, block: Block, sums: Sequence[str]) -> Plan | None:
        automatic = self._name == "auto"
        if not automatic:
            require_triton(block.device)
        elif reason := auto_obstacle(block.device):
            self._say(reason, logging.WARNING if block.device.type == "cuda" else logging.INFO)
            return None
        plan = plan_for(task, block.shape, sums)
        if plan is None:
            self._say("matrix products and float64 have no kernels", logging.INFO)
        elif automatic and (reason := trial.plan_fault(plan, task, sums)):
            self._say(reason, logging.WARNING)
            return None
        else:
            self._has_kernels.add(block.device)
        return plan

    def _say(self, reason: str, level: int) -> None:
        if reason not in self._said and self._name != "torch":
            self._said.add(reason)
            logger.log(level, "stepfuse uses torch instead of Triton: %s.", reason)
