"""What differs between devices: the size of a batch, precision, and how numbers get there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

CPU_CHUNK, GPU_CHUNK = 2**20, 2**24


def chunk_elements(device: torch.device) -> int:
    """The most elements in a batch: what fits a CPU's cache, or bounds a GPU's temporaries."""
    return CPU_CHUNK if device.type == "cpu" else GPU_CHUNK


def chunks(items: Sequence[T], size: int, device: torch.device) -> Iterator[list[T]]:
    """Split items of ``size`` elements each evenly, into lists of one chunk at most."""
    count = -(-len(items) // max(1, chunk_elements(device) // size))
    for at in range(count):
        yield list(items[at * len(items) // count : (at + 1) * len(items) // count])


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
