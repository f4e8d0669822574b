"""Tells the user what the optimizer is doing."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from stepfuse._optimizer.host import ADAM_SIZED, Controls, Optimizer

from ._trainer import Trainer

logger = logging.getLogger("stepfuse")


def warn_of_settings(optimizer: Optimizer, trainer: Trainer) -> None:
    name, first = optimizer.declaration.name, optimizer.param_groups[0]
    if trainer.args is None:
        logger.warning(
            "%s could not find the trainer's settings, so it cannot check max_grad_norm, which "
            "would not apply to a fused step, nor tell when weights are saved.",
            name,
        )
    small = sorted(
        {group["lr"] for group in optimizer.param_groups if 0 < group["lr"] < ADAM_SIZED}
    )
    if "d" in first and small:
        logger.warning(
            "%s finds its own step size, and a rate of %s multiplies it, so little will be "
            "learnt. Set learning_rate, and unet_lr and text_encoder_lr if you use them, to 1.",
            name,
            " or ".join(f"{rate:g}" for rate in small),
        )
    if name == "NAG" and first["momentum"] == 0:
        logger.warning("NAG has no momentum. For Kohya's SGDNesterov default, add momentum=0.9.")
    if ignored := _ignored_schedule(optimizer, trainer):
        logger.warning("%s.", ignored)


def warn_of_overridden(optimizer: Optimizer, asked: dict[str, Any], given: Iterable[str]) -> None:
    """After a resume. ``given`` names the options in optimizer_args."""
    loaded = optimizer.param_groups[0]
    for name in given:
        if name != "lr" and name in asked and loaded[name] != asked[name]:
            logger.warning(
                "The resumed state's %s=%r overrides the %r that you asked for. To change it, "
                "start from the saved weights without --resume.",
                *(name, loaded[name], asked[name]),
            )


def _ignored_schedule(optimizer: Optimizer, trainer: Trainer) -> str | None:
    scheduler, warm_up = (
        trainer.setting("lr_scheduler", "constant"),
        trainer.setting("lr_warmup_steps"),
    )
    named = str(trainer.setting("optimizer_type", "")).lower().endswith("schedulefree")
    if named and (scheduler != "constant" or warm_up or trainer.setting("lr_scheduler_type")):
        own = "; for a warm-up, add use_bias_correction=True"
        return (
            f"Kohya ignores lr_scheduler={scheduler} and lr_warmup_steps for a ScheduleFree type. "
            f"Set lr_scheduler=constant{own if 'use_bias_correction' in optimizer.defaults else ''}"
        )
    if optimizer.param_groups[0].get("relative_step"):
        return (
            "Adafactor takes relative steps, so learning_rate and lr_scheduler are ignored. "
            "To use them, add relative_step=False and warmup_init=False"
        )
    return None


def summarise(controls: Controls, trainer: Trainer, obstacle: str | None) -> None:
    """Log the summary. It follows the first step, which is what makes the state."""
    optimizer = controls.optimizer
    if controls.is_fused:
        fused = "fused into backward"
        if trainer.setting("gradient_accumulation_steps", 1) != 1:
            fused += " (but gradient_accumulation_steps keeps the gradients in memory)"
    else:
        fused = f"not fused: {obstacle or 'add fused_back_pass=True to optimizer_args to fuse'}"
    norm = trainer.setting("max_grad_norm")
    clipping = "unknown" if trainer.args is None else f"max_grad_norm={norm}" if norm else "none"
    rates = (group.get("initial_lr", group["lr"]) for group in optimizer.param_groups)
    schedule = trainer.setting("lr_scheduler", "unknown")
    lines = [
        f"stepfuse {optimizer.declaration.name}",
        f"step: {fused}",
        f"clipping: {clipping}",
        f"scheduler: {'ignored' if _ignored_schedule(optimizer, trainer) else schedule}",
        f"group rates: {', '.join(f'{rate:g}' for rate in rates)}",
        f"state: {controls.state_bytes() / 1e6:.2f} MB",
    ]
    logger.info("\n  ".join(lines))


def add_rates_to_trackers(optimizer: Optimizer, trainer: Trainer) -> None:
    """Kohya logs ``d*lr`` only for some type names and scripts, and TensorBoard drops tensors."""

    def log(original: Callable[..., Any], values: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if any(key.split("/")[0] == "lr" for key in values):
            values = {
                k: float(x) if torch.is_tensor(x) and x.ndim == 0 else x for k, x in values.items()
            }
            for at, group in enumerate(optimizer.param_groups):
                values[f"lr/d*lr/group{at}"] = float(group["d"] * group["lr"])
        return original(values, *args, **kwargs)

    if "d" in optimizer.param_groups[0]:
        for tracker in getattr(trainer.accelerator, "trackers", ()):
            tracker.log = partial(log, tracker.log)
