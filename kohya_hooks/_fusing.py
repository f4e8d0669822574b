"""Gives a fused optimizer Kohya's clipping, loss scale and ranks, or says why it cannot fuse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfuse._optimizer.host import Controls, OptionError

from . import _arguments
from ._patches import Patch
from ._report import logger
from ._trainer import Trainer, accelerate_state, is_accumulating

_LITTLE_GAIN = "A LoRA gains little from fusing, so you can drop fused_back_pass=True"


class Fusing:
    def __init__(self, controls: Controls, trainer: Trainer) -> None:
        self._controls, self._trainer = controls, trainer
        self._ranks: int | None = None
        #: Why fusing was asked for and turned off, if it was.
        self.obstacle: str | None = None
        #: The LoRA trainers go round DDP and average by hand, as `admits` then does.
        self.averages_by_hand = bool(trainer.setting("network_module"))

    def join_the_loop(self) -> None:
        self._check()
        if (accelerator := self._trainer.accelerator) is None:
            return
        for model in self._trainer.prepared_models:
            self._attach(model)
        for name, own in (("prepare_model", self._prepare), ("clip_grad_norm_", self._clip)):
            if hasattr(accelerator, name):
                Patch(name, self._trainer.folder, "").apply(accelerator, own)

    def admits(self, param: Tensor) -> bool:
        """Whether the gradient is final."""
        if self._ranks is None:  # the accelerator may have been made after the optimizer
            self._ranks = getattr(accelerate_state(), "num_processes", 1)
            self._check()
            if self._controls.is_fused:
                scaler = getattr(self._trainer.accelerator, "scaler", None)
                self._controls.optimizer.attach(scaler=scaler)
        if not self._controls.is_fused or is_accumulating():
            return False
        if param.grad is not None and self._ranks > 1 and self.averages_by_hand:
            torch.distributed.all_reduce(param.grad)
            param.grad.div_(self._ranks)
        return True

    def _check(self) -> None:
        if self._controls.is_fused and (reason := obstacle(self._trainer)):
            self._fall_back(reason)
        if self._trainer.args is not None:  # in an ordinary step, Kohya has clipped already
            limit = _arguments.rate(self._trainer.setting("max_grad_norm", 0))
            self._controls.clip_to(limit if self._controls.is_fused else 0)

    def _fall_back(self, reason: str) -> None:
        self.obstacle = reason
        self._controls.optimizer.remove_hooks()
        logger.warning("Not fusing, so steps are ordinary ones: %s.", reason)

    def _prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        model = prepare(*args, **kwargs)
        self._attach(model)
        return model

    def _attach(self, model: Any) -> None:
        if self.averages_by_hand or self._controls.optimizer is None:
            return
        try:
            self._controls.optimizer.attach(model=model)
        except OptionError as error:
            self._fall_back(str(error).rstrip("."))
            self._check()

    def _clip(
        self, clip: Callable[..., Any], params: Any, limit: float, *args: Any, **kw: Any
    ) -> Any:
        """Kohya throws the norm away. Its own hooks clip one tensor at a time, which has none."""
        norm = clip(params, limit, *args, **kw)
        is_global = torch.is_tensor(norm) and not torch.is_tensor(params)
        if is_global and self._controls.optimizer is not None and not self._controls.is_fused:
            self._controls.note_clipping(norm, float(limit))
        return norm


def obstacle(trainer: Trainer) -> str | None:
    """Why the step will not be fused, and what to change."""
    state = accelerate_state()
    precision = state.mixed_precision if state else trainer.setting("mixed_precision")
    if trainer.setting("network_module"):
        if norm := trainer.setting("max_grad_norm"):
            return f"max_grad_norm={norm} is exact only after backward. {_LITTLE_GAIN}"
        if precision == "fp16":
            return f"mixed_precision=fp16 skips a whole step only after backward. {_LITTLE_GAIN}"
    elif state and trainer.accelerator is None and (precision == "fp16" or state.num_processes > 1):
        return (
            "fp16 and several GPUs need the script's accelerator, which was not found. Make it "
            "before the optimizer, in a variable of that name, to fuse"
        )
    if trainer.setting("deepspeed") or (state and state.distributed_type == "DEEPSPEED"):
        return "DeepSpeed runs backward and the step itself. Turn deepspeed off to fuse"
    if state and state.distributed_type == "FSDP":
        return "accelerate's FSDP replaces the optimizer's parameters. Turn it off to fuse"
    for name in ("fused_optimizer_groups", "blockwise_fused_optimizers"):
        if trainer.setting(name):
            return f"{name} installs hooks of its own. Drop {name} to fuse"
    if any(item.strip().startswith("ggpo_") for item in trainer.setting("network_args", ())):
        return "GGPO reads the gradients after backward. Drop ggpo_* from network_args to fuse"
    return None
