"""A cache for what is likely to be needed again on the next step."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """It keeps what this step or the last one used, so it stays bounded whatever changes."""

    def __init__(self) -> None:
        self._now: dict[Hashable, T] = {}
        self._before: dict[Hashable, T] = {}

    def get(self, key: Hashable) -> T | None:
        found = self._before.pop(key, None)
        return self._now.get(key) if found is None else self.keep(key, found)

    def keep(self, key: Hashable, value: T) -> T:
        self._now[key] = value
        return value

    def end_step(self) -> None:
        self._before, self._now = self._now, {}
