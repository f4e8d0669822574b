"""The changes to fairseq's trainer. They do nothing in a run without one of our optimizers."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from fairseq import options
from fairseq.distributed import utils as distributed_utils
from fairseq.optim import OPTIMIZER_REGISTRY, FP16Optimizer
from fairseq.trainer import Trainer

from ._adapter import Adapter
from ._compat import wrap
from ._review import choices, refuse_distributed_modes, review
from ._sharding import Shards


def patch() -> None:
    # fairseq answers --help before it has added the chosen optimizer's flags.
    @wrap(options, "parse_args_and_arch")
    def _(original: Any, parser: Any, input_args: Any = None, *args: Any, **kwargs: Any) -> Any:
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        early.add_argument("--optimizer")
        early.add_argument("--help", "-h", action="store_true")
        asked, _ = early.parse_known_args(input_args)
        chosen = OPTIMIZER_REGISTRY.get(asked.optimizer, object)
        if asked.help and issubclass(chosen, Adapter):
            chosen.add_args(parser)
        return original(parser, input_args, *args, **kwargs)

    # Some modes start processes and shard the model before there is a trainer.
    @wrap(distributed_utils, "call_main")
    def _(original: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
        for choice in choices(cfg):
            refuse_distributed_modes(cfg, choice)
        original(cfg, *args, **kwargs)

    @wrap(Trainer, "__init__")
    def _(original: Any, trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, cfg, *args, **kwargs)
        _prepare(trainer)

    @wrap(Trainer, "_build_optimizer")
    def _(original: Any, trainer: Any) -> None:
        original(trainer)
        _connect(trainer)

    # fairseq never calls an optimizer's train() or eval(), which Schedule-Free depends on.
    for method in ("train_step", "begin_valid_epoch", "valid_step", "state_dict"):

        @wrap(Trainer, method)
        def _(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            _switch(trainer, training=original.__name__ == "train_step")
            return original(trainer, *args, **kwargs)

    # Unlike state_dict, this runs on every rank before a save.
    @wrap(Trainer, "consolidate_optimizer")
    def _(original: Any, trainer: Any) -> None:
        _switch(trainer, training=False)
        for adapter in _adapters(trainer._optimizer):
            if adapter.shards and not trainer.cfg.checkpoint.no_save_optimizer_state:
                adapter.shards.gather_state()
        original(trainer)


def _prepare(trainer: Any) -> None:
    cfg = trainer.cfg
    ours = list(choices(cfg))
    for choice in ours:
        review(cfg, choice)
    trainer._stepfuse_shards = bool(ours) and cfg.distributed_training.zero_sharding == "os"
    if trainer._stepfuse_shards:
        cfg.distributed_training.zero_sharding = "none"
    if ours:
        # Factors, per-tensor norms and the guard against bad gradients all need the shapes.
        cfg.common.fp16_no_flatten_grads = True


def _connect(trainer: Any) -> None:
    for adapter in _adapters(trainer._optimizer):
        adapter.holds_master_weights = _master_copy(trainer) is not None
        if trainer._stepfuse_shards and trainer.data_parallel_world_size > 1:
            adapter.shards = Shards(adapter.controls, trainer.data_parallel_process_group)
        # fairseq resumes only if the checkpoint names the optimizer's class. A published one may
        # have been wrapped under any name, so loading judges it by its state instead.
        history = trainer._optim_history
        if history and adapter is trainer._optimizer:
            history[-1]["optimizer_name"] = type(adapter).__name__


def _switch(trainer: Any, training: bool) -> None:
    changed = [adapter.switch(training) for adapter in _adapters(trainer._optimizer)]
    if any(changed) and (wrapper := _master_copy(trainer)) is not None:
        wrapper._sync_fp32_params_to_fp16()


def _layers(optimizer: Any) -> Iterator[Any]:
    """An optimizer and all within it: fairseq wraps them for precision, groups and BMUF."""
    if optimizer is None:
        return
    yield optimizer
    inside = vars(optimizer)
    for name in ("fp32_optimizer", "wrapped_optimizer", "_optimizer"):
        yield from _layers(inside.get(name))
    for name, member in inside.get("optimizers", {}).items():
        if isinstance(member, Adapter):
            member.label = f"_{name}"
        yield from _layers(member)


def _adapters(optimizer: Any) -> list[Adapter]:
    return [layer for layer in _layers(optimizer) if isinstance(layer, Adapter)]


def _master_copy(trainer: Any) -> Any:
    """The wrapper that keeps float32 copies of a half-precision model, if there is one."""
    return next((x for x in _layers(trainer._optimizer) if isinstance(x, FP16Optimizer)), None)
