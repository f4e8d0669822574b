"""Moves numbers and tensors to and from a stack."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host numbers as a tensor, without waiting for the device."""
    return send(torch.tensor(numbers, dtype=dtype, device="cpu"), device)


def send(host: Tensor, device: torch.device) -> Tensor:
    """A copy on ``device``. CUDA waits for its stream unless the source is pinned."""
    source = host.pin_memory() if device.type == "cuda" else host
    return source.to(device, non_blocking=True, copy=True)


def double_dtype(device: torch.device) -> torch.dtype:
    """Apple GPUs have no doubles."""
    return torch.float32 if device.type == "mps" else torch.float64


class Stack:
    """A stacked tensor that separate tensors of ``shape`` are copied into and out of."""

    def __init__(self, tensor: Tensor, shape: Sequence[int]) -> None:
        self.tensor = tensor
        self._rows_of = tensor if shape else tensor.view(-1)
        self._rows: list[Tensor] = []

    def gather(self, tensors: list[Tensor]) -> Tensor:
        if tensors[0].dtype == self.tensor.dtype:
            torch.stack(tensors, out=self._rows_of)
        else:
            torch._foreach_copy_(self._unbound(), tensors)
        return self.tensor

    def scatter(self, tensors: list[Tensor]) -> None:
        torch._foreach_copy_(tensors, self._unbound())

    def add_to(self, tensors: list[Tensor], scale: float) -> None:
        torch._foreach_add_(tensors, self._unbound(), alpha=scale)

    def _unbound(self) -> list[Tensor]:
        self._rows = self._rows or list(self._rows_of.unbind())
        return self._rows
