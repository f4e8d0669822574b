"""Trailing commas in arguments. Kohya reads ``False,`` as a tuple, and every tuple as true."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .. import _arguments
from .findings import Findings
from .settings import Settings

_WHEN_ON = {
    "relative_step": "Adafactor sets its own rate, and ignores learning_rate and lr_scheduler",
    "warmup_init": "Adafactor warms its own rate up from 1e-6, and ignores learning_rate",
    "scale_parameter": "each step is multiplied by the size of the weights, and so is far smaller",
}
# Arguments that are only tested for truth, so that 0 and 1 are switches too.
_SWITCHES = (
    *(*_WHEN_ON, "decouple", "use_bias_correction", "safeguard_warmup", "no_prox", "amsgrad"),
    *("weight_decay_by_lr", "split_groups", "factored", "cycle_momentum"),
)


class Comma(NamedTuple):
    """An argument whose value a trailing comma has put in a tuple."""

    key: str
    value: Any

    @property
    def is_of_a_switch(self) -> bool:
        return isinstance(self.value, bool) or self.key in _SWITCHES

    @property
    def turns_on(self) -> bool:
        return self.is_of_a_switch and not self.value

    @property
    def misreading(self) -> str:
        effect = _WHEN_ON.get(self.key, f"the run has {self.key} on")
        return f"The comma after {self.key}={self.value} makes Kohya read it as true: {effect}."


def review(settings: Settings, setting: str, findings: Findings) -> None:
    """Report the commas in the arguments of an optimizer or scheduler that is not ours."""
    for comma in found_in(settings, setting):
        if comma.turns_on:
            findings.warn(f"{comma.misreading} Remove the comma to turn {comma.key} off.")
        elif not comma.is_of_a_switch:
            findings.error(f"The comma after {comma.key} makes a tuple of its value. Remove it.")


def found_in(settings: Settings, setting: str) -> Iterator[Comma]:
    """Yield the commas in the list ``setting`` that reach the optimizer or scheduler."""
    items = settings.get(setting)
    for item in items if isinstance(items, list) else ():
        with suppress(ValueError, AttributeError):  # what Kohya cannot read is reported apart
            for key, value in _arguments.as_kohya_reads([item]).items():
                if isinstance(value, tuple) and len(value) == 1 and not _is_sequence(key, value[0]):
                    yield Comma(key.strip(), value[0])


def _is_sequence(key: str, value: Any) -> bool:
    """Whether the comma belongs to a sequence: one that is short, or was split at a space."""
    return key.strip() in ("betas", "milestones") and not isinstance(value, tuple | list)
