"""What the trainer around the optimizer is doing. Kohya tells an optimizer none of it."""

from __future__ import annotations

import inspect
import sys
from typing import Any


def find_args() -> Any:
    """The trainer's settings, from the function that is constructing the optimizer."""
    frame = inspect.currentframe()
    while frame is not None:
        args = frame.f_locals.get("args")
        if hasattr(args, "optimizer_type") and hasattr(args, "max_grad_norm"):
            return args
        frame = frame.f_back
    return None


def is_accumulating() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and not state.GradientState().sync_gradients


def obstacle_to_fusing(max_grad_norm: float) -> str | None:
    """Why an update inside backward would differ from an ordinary one, and what to change."""
    if max_grad_norm:
        return (
            f"max_grad_norm={max_grad_norm} clips by a norm that is known only after backward. "
            "Set max_grad_norm=0 to fuse"
        )
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return None
    if state.AcceleratorState().mixed_precision == "fp16":
        return (
            "fp16 loss scaling may cancel a step after backward. Set mixed_precision=bf16 to fuse"
        )
    if state.AcceleratorState().num_processes > 1:
        return "gradients are averaged over processes after backward. Use one process to fuse"
    return None
