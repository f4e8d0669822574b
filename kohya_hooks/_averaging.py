"""Gets Schedule-Free's averaged weights into every checkpoint and sample, and no more often."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import stepfuse
from stepfuse._algorithms.schedule_free import follow_overwrites

from ._adapter import InKohya


class Averaging(InKohya, stepfuse.ProdigyPlusScheduleFree):
    _spare_device = "cpu"  # sampling needs the memory that fusing saved
    _just_stepped = False

    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        super().__init__(params, *args, **options)
        trainer = self._trainer
        if not self.defaults.get("use_schedulefree", True) or trainer.accelerator is None:
            return
        if trainer.runs_kohyas_loop and not trainer.calls_eval:
            accumulate = trainer.accelerator.accumulate
            trainer.accelerator.accumulate = partial(self._switching_around, accumulate)
        limit = getattr(trainer.network, "apply_max_norm_regularization", None)
        if limit is not None and trainer.setting("scale_weight_norms"):
            # The limit is meant for the file, which holds the average.
            trainer.network.apply_max_norm_regularization = lambda *given, **named: (
                self._rescale_average(partial(limit, *given, **named))
            )

    def _end_step(self) -> None:
        super()._end_step()
        self._just_stepped = True
        if "textual_inversion" in self._trainer.script:
            self._stepped_to = {param: param.detach().clone() for param in self._params()}

    def eval(self) -> None:
        """Switch to the average, except in the call after a step that nothing will read."""
        routine, self._just_stepped = self._just_stepped, False
        if not routine or self._trainer.may_read_weights():
            super().eval()

    @contextmanager
    def _switching_around(self, accumulate: Any, *models: Any) -> Iterator[None]:
        """For scripts that never call ``eval()``: each iteration runs in ``accumulate``."""
        self.train()
        self._stepped_to = {}
        with accumulate(*models):
            yield
        # Textual inversion puts back the embeddings of the tokens that it does not train.
        follow_overwrites(self._stepped_to, self.state)
        self._just_stepped, self._stepped_to = False, {}
        if self._trainer.accelerator.sync_gradients and self._trainer.may_read_weights(1):
            self.eval()
