"""When an update inside backward would not be the update that Kohya makes after it."""

from __future__ import annotations

import torch
from torch import Tensor

from ._trainer import Trainer, accelerate_state


def obstacle(trainer: Trainer) -> str | None:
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
    # Only the LoRA trainers average gradients by hand, as `average_over_ranks` can.
    if state and state.num_processes > 1 and not trainer.setting("network_module"):
        return "DDP averages a full model's gradients after backward. Set num_processes=1 to fuse"
    return None


def average_over_ranks(grad: Tensor | None, ranks: int) -> None:
    if grad is not None and ranks > 1:
        torch.distributed.all_reduce(grad)
        grad.div_(ranks)
