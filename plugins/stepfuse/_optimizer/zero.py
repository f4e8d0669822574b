"""Under ZeroRedundancyOptimizer, each rank's optimizer holds a share of the tensors.

Numbering them as in the whole model, and adding their sums over the ranks, gives the result of
one process.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from stepfuse._errors import OptionError
from stepfuse._torch import callers

if TYPE_CHECKING:
    from .optimizer import Optimizer


def find_wrapper() -> Any:
    """The ZeroRedundancyOptimizer that is constructing this optimizer, if one is."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    for frame in callers() if module else ():
        if frame.f_globals is vars(module) and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None


def join(optimizer: Optimizer, wrapper: Any) -> None:
    if optimizer._execution["fused_back_pass"]:
        optimizer.remove_hooks()
        raise OptionError(
            "fused_back_pass=True cannot be used under ZeroRedundancyOptimizer, where gradients "
            "are averaged after backward. Set fused_back_pass=False."
        )
    optimizer._wrapper = wrapper
    optimizer._reduce_across_ranks = partial(dist.all_reduce, group=wrapper.process_group)
    # The wrapper would overwrite the mode with its own copy, and load state unchecked.
    for name in ("train", "eval"):
        switch = partial(_switch, optimizer, wrapper, getattr(optimizer, name))
        setattr(optimizer, name, switch)
        setattr(wrapper, name, switch)
    wrapper.load_state_dict = partial(_load, optimizer, wrapper)


@torch.no_grad()
def _switch(optimizer: Optimizer, wrapper: Any, switch: Callable[[], None]) -> None:
    wrapper._sync_param_groups(wrapper.param_groups, optimizer.param_groups)
    before = [group.get("train_mode") for group in optimizer.param_groups]
    switch()
    if before != [group.get("train_mode") for group in optimizer.param_groups]:
        wrapper._sync_param_groups(optimizer.param_groups, wrapper.param_groups)
        wrapper._sync_params()


def _load(optimizer: Optimizer, wrapper: Any, state_dict: dict[str, Any]) -> None:
    """Every rank checks the whole, so that all refuse together, and keeps its share."""
    groups = optimizer._fitted(state_dict, wrapper.param_groups)
    mine: dict[str, Any] = {"state": {}, "param_groups": []}
    for saved, own in zip(groups, optimizer.param_groups, strict=True):
        keys = [*map(id, own["params"])]
        mine["state"] |= {id(param): state for param, _, state in saved.entries}
        mine["param_groups"].append({**saved.values, "params": keys})
    optimizer.load_state_dict(mine)
    wrapper._sync_param_groups(optimizer.param_groups, wrapper.param_groups)
