"""Sums over the tensors of each group, the same in whatever order those were updated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .transfer import double, upload


class Sums:
    """Keeps each tensor's share apart until the step closes."""

    def __init__(self) -> None:
        # For each sum: indices and stacked shares, by the kind of stack that can be joined.
        self._shares: dict[str, dict[Any, tuple[list[int], list[Tensor]]]] = defaultdict(dict)

    def record(self, indices: list[int], shares: dict[str, Tensor]) -> None:
        for name, share in shares.items():
            places, stacks = self._shares[name].setdefault((share.device, share.ndim), ([], []))
            places += indices
            stacks.append(share)

    def by_group(
        self,
        name: str,
        sizes: Sequence[int],
        device: torch.device,
        across_ranks: Callable[[Tensor], object] | None,
    ) -> list[Tensor]:
        """Each group's total as a 0-d double, given the number of parameters in each."""
        ordered = double(0.0, device).repeat(sum(sizes))
        for places, stacks in self._shares[name].values():
            index = upload(places, torch.int64, device)
            ordered.index_copy_(0, index, torch.cat(stacks).flatten().to(ordered))
        if across_ranks is not None:
            across_ranks(ordered)
        return [part.sum() for part in ordered.split(list(sizes))]
