"""Triton as a `Target`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stepfuse._drivers.kernels.ir import Kernel

from . import runtime
from .printer import source_of
from .runtime import Threads


class Source(NamedTuple):
    text: str
    threads: Threads

    def launch(self, programs: int, *arguments: Tensor) -> None:
        runtime.launch(self.text, programs, self.threads, *arguments)


class Triton:
    name = "triton"
    device_type = "cuda"

    def obstacle(self, device: torch.device) -> str | None:
        return runtime.obstacle(device)

    def build(self, kernel: Kernel) -> Source:
        return Source(source_of(kernel), _threads(kernel))


TRITON = Triton()


def _threads(kernel: Kernel) -> Threads:
    sweep = kernel.sweep
    if sweep is None:
        return Threads(1 if kernel.name == "bookkeeping" else 8)
    # Threads take fewer elements where each needs more registers, for state or running sums.
    warps = 8 if sweep.stores or sweep.running_sums > 1 else 4
    # Unless it is given a limit, ptxas makes some of these spill to get down to 64 registers.
    return Threads(warps, None if sweep.stores or sweep.vectorised else 128)
