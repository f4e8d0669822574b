"""Gets Schedule-Free's averaged weights into every checkpoint and sample, and no more often."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from stepfuse._optimizer.host import Controls

from ._trainer import Trainer


class Averaging:
    def __init__(self, controls: Controls, trainer: Trainer) -> None:
        self._controls, self._trainer = controls, trainer
        self._optimizer: Any = None  # held once the trainer may call us back
        self._just_stepped = False
        self._stepped_to: dict[Tensor, Tensor] = {}

    def join_the_loop(self) -> None:
        trainer = self._trainer
        if not self._controls.averages or trainer.accelerator is None:
            return
        self._optimizer = self._controls.optimizer
        if trainer.runs_kohyas_loop and not trainer.calls_eval:
            accumulate = trainer.accelerator.accumulate
            trainer.accelerator.accumulate = partial(self._switching_around, accumulate)
        limit = getattr(trainer.network, "apply_max_norm_regularization", None)
        if limit is not None and trainer.setting("scale_weight_norms"):
            # The limit is meant for the file, which holds the average.
            trainer.network.apply_max_norm_regularization = lambda *given, **named: (
                self._controls.rescale_average(partial(limit, *given, **named))
            )

    def stepped(self) -> None:
        self._just_stepped = True
        if self._optimizer is not None and "textual_inversion" in self._trainer.script:
            params = (param for group in self._optimizer.param_groups for param in group["params"])
            self._stepped_to = {param: param.detach().clone() for param in params}

    def is_wanted(self) -> bool:
        """True, except in the call of ``eval()`` after a step that nothing will read."""
        routine, self._just_stepped = self._just_stepped, False
        return not routine or self._trainer.may_read_weights()

    @contextmanager
    def _switching_around(self, accumulate: Any, *models: Any) -> Iterator[None]:
        """For scripts that never call ``eval()``: each iteration runs in ``accumulate``."""
        self._optimizer.train()
        self._stepped_to = {}
        with accumulate(*models):
            yield
        # Textual inversion puts back the embeddings of the tokens that it does not train.
        self._controls.follow_overwrites(self._stepped_to)
        self._just_stepped, self._stepped_to = False, {}
        if self._trainer.accelerator.sync_gradients and self._trainer.may_read_weights(1):
            self._optimizer.eval()
