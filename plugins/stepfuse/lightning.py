"""The callback for Lightning, under either of its package names."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from stepfuse._callbacks import Optimizers, rates, unwrapped, wrapping

__all__ = ["StepfuseCallback"]

# Lightning is slow to log a value, and layer-wise rates make hundreds of groups.
_MOST_GROUPS_LOGGED = 8


def _callback_of_each_package() -> Any:
    """Each package's Trainer takes only its own Callback, and both may be installed."""
    names = ("lightning.pytorch", "pytorch_lightning")
    packages = [importlib.import_module(x) for x in names if find_spec(x.partition(".")[0])]
    if not packages:
        message = "stepfuse.lightning needs Lightning: pip install lightning"
        raise ModuleNotFoundError(message, name="lightning")
    return type("Callback", tuple(package.Callback for package in packages), {})


_Callback: Any = _callback_of_each_package()


class StepfuseCallback(_Callback):
    """Makes Lightning validate and save the averaged weights, and log the rate that is applied.

    The Trainer's clipping and accumulation also reach an optimizer with ``fused_back_pass=True``.

    Example:
        >>> trainer = Trainer(callbacks=[stepfuse.lightning.StepfuseCallback()])  # doctest: +SKIP
    """

    def __init__(self) -> None:
        self._until_the_end, self._during_backward = ExitStack(), ExitStack()
        self._to_log: dict[str, float | Tensor] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A checkpoint is loaded next. Over the training weights of an earlier fit, it would be
        # mixed with that optimizer's state.
        _optimizers(trainer).eval()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        optimizers = _optimizers(trainer)
        optimizers.begin_run()

        # Lightning's own event comes once the weights have been taken, or not at all.
        def save(save_checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with optimizers.showing_the_average():
                return save_checkpoint(*args, **kwargs)

        self._until_the_end.enter_context(wrapping(trainer, "save_checkpoint", save))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        _optimizers(trainer).train()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        # No public name says this, and an epoch's last batches make it hard to work out.
        if trainer.fit_loop._should_accumulate():  # noqa: SLF001
            self._during_backward.enter_context(_optimizers(trainer).accumulating())

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._during_backward.close()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if (ours := unwrapped(optimizer)) is None:
            return
        groups = ours.param_groups
        for at, group in enumerate(groups[:_MOST_GROUPS_LOGGED]):
            suffix = _suffix(trainer, ours) + (f"/group{at}" if len(groups) > 1 else "")
            self._to_log |= {
                f"stepfuse/{name}{suffix}": x for name, x in rates(ours, group).items()
            }

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        values, self._to_log = self._to_log, {}
        if not trainer.barebones:
            pl_module.log_dict(values, on_step=True, on_epoch=False)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        _optimizers(trainer).eval()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        _optimizers(trainer).eval()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _optimizers(trainer).eval()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(trainer)

    def _finish(self, trainer: Any) -> None:
        self._during_backward.close()
        self._until_the_end.close()
        self._to_log = {}
        _optimizers(trainer).eval()


def _optimizers(trainer: Any) -> Optimizers:
    """Looked up each time, as Lightning builds them anew for each fit, and after its tuner."""
    return Optimizers(trainer.optimizers)


def _suffix(trainer: Any, optimizer: Any) -> str:
    every = [*map(unwrapped, trainer.optimizers)]
    return f"/optimizer{every.index(optimizer)}" if len(every) > 1 else ""
