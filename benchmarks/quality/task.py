"""What the training loop needs from a task."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch.nn.utils.parametrize import register_parametrization

BITS = 1 / math.log(2)  # in a nat


class Task(Protocol):
    """Built from the folder that holds its data."""

    #: Multiplies the mean validation loss, to give the figure that is reported.
    unit: float
    updates: int
    validate_every: int
    validation: list[Any]

    def model(self) -> torch.nn.Module:
        """A fresh model, drawn from torch's global generator."""

    def batches(self, seed: int) -> Iterator[Any]:
        """Training batches, at least ``updates`` of them."""

    def loss(self, model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        """The summed loss, and how many tokens or images it covers."""


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def keep_in_bfloat16(module: torch.nn.Module) -> None:
    """Its own weights and their gradients. Products stay float32, which a CPU does far faster."""
    for name, param in [*module.named_parameters(recurse=False)]:
        param.data = param.data.bfloat16()
        register_parametrization(module, name, _Widen(), unsafe=True)
