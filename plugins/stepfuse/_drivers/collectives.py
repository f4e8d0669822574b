"""Sums many tensors over ranks in few collectives."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepfuse._devices import chunk_elements
from stepfuse._torch import copy_each


def add_over_ranks(items: list[tuple[Any, Tensor]]) -> None:
    """Sum each tensor, in place, over its process group, if it has one."""
    kinds = defaultdict(list)
    for group, x in items:
        if group is None:
            continue
        if x.numel() < chunk_elements(x.device):
            kinds[group, x.dtype, x.device].append(x)
        else:  # worth a collective of its own, which needs no copy
            dense = x.contiguous()
            dist.all_reduce(dense, group=group)
            x.copy_(dense)
    for (group, _, _), tensors in kinds.items():
        joined = torch.cat([x.flatten() for x in tensors])
        dist.all_reduce(joined, group=group)
        parts = joined.split([x.numel() for x in tensors])
        copy_each(tensors, [part.view(x.shape) for x, part in zip(tensors, parts, strict=True)])
