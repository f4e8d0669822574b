"""Gets Schedule-Free's averaged weights into every checkpoint and sample, and no more often."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from stepfuse._optimizer.host import Controls

from ._patches import Patch
from ._trainer import Trainer

_LIMIT_NORMS = "apply_max_norm_regularization"


class Averaging:
    def __init__(self, controls: Controls, trainer: Trainer) -> None:
        self._controls, self._trainer = controls, trainer
        self._optimizer: Any = None  # held once the trainer may call us back
        self._patches: list[Patch] = []
        self._just_stepped = False
        self._stepped_to: dict[Tensor, Tensor] = {}

    def join_the_loop(self) -> None:
        trainer = self._trainer
        if not self._controls.averages or trainer.accelerator is None:
            return
        self._optimizer = self._controls.optimizer
        if trainer.runs_kohyas_loop and not trainer.calls_eval:
            patch = Patch("accumulate", trainer.folder, "Saved weights will not be the average")
            patch.apply(trainer.accelerator, self._switching_around)
            self._patches.append(patch)
        if trainer.setting("scale_weight_norms") and hasattr(trainer.network, _LIMIT_NORMS):
            patch = Patch(_LIMIT_NORMS, trainer.folder, "Saved weights may pass scale_weight_norms")
            patch.apply(trainer.network, self._limit_the_average)
            self._patches.append(patch)

    def report_unused_patches(self) -> None:
        for patch in self._patches:
            patch.report_if_unused()

    def stepped(self) -> None:
        self._just_stepped = True
        if self._optimizer is not None and "textual_inversion" in self._trainer.script:
            params = (param for group in self._optimizer.param_groups for param in group["params"])
            self._stepped_to = {param: param.detach().clone() for param in params}

    def is_wanted(self) -> bool:
        """True, except in the call of ``eval()`` after a step that nothing will read."""
        routine, self._just_stepped = self._just_stepped, False
        return not routine or self._trainer.may_read_weights()

    def _limit_the_average(self, limit: Any, *args: Any, **kwargs: Any) -> Any:
        """The limit is meant for the file, which holds the average."""
        return self._controls.rescale_average(partial(limit, *args, **kwargs))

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
