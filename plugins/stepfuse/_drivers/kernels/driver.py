"""The driver for kernels: decides where they can be used, and says why not where they cannot."""

from __future__ import annotations

import logging
from collections.abc import Hashable

import torch
from torch import Tensor

from stepfuse._drivers.protocol import Batch
from stepfuse._drivers.sums import Sums
from stepfuse._drivers.tasks import Task
from stepfuse._errors import OptionError
from stepfuse._language.scalars import Recording

from . import bookkeeping, trial
from .launcher import Job, Launcher
from .plan import Plan, plan_for
from .target import Target

logger = logging.getLogger("stepfuse")


def auto_obstacle(target: Target, device: torch.device) -> str | None:
    """Why ``backend="auto"`` leaves ``device`` to torch, if it does."""
    if device.type != target.device_type:
        return f"the kernels need a CUDA GPU, and the weights are on {device}"
    return trial.device_fault(target, device)


class KernelDriver:
    """Kernels that are not ``required`` are tried first, and left to torch if they fail."""

    def __init__(self, target: Target, required: bool) -> None:
        self._target, self._required = target, required
        self._launcher = Launcher(target)
        self._said: set[str] = set()
        #: For each kind of task seen so far. None stands for one that is left to torch.
        self.plans: dict[Hashable, Plan | None] = {}
        #: Those on which kernels are in use.
        self.devices: set[torch.device] = set()

    def accepts(self, batch: Batch) -> bool:
        if batch[0].slot.sharded:
            self._say("sharded tensors have no kernels", logging.INFO)
            return False
        return self._plan(batch[0]) is not None

    def run(self, batches: list[Batch], sums: Sums) -> None:
        jobs = []
        for batch in batches:
            plan, block = self._plan(batch[0]), batch[0].block
            assert plan is not None
            block.provide(plan.trace)
            jobs.append(Job(plan, block, batch))
        self._launcher.run(jobs, sums)

    def end_step(self) -> None:
        self._launcher.end_step()

    def evaluate(self, recording: Recording, device: torch.device) -> Tensor:
        return bookkeeping.evaluate(self._target, recording, device)

    def check(self, device: torch.device, may_move: bool = False) -> None:
        """Raise if kernels are required on ``device``, and cannot run there.

        ``may_move``: hosts build the optimizer before they move the weights to the GPU.
        """
        reason = self._target.obstacle(device) if self._required else None
        if reason and may_move and torch.cuda.is_available():
            reason = self._target.obstacle(torch.device("cuda"))
        if reason:
            name = self._target.name
            raise OptionError(
                f"backend={name!r} cannot run: {reason}. With backend='auto', torch takes over "
                f"wherever {name.title()} cannot."
            )

    def _plan(self, task: Task) -> Plan | None:
        block = task.block
        key = (task.variant, block.shape, block.dtype, task.grad.dtype, block.device)
        if key not in self.plans:
            self.plans[key] = self._choose(task, block.device)
        return self.plans[key]

    def _choose(self, task: Task, device: torch.device) -> Plan | None:
        self.check(device)
        if not self._required and (reason := auto_obstacle(self._target, device)):
            expected = device.type == self._target.device_type
            self._say(reason, logging.WARNING if expected else logging.INFO)
            return None
        plan = plan_for(self._target, task, task.block.shape)
        if plan is None:
            self._say("matrix products and float64 have no kernels", logging.INFO)
        elif not self._required and (reason := trial.plan_fault(self._target, plan, task)):
            self._say(reason, logging.WARNING)
            return None
        else:
            self.devices.add(device)
        return plan

    def _say(self, reason: str, level: int) -> None:
        if reason not in self._said:
            self._said.add(reason)
            name = self._target.name.title()
            logger.log(level, "stepfuse uses torch instead of %s: %s.", name, reason)
