"""The trainer around the optimizer. Kohya passes none of it, so it is found in the callers."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

# Scripts known to save and sample only when their settings say so, and at an epoch's end.
_RECOGNISED = {
    "anima_train.py",
    "fine_tune.py",
    "flux_train.py",
    "flux_train_control_net.py",
    "lumina_train.py",
    "sd3_train.py",
    "sdxl_train.py",
    "sdxl_train_control_net.py",
    "sdxl_train_control_net_lllite.py",
    "sdxl_train_control_net_lllite_old.py",
    "train_control_net.py",
    "train_db.py",
    "train_network.py",
    "train_textual_inversion.py",
    "train_textual_inversion_XTI.py",
}
_PERIODS = ("save_every_n_steps", "sample_every_n_steps")


@dataclass(frozen=True)
class Trainer:
    """Each field is None where it could not be found."""

    args: Any = None
    accelerator: Any = None
    network: Any = None
    frame: FrameType | None = None  # of the function that holds the training loop

    @classmethod
    def find(cls) -> Trainer:
        found, frame = cls(), inspect.currentframe()
        while frame is not None:
            args = frame.f_locals.get("args")
            if hasattr(args, "optimizer_type") or hasattr(args, "max_grad_norm"):
                accelerator, network = _read(frame, "accelerator", "network")
                if accelerator is not None:
                    return cls(args, accelerator, network, frame)
                found = found if found.args else cls(args)
            frame = frame.f_back
        return found

    def setting(self, name: str, default: Any = None) -> Any:
        value = getattr(self.args, name, None)
        return default if value is None else value

    @property
    def script(self) -> str:
        return Path(self.frame.f_code.co_filename).name if self.frame else ""

    @property
    def runs_kohyas_loop(self) -> bool:
        """Whether it is a script that saves by Kohya's settings, known to us or not."""
        return self.script in _RECOGNISED or hasattr(self.args, "save_every_n_steps")

    @property
    def calls_eval(self) -> bool:
        code = self.frame and self.frame.f_code
        return bool(code and "optimizer_eval_fn" in (*code.co_varnames, *code.co_names))

    def may_read_weights(self, steps_ahead: int = 0) -> bool:
        """False only if no save or sample can follow the step that has just been made."""
        if self.frame is None or self.script not in _RECOGNISED:
            return True
        (step,) = _read(self.frame, "global_step")
        if not isinstance(step, int) or not all(hasattr(self.args, name) for name in _PERIODS):
            return True
        step += steps_ahead
        if any((period := self.setting(name)) and step % period == 0 for name in _PERIODS):
            return True
        # A script that calls eval() does so again at the end of an epoch.
        last = self.accelerator.gradient_state.end_of_dataloader
        return not self.calls_eval and (last or step >= self.setting("max_train_steps", 0))


def accelerate_state() -> Any:
    """accelerate's state for this process, once there is one."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None


def is_accumulating() -> bool:
    module = sys.modules.get("accelerate.state")
    return module is not None and not module.GradientState().sync_gradients


def _read(frame: FrameType, *names: str) -> list[Any]:
    variables = frame.f_locals
    values = [variables.get(name) for name in names]
    # Before Python 3.13 this is a copy kept on the frame, which would keep deleted models alive.
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()
    return values
