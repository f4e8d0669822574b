"""Gets Schedule-Free's averaged weights into every checkpoint and sample, and no more often."""

from __future__ import annotations

from functools import partial
from typing import Any

from stepfuse._optimizer.host import Controls

from ._patches import Patch
from ._trainer import Trainer

_LIMIT_NORMS = "apply_max_norm_regularization"


class Averaging:
    def __init__(self, controls: Controls, trainer: Trainer) -> None:
        self._controls, self._trainer = controls, trainer
        self._just_stepped = False

    @property
    def falls_to_us(self) -> bool:
        """Whether there is an average, and a script that saves without calling ``eval()``."""
        trainer = self._trainer
        return self._controls.averages and trainer.runs_kohyas_loop and not trainer.calls_eval

    def join_the_loop(self) -> list[Patch]:
        trainer = self._trainer
        # A resumed state may turn the average on.
        may_average = "train_mode" in self._controls.optimizer.param_groups[0]
        is_limited = trainer.setting("scale_weight_norms") and hasattr(
            trainer.network, _LIMIT_NORMS
        )
        if not (may_average and is_limited):
            return []
        patch = Patch(_LIMIT_NORMS, trainer.folder, "Saved weights may pass scale_weight_norms")
        patch.apply(trainer.network, self._limit_the_average)
        return [patch]

    def begin_iteration(self) -> None:
        """Even scripts that call ``eval()`` forget ``train()``: SD3's does after each epoch."""
        if self._trainer.runs_kohyas_loop:
            self._controls.optimizer.train()

    def stepped(self) -> None:
        self._just_stepped = True

    def end_iteration(self) -> None:
        if self.falls_to_us:
            self._just_stepped = False
            if self._trainer.accelerator.sync_gradients and self._trainer.may_read_weights(1):
                self._controls.optimizer.eval()

    def is_wanted(self) -> bool:
        """True, except in the call of ``eval()`` after a step that nothing will read."""
        routine, self._just_stepped = self._just_stepped, False
        return not routine or self._trainer.may_read_weights()

    def _limit_the_average(self, limit: Any, *args: Any, **kwargs: Any) -> Any:
        """The limit is meant for the file, which holds the average."""
        return self._controls.rescale_average(partial(limit, *args, **kwargs))
