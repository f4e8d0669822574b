"""What a way of compiling kernels must provide."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor

from .ir import Kernel


class Executable(Hashable, Protocol):
    """A printed kernel. Equal ones are the same code, so their tensors can share a launch."""

    def launch(self, programs: int, *arguments: Tensor) -> None:
        """Run it that many times, in any order or at once."""


class Target(Hashable, Protocol):
    #: The value of ``backend`` that asks for it.
    name: str
    #: The kind of device on which ``backend="auto"`` uses it.
    device_type: str

    def obstacle(self, device: torch.device) -> str | None:
        """Why its kernels cannot run on ``device``, if they cannot."""

    def build(self, kernel: Kernel) -> Executable:
        """Compiling may wait for the first launch."""
