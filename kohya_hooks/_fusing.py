"""Lets updates be made inside backward only where they equal those that Kohya makes after it."""

from __future__ import annotations

import torch
from torch import Tensor

from stepfuse._optimizer.host import Controls

from ._report import logger
from ._trainer import Trainer, accelerate_state, is_accumulating


class Fusing:
    def __init__(self, controls: Controls, trainer: Trainer) -> None:
        self._controls, self._trainer = controls, trainer
        self._ranks: int | None = None
        #: Why fusing was asked for and turned off, if it was.
        self.obstacle: str | None = None

    def check(self) -> None:
        if self._controls.is_fused and (obstacle := _obstacle(self._trainer)):
            self.obstacle = obstacle
            self._controls.optimizer.remove_hooks()
            logger.warning("Not fusing, so steps are ordinary ones: %s.", obstacle)

    def admits(self, param: Tensor) -> bool:
        """Whether the gradient is final. If so, it is averaged over the ranks."""
        if self._ranks is None:  # the accelerator may have been made after the optimizer
            self._ranks = getattr(accelerate_state(), "num_processes", 1)
            self.check()
        if not self._controls.is_fused or is_accumulating():
            return False
        if param.grad is not None and self._ranks > 1:
            torch.distributed.all_reduce(param.grad)
            param.grad.div_(self._ranks)
        return True


def _obstacle(trainer: Trainer) -> str | None:
    """Why the step cannot be fused, and the setting to change."""
    state = accelerate_state()
    norm = trainer.setting("max_grad_norm", 0)
    precision = state.mixed_precision if state else trainer.setting("mixed_precision")
    if norm:
        return f"max_grad_norm={norm} needs all gradients at once. Set max_grad_norm=0 to fuse"
    if precision == "fp16":
        return (
            "fp16 loss scaling may cancel a step after backward. Set mixed_precision=bf16 to fuse"
        )
    if trainer.setting("deepspeed") or (state and state.distributed_type == "DEEPSPEED"):
        return "DeepSpeed runs backward and the step itself. Turn deepspeed off to fuse"
    for name in ("fused_optimizer_groups", "blockwise_fused_optimizers"):
        if trainer.setting(name):
            return f"{name} installs hooks of its own. Drop {name} to fuse"
    if any(item.strip().startswith("ggpo_") for item in trainer.setting("network_args", ())):
        return "GGPO reads the gradients after backward. Drop ggpo_* from network_args to fuse"
    # Only the LoRA trainers average gradients by hand, as `Fusing.admits` can.
    if state and state.num_processes > 1 and not trainer.setting("network_module"):
        return "DDP averages a full model's gradients after backward. Set num_processes=1 to fuse"
    return None
