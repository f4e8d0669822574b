"""Weights and state, for an algorithm's work outside its rule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepfuse._devices import chunks
from stepfuse._language.trace import working_dtype
from stepfuse._torch import local

from . import storage
from .shards import own_rows, sharded_like


class States:
    """Values come as stacks of this rank's rows, on the parameters' device.

    A ``key`` of None stands for the weights themselves.
    """

    def __init__(self, entries: Mapping[Tensor, dict[str, Any]]) -> None:
        self._entries = entries

    def has_stepped(self, param: Tensor) -> bool:
        return bool(self._entries.get(param))

    def batches(self, params: Iterable[Tensor], key: str) -> Iterator[list[Tensor]]:
        """Those that have this state, in lists that can be stacked and are of bounded size."""
        alike = defaultdict(list)
        for param in dict.fromkeys(params):
            if (entry := self._entries.get(param, {}).get(key)) is not None:
                alike[local(param).shape, param.dtype, param.device, entry.device].append(param)
        for (shape, _, device, _), same in alike.items():
            yield from chunks(same, max(1, shape.numel()), device)

    def load(self, params: list[Tensor], key: str | None, dtype: torch.dtype) -> Tensor:
        return storage.load(self._stored(params, key), dtype).to(params[0].device)

    def store(self, params: list[Tensor], key: str | None, values: Tensor) -> None:
        storage.store(self._stored(params, key), values)

    @torch.no_grad()
    def edit(self, param: Tensor, key: str, function: Callable[[Tensor], Tensor]) -> None:
        """Pass one tensor's state, if it has it, through ``function`` in the working dtype."""
        if key in self._entries.get(param, ()):
            (values,) = self.load([param], key, working_dtype(param.dtype))
            self.store([param], key, function(values)[None])

    def set_aside(self, params: list[Tensor], key: str, values: Tensor) -> None:
        """Keep a stack as state that no rule declares, until it is dropped."""
        for param, rows in zip(params, values.unbind(), strict=True):
            self._entries[param][key] = sharded_like(rows, param)

    def note(self, param: Tensor, key: str, value: bool | int) -> None:
        self._entries[param][key] = value

    def drop(self, params: Iterable[Tensor], *keys: str) -> None:
        for entry in filter(None, map(self._entries.get, params)):
            for key in keys:
                entry.pop(key, None)

    def _stored(self, params: list[Tensor], key: str | None) -> list[Tensor]:
        if key is None:
            return [*map(local, params)]
        return [own_rows(self._entries[param][key], param) for param in params]
