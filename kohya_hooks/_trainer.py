"""The trainer around the optimizer. Kohya passes none of it, so it is found in the callers."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepfuse._optimizer.host import Caller, callers

# Scripts known to save and sample only when their settings say so, and at an epoch's end.
_RECOGNISED = {
    "anima_train.py",
    "anima_train_control_net_lllite.py",
    "fine_tune.py",
    "flux_train.py",
    "flux_train_control_net.py",
    "lumina_train.py",
    "sd3_train.py",
    "sdxl_train.py",
    "sdxl_train_control_net.py",
    "sdxl_train_control_net_lllite.py",
    "sdxl_train_control_net_lllite_old.py",
    "sdxl_train_leco.py",
    "train_control_net.py",
    "train_db.py",
    "train_leco.py",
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
    loop: Caller | None = None  # the function that holds the training loop

    @classmethod
    def find(cls) -> Trainer:
        found = cls()
        for caller in callers():
            args = caller.peek("args")
            if hasattr(args, "optimizer_type") or hasattr(args, "max_grad_norm"):
                accelerator, network = caller.read("accelerator", "network")
                if accelerator is not None:
                    return cls(args, accelerator, network, caller)
                found = found if found.args else cls(args)
        return found

    def setting(self, name: str, default: Any = None) -> Any:
        value = getattr(self.args, name, None)
        return default if value is None else value

    def mentions(self, name: str) -> bool:
        return self.loop is not None and self.loop.mentions(name)

    def variables(self, *names: str) -> list[Any]:
        return self.loop.read(*names) if self.loop else [None] * len(names)

    def place_of(self, optimizer: Any) -> int | None:
        """Its number among those registered with accelerate, which names its file of state."""
        registered = getattr(self.accelerator, "_optimizers", ())
        return next((at for at, x in enumerate(registered) if x.optimizer is optimizer), None)

    def scheduler_of(self, optimizer: Any) -> Any:
        """Its scheduler, if one is registered with accelerate."""
        registered = (x.scheduler for x in getattr(self.accelerator, "_schedulers", ()))
        return next((x for x in registered if getattr(x, "optimizer", None) is optimizer), None)

    @property
    def prepared_models(self) -> list[Any]:
        return getattr(self.accelerator, "_models", [])

    @property
    def script(self) -> str:
        return Path(self.loop.file).name if self.loop else ""

    @property
    def folder(self) -> Path:
        return Path(self.loop.file if self.loop else "").resolve().parent

    @property
    def runs_kohyas_loop(self) -> bool:
        """Whether it is a script that saves by Kohya's settings, known to us or not."""
        return self.script in _RECOGNISED or hasattr(self.args, "save_every_n_steps")

    @property
    def calls_eval(self) -> bool:
        return self.mentions("optimizer_eval_fn")

    @property
    def inverts_text(self) -> bool:
        return "textual_inversion" in self.script or self.mentions("index_no_updates")

    def may_read_weights(self, steps_ahead: int = 0) -> bool:
        """False only if no save or sample can follow the step that has just been made."""
        if self.script not in _RECOGNISED:
            return True
        (step,) = self.variables("global_step")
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
