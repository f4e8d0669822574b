"""What every stepfuse optimizer needs in order to run under Kohya."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stepfuse._errors import OptionError
from stepfuse._optimizer.optimizer import Optimizer

from . import _arguments, _fusing, _report
from ._trainer import Trainer, accelerate_state, is_accumulating


class InKohya(Optimizer):
    # On the class, so that a pickled optimizer has them too.
    _trainer = Trainer()
    _obstacle: str | None = None
    _ranks: int | None = None
    _averages_in_hook = True
    _given: tuple[str, ...] = ()
    _logs_findings = True

    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        self._trainer = Trainer.find()
        options = _arguments.as_meant(options)
        if "lr" in options:
            options["lr"] = _arguments.rate(options["lr"])
        self._refuse_trainer_settings(options)
        self._given = tuple(options)
        if self._trainer.setting("blocks_to_swap") and not self._trainer.setting("network_module"):
            # A block is swapped out as soon as its backward ends, so no update may wait.
            options["bucket_size"] = 1
        super().__init__(params, *args, **options)
        self._check_fusing()
        _report.warn_of_settings(self, self._trainer)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and "lr" in param_group:
            param_group["lr"] = _arguments.rate(param_group["lr"])
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        asked = dict(self.param_groups[0])
        super().load_state_dict(state_dict)
        _report.warn_of_overridden(self, asked, self._given)

    def _end_step(self) -> None:
        super()._end_step()
        if self._steps == 1:
            _report.summarise(self, self._trainer, self._obstacle)
            _report.add_rates_to_trackers(self, self._trainer)

    def _refuse_trainer_settings(self, options: dict[str, Any]) -> None:
        """Refuse Kohya's own settings among ours, and with them any other unknown key."""
        ours = self._all_checks()
        misplaced = [key for key in options if key not in ours and hasattr(self._trainer.args, key)]
        if misplaced:
            others = self._objections(options.keys() - misplaced, in_group=False)
            advice = "is a setting of Kohya's: move it out of optimizer_args."
            raise OptionError(
                "\n".join([*sorted(others), *(f"{key} {advice}" for key in misplaced)])
            )

    def _check_fusing(self) -> None:
        if self._hooks is not None and (obstacle := _fusing.obstacle(self._trainer)):
            self._obstacle = obstacle
            self.remove_hooks()
            _report.logger.warning("Not fusing, so steps are ordinary ones: %s.", obstacle)

    def _on_gradient(self, param: Tensor) -> None:
        if self._ranks is None:  # the accelerator may have been made after the optimizer
            self._ranks = getattr(accelerate_state(), "num_processes", 1)
            self._check_fusing()
        if self._hooks is None or self._waiting or is_accumulating():
            return
        _fusing.average_over_ranks(param.grad, self._ranks)
        super()._on_gradient(param)
