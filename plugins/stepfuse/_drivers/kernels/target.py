"""What a way of compiling kernels must provide."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .ir import Kernel
from .tiling import Geometry


class Executable(Hashable, Protocol):
    """A printed kernel. Equal ones are the same code, so their tensors can share a launch."""

    @property
    def sweeps(self) -> bool: ...

    def launch(self, programs: int, *arguments: Tensor) -> None:
        """Run it that many times, in any order or at once."""


class Load(NamedTuple):
    """What one tensor asks of a launch."""

    elements: int
    regions: int
    scratch: int


class Launch(Protocol):
    """A plan's kernels, made ready for some tensors."""

    #: Where each tensor's part of the scratch memory begins.
    scratch_starts: Sequence[int]

    def run(self, table: Tensor, ledger: Tensor) -> None:
        """Take each tensor through all the kernels in order. ``table`` is on the host."""


class Target(Hashable, Protocol):
    #: The value of ``backend`` that asks for it, and what messages call it.
    name: str
    title: str
    #: The kind of device on which ``backend="auto"`` uses it.
    device_type: str

    @property
    def geometry(self) -> Geometry: ...

    def obstacle(self, device: torch.device) -> str | None:
        """Why its kernels cannot run on ``device``, if they cannot."""

    def build(self, kernel: Kernel) -> Executable:
        """Compiling may wait for the first launch."""

    def prepare(
        self, executables: Sequence[Any], loads: Sequence[Load], device: torch.device
    ) -> Launch:
        """``executables`` are some that it built."""


def owners_of(loads: Sequence[Load]) -> Tensor:
    """The tensor that each region belongs to."""
    return torch.repeat_interleave(torch.tensor([load.regions for load in loads], device="cpu"))
