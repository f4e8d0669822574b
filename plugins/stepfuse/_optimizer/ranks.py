"""Recognises how parameters are spread over ranks, and refuses what would give a wrong result."""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from stepfuse._errors import OptionError
from stepfuse._language.domains import needs_whole_tensors
from stepfuse._state.loading import Entry
from stepfuse._state.shards import shard_of
from stepfuse._torch import is_flat_shard, is_sharded

from .algorithm import Algorithm
from .declared import Declared
from .run import Group

_NOT_IN_BACKWARD = (
    "Parameters cannot be updated during backward under {}, which has not yet averaged their "
    "gradients over the ranks. Set fused_back_pass=False, and call step()."
)


def has_several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def admit(algorithm: Algorithm, group: Group, supports_flat_params: bool) -> None:
    """Check a new group's parameters, and have flat shards share one d."""
    run = algorithm.run
    run.flattening.note(group["params"], needs_shapes=not supports_flat_params)
    name, sharded = run.name, [*filter(is_sharded, group["params"])]
    for param in sharded:
        shard_of(param)
    if sharded and run.settings["fused_back_pass"]:
        raise OptionError(_NOT_IN_BACKWARD.format("FSDP"))
    declared = Declared(algorithm, group)
    if any(
        algorithm.has_occasional_calls or needs_whole_tensors(declared.trace(Entry(param, 0, {})))
        for param in sharded
        if param.numel()
    ):
        raise OptionError(
            f"{name} multiplies whole matrices here, and FSDP gives each rank only some rows. "
            "Use DDP, with ZeroRedundancyOptimizer to save memory, or another optimizer."
        )
    if any(map(is_flat_shard, group["params"])) or (group.get("fsdp_in_use") and not sharded):
        if not supports_flat_params:
            raise OptionError(
                f"{name} needs each tensor's shape, and these parameters are flat shards. "
                "Use torch.distributed.fsdp.fully_shard, or DDP."
            )
        if algorithm.sums and has_several_ranks():
            run.sum_over_ranks = dist.all_reduce


def refuse_updates_in_backward(params: Sequence[Tensor]) -> None:
    """Where gradients are averaged over the ranks only when backward ends."""
    engine = None
    if any(is_sharded(param) or is_flat_shard(param) for param in params):
        engine = "FSDP"
    elif has_several_ranks():
        # DDP leaves no mark on the parameters, so its instances are looked for. This is done once.
        ours = set(map(id, params))
        models = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
        if any(id(param) in ours for model in models for param in model.parameters()):
            engine = "DistributedDataParallel"
    if engine:
        raise RuntimeError(_NOT_IN_BACKWARD.format(engine))
