"""Tells a run in Hugging Face's Trainer or Lightning that it needs our callback, and one in Kohya
that it needs our classes for that.

Without those no code of ours runs but the optimizer's, so this is its default host.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from stepfuse._errors import OptionError
from stepfuse._torch import callers, calling_object

from .hosting import Host
from .readings import PERIOD
from .run import Group

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


class _Habits(NamedTuple):
    clips: bool
    accumulates: bool


class _Library(NamedTuple):
    """``callback`` names our module for it. ``habits`` gives None outside a run that counts."""

    name: str
    trainer_module: str
    callback: str
    habits: Callable[[Any], _Habits | None]


def _hugging_face(trainer: Any) -> _Habits | None:
    args = trainer.args
    habits = _Habits((args.max_grad_norm or 0) > 0, args.gradient_accumulation_steps > 1)
    return habits if trainer.is_in_train else None


def _lightning(trainer: Any) -> _Habits | None:
    # The tuner takes the callbacks away for its trials, and keeps none of their weights.
    if any(".tuner." in x.module and x.module.startswith(_LIGHTNING) for x in callers()):
        return None
    model = trainer.lightning_module
    overrides = not model.configure_gradient_clipping.__module__.startswith(_LIGHTNING)
    may_clip = bool(trainer.gradient_clip_val) or overrides or not model.automatic_optimization
    return _Habits(may_clip, trainer.accumulate_grad_batches > 1)


_LIBRARIES = (
    _Library("Hugging Face's Trainer", "transformers.trainer", "transformers", _hugging_face),
    *(_Library("Lightning", f"{x}trainer.trainer", "lightning", _lightning) for x in _LIGHTNING),
)


class Unattended(Host):
    """A plain training loop, unless the call stack shows a trainer."""

    _steps = 0
    _has_told = False

    def constructed(self) -> None:
        self._look()
        self._look_for_kohya()

    def loaded(self, replaced: Group) -> None:
        # The Trainer reloads the state at the start of each run.
        self._steps = 0
        self._look()

    def stepped(self) -> None:
        if self._steps % PERIOD == 0:
            self._look()
        self._steps += 1

    def _look(self) -> None:
        if self._has_told or not (self.controls.averages or self.controls.is_fused):
            return
        for library in _LIBRARIES:
            trainer = calling_object(library.trainer_module)
            if trainer is None or _has_callback(trainer, library):
                continue
            if (habits := library.habits(trainer)) and (harms := self._harms(habits)):
                self._has_told = True
                warnings.warn(
                    f"{type(self.controls.optimizer).__name__} is running in {library.name} "
                    f"without its callback. {' '.join(harms)} Give the trainer "
                    f"callbacks=[stepfuse.{library.callback}.StepfuseCallback()].",
                    stacklevel=1,
                )

    def _look_for_kohya(self) -> None:
        """Its scripts build the optimizer that ``args.optimizer_type`` names."""
        controls = self.controls
        name = controls.optimizer.declaration.name
        settings = (x.read("args")[0] for x in callers() if x.mentions("args"))
        if not any(getattr(x, "optimizer_type", None) == f"stepfuse.{name}" for x in settings):
            return
        right = f'"kohya_hooks.{name.replace("Auto", "AutoScheduleFree")}"'
        fault = f"stepfuse.{name} is for a loop of your own."
        if controls.averages or controls.is_fused:
            harm = "save the wrong weights" if controls.averages else "ignore accumulation"
            raise OptionError(f"{fault} In Kohya it would {harm}. Set optimizer_type to {right}.")
        warnings.warn(
            f"{fault} It heeds no setting of Kohya's. Set optimizer_type to {right}.", stacklevel=1
        )

    def _harms(self, habits: _Habits) -> list[str]:
        controls, harms = self.controls, []
        if controls.averages:
            harms.append(
                "Checkpoints and the final model will hold the training weights, and not the "
                "averaged weights that are meant to be used."
            )
        if controls.is_fused and habits.clips:
            harms.append(
                "With fused_back_pass=True the trainer finds no gradients, so any clipping by it "
                "does nothing, and any grad_norm that it logs is 0."
            )
        if controls.is_fused and habits.accumulates:
            harms.append("With fused_back_pass=True the trainer's gradient accumulation will fail.")
        return harms


def _has_callback(trainer: Any, library: _Library) -> bool:
    callbacks = getattr(trainer, "callback_handler", trainer).callbacks
    modules = {base.__module__ for callback in callbacks for base in type(callback).__mro__}
    return f"stepfuse.{library.callback}" in modules
