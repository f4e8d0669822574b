"""The saved form of an optimizer: tensors and plain values, named and versioned."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 1
# Stands for an option that is a function, which safe loading could not read back.
_FUNCTION = "<function>"


def map_tensors(entry: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(entry, Tensor):
        return function(entry)
    if isinstance(entry, dict):
        return {key: map_tensors(item, function) for key, item in entry.items()}
    if isinstance(entry, list):
        return [map_tensors(item, function) for item in entry]
    return entry


def copied(entry: Any, device: torch.device) -> Any:
    return map_tensors(entry, lambda tensor: tensor.detach().to(device, copy=True))


def standalone(view: Tensor) -> Tensor:
    """The same memory under a storage of its own, so that saving it leaves its stack out."""
    storage = view.untyped_storage()
    if view.is_meta or storage.nbytes() == view.nbytes or not view.is_contiguous():
        return view
    start = int(view.storage_offset()) * view.element_size()
    return view.new_empty(0).set_(
        storage[start : start + view.nbytes], 0, view.shape, view.stride()
    )


def saved_group(group: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 0:
            return value.item()
        return _FUNCTION if callable(value) else value

    return {key: plain(value) for key, value in group.items()}


def loaded_group(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A saved group, checked against the optimizer's own and with its functions put back."""
    algorithm, version = saved.get("algorithm"), saved.get("format_version", 0)
    if algorithm != own["algorithm"]:
        writer = f"stepfuse's {algorithm}" if algorithm else "an optimizer outside stepfuse"
        raise ValueError(
            f"This state was saved by {writer}, and cannot be loaded into {own['algorithm']}. "
            "Use that optimizer, or load the weights alone."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This state has format {version}, and this stepfuse reads formats up to "
            f"{FORMAT_VERSION}. Upgrade stepfuse."
        )
    functions = [key for key, x in saved.items() if isinstance(x, str) and x == _FUNCTION]
    for key in functions:
        if not callable(own.get(key)):
            raise ValueError(
                f"This state was saved with a function as {key}. Pass the same function to the "
                "constructor before loading it."
            )
    return {**saved, **{key: own[key] for key in functions}}
