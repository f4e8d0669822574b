"""Sums over the tensors of each group, the same in whatever order those were updated."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stepfuse._devices import double_dtype, upload
from stepfuse._language.trace import GRAD_NORM, GRAD_SCALE, SKIPPED


def columns(names: Sequence[str]) -> tuple[str, ...]:
    """The columns of the ledger, for a rule that adds to these sums."""
    return (SKIPPED, *names, GRAD_NORM, GRAD_SCALE)


class Sums:
    """Keeps each tensor's share of each of ``names`` apart until the step closes."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self.columns = (SKIPPED, *names), columns(names)
        self.rows = 0
        # Places in the flat ledger, and stacked shares, by the kind of stack that can be joined.
        self._shares: dict[Any, tuple[array[int], list[Tensor]]] = {}
        self._ledgers: dict[torch.device, Tensor] = {}

    def record(self, indices: list[int], shares: dict[str, Tensor]) -> None:
        starts = [index * len(self.columns) for index in indices]
        for name, share in shares.items():
            places, stacks = self._shares.setdefault((share.device, share.ndim), (array("q"), []))
            places.extend(map(self.columns.index(name).__add__, starts))
            stacks.append(share)

    def ledger(self, device: torch.device) -> Tensor:
        """A row for each parameter and a column for each sum, where a kernel may record."""
        old = self._ledgers.get(device)
        if old is None or len(old) < self.rows:
            shape = (self.rows, len(self.columns))
            self._ledgers[device] = torch.zeros(shape, dtype=double_dtype(device), device=device)
            if old is not None:  # a group was added during the step
                self._ledgers[device][: len(old)] = old
        return self._ledgers[device]

    def table(self, device: torch.device) -> Tensor:
        """All that has been recorded so far, on any device, laid out as a `ledger`."""
        table = self.ledger(device)[: self.rows]
        for places, stacks in self._shares.values():
            index = upload(places, torch.int64, device)
            table.view(-1).index_copy_(0, index, torch.cat(stacks).flatten().to(table))
        self._shares.clear()
        for other in self._ledgers.keys() - {device}:
            table = table + self.ledger(other)[: self.rows].to(table)
        return table

    def skipped(self, table: Tensor) -> Tensor:
        """Whether the guard refused each parameter's gradient."""
        return table[:, self.columns.index(SKIPPED)] > 0

    def norms(self, table: Tensor) -> Tensor:
        """Of each parameter's gradient, and 0 where it had none or a bad one."""
        return table[:, self.columns.index(GRAD_NORM)].masked_fill(self.skipped(table), 0)

    def set_scales(self, scales: Tensor, devices: Iterable[torch.device]) -> None:
        """Give each parameter its `GRAD_SCALE`, for the drivers on those devices."""
        for device in devices:
            self.ledger(device)[: len(scales), self.columns.index(GRAD_SCALE)] = scales

    def scales(self, indices: Sequence[int], device: torch.device) -> Tensor:
        column = self.ledger(device)[:, self.columns.index(GRAD_SCALE)]
        return column.index_select(0, upload(indices, torch.int64, device))

    def by_group(self, table: Tensor, sizes: Sequence[int]) -> Tensor:
        """A row for each group and a column for each sum, given each one's count of parameters."""
        shares = table[:, : len(self.names)]
        if len(set(sizes)) == 1:
            return shares.view(len(sizes), sizes[0], len(self.names)).sum(1)
        rows, order = _rows_by_size(tuple(sizes), table.device)
        return torch.cat([shares[each].sum(1) for each in rows])[order]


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
