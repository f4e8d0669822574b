"""Times functions in turns, so that a busy machine slows them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

#: Auto recomputes its inverse roots once in so many steps, and more often in the first so many.
CYCLE = 8


def medians(steps: list[Callable[[], Any]], seconds: float, device: str) -> list[float]:
    """Each function's median time in ms, after a first call that makes its state."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for step in steps:
        step()
    times: list[list[float]] = [[] for _ in steps]
    end = time.perf_counter() + seconds
    while len(times[0]) < 2 or (time.perf_counter() < end and len(times[0]) < 100):
        for step, record in zip(steps, times, strict=True):
            wait()
            start = time.perf_counter()
            step()
            wait()
            record.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(record) for record in times]


def repeated(step: Callable[[], Any], count: int) -> Callable[[], Any]:
    return lambda: [step() for _ in range(count)]
