"""What the training loop needs from a task."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

import torch


class Task(Protocol):
    """Built from the folder that holds Multi30k's ``{train,valid}.{de,en}``."""

    updates: int
    validate_every: int
    validation: list[Any]

    def model(self) -> torch.nn.Module:
        """A fresh model, drawn from torch's global generator."""

    def batches(self, seed: int) -> Iterator[Any]:
        """Training batches, at least ``updates`` of them."""

    def loss(self, model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        """The summed loss in nats, and how many tokens it covers."""
