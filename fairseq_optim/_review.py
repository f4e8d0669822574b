"""Looks over a run's settings before it starts, refusing or warning where they cannot work."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from fairseq.optim import OPTIMIZER_REGISTRY

from ._adapter import Adapter, logger

_FAIRSEQ_DEFAULT_RATE = 0.25


class Choice(NamedTuple):
    """One of our optimizers in a config, with the rates and schedule that it will get."""

    name: str
    adapter: type[Adapter]
    options: Any
    rates: list[float]
    schedule: Any

    @property
    def averages(self) -> bool:
        able = self.name in ("auto", "prodigy_schedulefree")
        return able and self.options.get("use_schedulefree", True)


def choices(cfg: Any) -> Iterator[Choice]:
    optimizer = getattr(cfg, "optimizer", None)
    if optimizer is None:
        return
    if getattr(optimizer, "_name", None) == "composite":
        found = [
            (
                group.optimizer,
                [group.lr_float] if group.get("lr_float") else group.get("lr", cfg.optimization.lr),
                group.get("lr_scheduler"),
            )
            for group in optimizer.groups.values()
        ]
    else:
        found = [(optimizer, cfg.optimization.lr, cfg.lr_scheduler)]
    for options, rates, schedule in found:
        name = getattr(options, "_name", None)
        adapter = OPTIMIZER_REGISTRY.get(name)
        if adapter is not None and issubclass(adapter, Adapter):
            yield Choice(str(name), adapter, options, list(rates), schedule)


def review(cfg: Any, choice: Choice) -> None:
    refuse_distributed_modes(cfg, choice)
    rate = choice.rates[0]
    if choice.adapter.self_tuning and (rate == _FAIRSEQ_DEFAULT_RATE or rate < 0.05):
        logger.warning(
            "%s finds its own step size, and --lr multiplies it. The rate is %s%s: pass --lr 1.",
            choice.name,
            rate,
            ", fairseq's default" if rate == _FAIRSEQ_DEFAULT_RATE else "",
        )
    if choice.averages and _decays(choice):
        logger.warning(
            "%s needs no schedule, and --lr-scheduler %s decays the rate, which also starves "
            "its average. Use --lr-scheduler fixed, with --warmup-updates if you like.",
            choice.name,
            choice.schedule._name,
        )
    if choice.averages and cfg.ema.store_ema:
        logger.warning(
            "--store-ema averages %s's training weights. The checkpoint's model already holds "
            "its own average, so you can drop --store-ema.",
            choice.name,
        )


def _decays(choice: Choice) -> bool:
    name = getattr(choice.schedule, "_name", None)
    if name != "fixed":
        return name is not None
    return bool(getattr(choice.schedule, "force_anneal", None)) or choice.rates[-1] < max(
        choice.rates
    )


def refuse_distributed_modes(cfg: Any, choice: Choice) -> None:
    distributed, adapter = cfg.distributed_training, choice.adapter
    elementwise = adapter.core.supports_flat_params and not adapter.self_tuning
    needs_whole = "needs whole tensors, of which a rank would see only a part"
    one_d = "keeps one step size for the model, and ranks would each find their own"
    for applies, mode, reason, fix in (
        (
            distributed.ddp_backend == "fully_sharded" and not elementwise,
            "--ddp-backend fully_sharded",
            one_d if adapter.self_tuning else needs_whole,
            "Use --ddp-backend legacy_ddp, with --zero-sharding os to save memory",
        ),
        (
            cfg.common.model_parallel_size > 1 and not elementwise,
            "--model-parallel-size",
            one_d if adapter.self_tuning else needs_whole,
            "Use stepfuse_adam, lion or stepfuse_nag, or data parallelism",
        ),
        (
            adapter.self_tuning and cfg.optimization.use_bmuf,
            "--use-bmuf",
            one_d,
            "Drop --use-bmuf",
        ),
        (
            adapter.self_tuning and distributed.ddp_backend in ("slowmo", "slow_mo"),
            "--ddp-backend slowmo",
            one_d,
            "Use --ddp-backend legacy_ddp",
        ),
        (
            distributed.zero_sharding == "os"
            and (cfg.optimizer._name == "composite" or cfg.optimization.use_bmuf),
            "--zero-sharding os",
            "can be sharded only when it is the one optimizer, without --use-bmuf",
            "Drop --zero-sharding",
        ),
    ):
        if applies:
            raise ValueError(f"{mode} cannot be used with {choice.name}, which {reason}. {fix}.")
