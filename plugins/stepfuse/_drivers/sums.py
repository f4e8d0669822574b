"""Sums over the tensors of each group, the same in whatever order those were updated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stepfuse._devices import double_dtype, upload
from stepfuse._language.trace import SKIPPED


def columns(names: Sequence[str]) -> tuple[str, ...]:
    """The columns of the ledger, for a rule that adds to these sums."""
    return (SKIPPED, *names)


class Sums:
    """Keeps each tensor's share of each of ``names`` apart until the step closes."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = columns(names)
        self.rows = 0
        # For each sum: indices and stacked shares, by the kind of stack that can be joined.
        self._shares: dict[str, dict[Any, tuple[list[int], list[Tensor]]]] = defaultdict(dict)
        self._ledgers: dict[torch.device, Tensor] = {}

    def record(self, indices: list[int], shares: dict[str, Tensor]) -> None:
        for name, share in shares.items():
            places, stacks = self._shares[name].setdefault((share.device, share.ndim), ([], []))
            places += indices
            stacks.append(share)

    def ledger(self, device: torch.device) -> Tensor:
        """A row for each parameter and a column for each sum, where a kernel may record."""
        old = self._ledgers.get(device)
        if old is None or len(old) < self.rows:
            shape = (self.rows, len(self.names))
            self._ledgers[device] = torch.zeros(shape, dtype=double_dtype(device), device=device)
            if old is not None:  # a group was added during the step
                self._ledgers[device][: len(old)] = old
        return self._ledgers[device]

    def by_group(
        self,
        sizes: Sequence[int],
        device: torch.device,
        across_ranks: Callable[[Tensor], object] | None,
    ) -> Tensor:
        """A row for each group and a column for each sum, given each one's count of parameters."""
        self.rows = sum(sizes)
        ledger = self.ledger(device)[: self.rows]
        for other in self._ledgers.keys() - {device}:
            ledger += self.ledger(other)[: self.rows].to(ledger)
        for name, kinds in self._shares.items():
            column = ledger[:, self.names.index(name)]
            for places, stacks in kinds.values():
                index = upload(places, torch.int64, device)
                column.index_copy_(0, index, torch.cat(stacks).flatten().to(ledger))
        if across_ranks is not None:
            across_ranks(ledger)
        if len(set(sizes)) == 1:
            return ledger.view(len(sizes), sizes[0], len(self.names)).sum(1)
        rows, order = _rows_by_size(tuple(sizes), device)
        return torch.cat([ledger[each].sum(1) for each in rows])[order]


@lru_cache(16)
def _rows_by_size(sizes: tuple[int, ...], device: torch.device) -> tuple[list[Tensor], Tensor]:
    """For each size, a matrix of its groups' rows; and each group's place among them all."""
    starts, alike = [*accumulate(sizes, initial=0)], defaultdict(list)
    for group, size in enumerate(sizes):
        alike[size].append(group)
    rows = []
    for size, groups in alike.items():
        places = [starts[group] + at for group in groups for at in range(size)]
        rows.append(upload(places, torch.int64, device).view(len(groups), size))
    joined = [group for groups in alike.values() for group in groups]
    return rows, upload(joined, torch.int64, device).argsort()
