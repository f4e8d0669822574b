"""Kohya as the host of a stepfuse optimizer."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stepfuse._optimizer.host import Controls, Declaration, Host, OptionError

from . import _arguments, _bitsandbytes, _report
from ._averaging import Averaging
from ._fusing import Fusing
from ._trainer import Trainer


class Kohya(Host):
    logs_findings = True
    averages_gradients = True
    spare_device = "cpu"  # sampling needs the memory that fusing saved

    def __init__(self) -> None:
        self.trainer = Trainer()  # a copy of an optimizer has none
        self._given: tuple[str, ...] = ()
        self._steps = 0

    def amend(self, given: dict[str, Any], declaration: Declaration) -> dict[str, Any]:
        trainer = self.trainer = Trainer.find()
        options = _arguments.as_meant(given)
        self.amend_group(options)
        self._refuse_trainer_settings(options, declaration)
        self._given = tuple(options)
        if trainer.setting("blocks_to_swap") and not trainer.setting("network_module"):
            # A block is swapped out as soon as its backward ends, so no update may wait.
            options["bucket_size"] = 1
        return options

    def amend_group(self, group: dict[str, Any]) -> None:
        if "lr" in group:
            group["lr"] = _arguments.rate(group["lr"])

    def connect(self, controls: Controls) -> None:
        super().connect(controls)
        self._fusing = Fusing(controls, self.trainer)
        self._averaging = Averaging(controls, self.trainer)

    def constructed(self) -> None:
        self._fusing.check()
        _report.warn_of_settings(self.controls.optimizer, self.trainer)
        self._averaging.join_the_loop()

    def admits(self, param: Tensor) -> bool:
        return self._fusing.admits(param)

    def stepped(self) -> None:
        self._steps += 1
        if self._steps == 1:
            _report.summarise(self.controls, self.trainer, self._fusing.obstacle)
            _report.add_rates_to_trackers(self.controls.optimizer, self.trainer)
        elif self._steps == 2:  # by now a whole iteration has run
            self._averaging.report_unused_patches()
        self._averaging.stepped()

    def wants_average(self) -> bool:
        return self._averaging.is_wanted()

    def loaded(self, replaced: dict[str, Any]) -> None:
        _report.warn_of_overridden(self.controls.optimizer, replaced, self._given)

    def _refuse_trainer_settings(self, options: dict[str, Any], declaration: Declaration) -> None:
        """Refuse Kohya's own settings among ours, and with them any other unknown key."""
        unknown = [key for key in options if key not in declaration.options]
        if misplaced := [key for key in unknown if hasattr(self.trainer.args, key)]:
            others = declaration.objections(set(unknown) - set(misplaced))
            advice = "is a setting of Kohya's: move it out of optimizer_args."
            raise OptionError(
                "\n".join([*sorted(others), *(f"{key} {advice}" for key in misplaced)])
            )


class KohyaWithBitsandbytes(Kohya):
    """AdamW and Lion take the place of bitsandbytes', so they take its arguments too."""

    packs = False

    def amend(self, given: dict[str, Any], declaration: Declaration) -> dict[str, Any]:
        options = _bitsandbytes.translated(_arguments.as_meant(given), self.packs)
        return super().amend(options, declaration)


class KohyaIn8Bits(KohyaWithBitsandbytes):
    packs = True


class KohyaWithAdafactor(Kohya):
    """Kohya's own Adafactor is Transformers', and by default takes relative steps."""

    covers = ("ignored rate",)
    _relative = False

    def amend(self, given: dict[str, Any], declaration: Declaration) -> dict[str, Any]:
        options = {"behaviour": "fairseq", **_arguments.as_meant(given)}
        by_default = options["behaviour"] == "fairseq"
        if options.get("relative_step", by_default) or options.get("warmup_init"):
            options["relative_step"] = self._relative = True
        return super().amend(options, declaration)

    def amend_group(self, group: dict[str, Any]) -> None:
        super().amend_group(group)
        if self._relative:
            group["lr"] = None

    def constructed(self) -> None:
        super().constructed()
        # Kohya's "adafactor" scheduler only reports the rate, and refuses any other class.
        scheduler = self.trainer.setting("lr_scheduler")
        if scheduler and (self._relative or scheduler.startswith("adafactor")):
            self.trainer.args.lr_scheduler, self.trainer.args.lr_warmup_steps = "constant", 0
