"""Gradient hooks that update parameters during backward, a bucket at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepfuse._state.blocks import Slot

# Below a sixteenth, batches get small and there is little memory left to save.
_SHARE_OF_MODEL = 16
_LARGEST_BUCKET = 2**24


def default_bucket_size(params: Iterable[Tensor]) -> int:
    total = sum(param.numel() for param in params if param.requires_grad)
    return min(total // _SHARE_OF_MODEL, _LARGEST_BUCKET)


class Bucket:
    """Gradients taken from their parameters and not yet applied."""

    def __init__(self) -> None:
        self._items: list[tuple[Slot, Tensor]] = []
        self.elements = 0

    def add(self, slot: Slot, grad: Tensor) -> None:
        self._items.append((slot, grad))
        self.elements += grad.numel()

    def drain(self) -> list[tuple[Slot, Tensor]]:
        items, self._items, self.elements = self._items, [], 0
        return items


class Hooks:
    """Calls a method for each finished gradient, for as long as that method's object lives."""

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        reference = weakref.WeakMethod(method)

        def hook(param: Tensor) -> None:
            if (alive := reference()) is not None:
                alive(param)

        self._hook = hook
        self._handles: dict[int, RemovableHandle] = {}

    def __contains__(self, param: Any) -> bool:
        return id(param) in self._handles

    def attach(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param.requires_grad and param not in self:
                self._handles[id(param)] = param.register_post_accumulate_grad_hook(self._hook)

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    __del__ = remove
