"""Gives each batch to the first driver that accepts it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepfuse._language import scalars

from .eager.driver import EagerDriver
from .kernels.driver import KernelDriver
from .kernels.triton.target import TRITON
from .protocol import Batch, Driver, in_batches
from .sharded.driver import ShardedDriver
from .sums import Sums
from .tasks import Task

BACKENDS = ("auto", "torch", "triton")


class Backend:
    """``name`` is one of `BACKENDS`."""

    def __init__(self, name: str) -> None:
        self.kernels = None if name == "torch" else KernelDriver(TRITON, required=name != "auto")
        self._drivers: list[Driver] = [ShardedDriver(), EagerDriver()]
        if self.kernels is not None:
            self._drivers.insert(0, self.kernels)

    def run(self, tasks: list[Task], sums: Sums) -> None:
        # Bookkeeping comes first, all together: between batches the cache is cold.
        work: dict[Driver, list[Batch]] = {}
        for batch in in_batches(tasks):
            driver = next(driver for driver in self._drivers if driver.accepts(batch))
            work.setdefault(driver, []).append(batch)
        for driver, batches in work.items():
            driver.run(batches, sums)

    def evaluate(self, recording: scalars.Recording, device: torch.device) -> Sequence[Tensor]:
        """A group's running values, by one kernel where kernels are in use."""
        if self.kernels is not None and device in self.kernels.devices:
            return self.kernels.evaluate(recording, device).unbind()
        return scalars.evaluate(recording, device)

    def end_step(self) -> None:
        for driver in self._drivers:
            driver.end_step()
