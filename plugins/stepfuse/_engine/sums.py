"""Sums over the tensors of each group, the same in whatever order those were updated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .transfer import double, upload


class Sums:
    """Keeps each tensor's share apart until the step closes."""

    def __init__(self) -> None:
        self._indices: dict[str, list[int]] = defaultdict(list)
        self._shares: dict[str, list[Tensor]] = defaultdict(list)

    def record(self, indices: list[int], shares: dict[str, Tensor]) -> None:
        for name, share in shares.items():
            self._indices[name] += indices
            self._shares[name].append(share)

    def by_group(self, name: str, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
        """Each group's total as a 0-d double, given the number of parameters in each."""
        ordered = double(0.0, device).repeat(sum(sizes))
        if shares := self._shares[name]:
            shares = [share if share.device == device else share.to(device) for share in shares]
            index = upload(self._indices[name], torch.int64, device)
            ordered.index_copy_(0, index, torch.cat(shares).to(ordered.dtype))
        return [part.sum() for part in ordered.split(list(sizes))]
