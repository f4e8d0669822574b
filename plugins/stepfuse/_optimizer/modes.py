"""Train and eval: which weights are in the parameters."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TypeVar

from stepfuse._torch import is_in_backward

from .algorithm import Algorithm
from .part import Average

T = TypeVar("T")


class Modes:
    """An algorithm without an average is always in training.

    A group's ``train_mode`` is None while it switches, so no step can follow a switch that fails.
    """

    def __init__(self, algorithm: Algorithm, spare_device: str | None) -> None:
        self.average = next((x for x in algorithm.parts if isinstance(x, Average)), None)
        self._run, self._spare_device = algorithm.run, spare_device
        self._loaded_in_eval = False  # as against put there by the trainer
        # Each hook asks, and there may be as many groups as tensors.
        self._known_to_train = False

    @property
    def training(self) -> bool:
        return self.average is None or all(group["train_mode"] for group in self._run.groups)

    @property
    def shown(self) -> bool | None:
        """`training`, or None after a switch that failed, which the next one puts right."""
        failed = self.average and any(group["train_mode"] is None for group in self._run.groups)
        return None if failed else self.training

    def train(self) -> None:
        for group in self._run.groups:
            if self.average is not None and not group["train_mode"]:
                group["train_mode"] = None
                self.average.show_training_point(group)
                group["train_mode"] = True

    def eval(self) -> None:
        self._show_average(self._spare_device)

    def rescale_average(self, function: Callable[[], T]) -> T:
        """Show the average to a function that scales whole tensors, and have the rest follow."""
        if self.average is None:
            return function()
        was_training = self.training
        self.train()
        self._show_average(None)
        for group in filter(self.average.applies_to, self._run.groups):
            group["train_mode"] = None
        result, scale = self.average.measure(function)
        for group in self._run.groups:
            group["train_mode"] = True
        scale()
        if not was_training:
            self.eval()
        return result

    def _show_average(self, spare_device: str | None) -> None:
        self._loaded_in_eval = self._known_to_train = False
        if self.average is None:
            return
        for group in filter(self.average.applies_to, self._run.groups):
            if group["train_mode"] is not False:
                group["train_mode"] = None
                self.average.show_average(group, spare_device)
                group["train_mode"] = False

    def note_load(self, undone: bool = False) -> None:
        self._loaded_in_eval, self._known_to_train = not (self.training or undone), False

    def end_step(self) -> None:
        self._known_to_train = False

    def require_training(self) -> None:
        """Raise if no tensor may be updated now."""
        if self._known_to_train:
            return
        # Backward still needs the weights that the forward pass saw.
        if self._loaded_in_eval and not is_in_backward():
            self._loaded_in_eval = False
            if not self.training:
                self._run.optimizer.train()
                warnings.warn(
                    "This state was saved in eval mode, so this step's gradients were taken at the "
                    "averaged weights. For an exact resume, call optimizer.train() after loading.",
                    stacklevel=1,
                )
        if not self.training:
            raise RuntimeError(
                f"{self._run.name} is in eval mode, so the parameters hold the averaged "
                "weights. Call optimizer.train() before the forward pass."
            )
        self._known_to_train = True
