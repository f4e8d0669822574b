"""Rewrites a config for the stepfuse optimizer that has the same maths."""

from __future__ import annotations

import json
from typing import Any

from stepfuse._optimizer.host import OptionError

from .. import _arguments
from . import rates, spelling
from .config import Config
from .findings import Findings
from .optimizer_types import TYPE_FLAGS, Choice, chosen
from .schedulers import NAMED
from .settings import FLAGS, NUMBERS, Settings, spelt_number

_REASONS = {
    "behaviour": "it keeps the maths of the release that the config was written for",
    "momentum": "Kohya gives SGDNesterov that momentum",
    "decouple": "it is D-Adapt Adam's default",
    "state_bits": "the old type kept 8-bit state",
    "fused_back_pass": "it fuses the step into backward with no launcher",
}


class Editor:
    """Changes a config, and says each change with its reason."""

    def __init__(self, config: Config, findings: Findings) -> None:
        self.config, self.findings = config, findings

    @property
    def settings(self) -> Settings:
        return self.config.settings

    def set(self, key: str, value: Any, reason: str) -> None:
        if repr(old := self.settings.get(key)) != repr(value):
            self.config.set(key, value)
            was = "" if old is None else f" (was {json.dumps(old, default=str)})"
            self.findings.add("changed", f"{key} = {json.dumps(value)}{was}: {reason}.")

    def unset(self, key: str, reason: str) -> None:
        if self.settings.get(key):
            self.config.unset(key)
            self.findings.add("changed", f"{key} is off: {reason}.")

    def set_arguments(self, options: dict[str, Any], reason_to_drop: str) -> None:
        """Items that already say the right thing keep their spelling."""
        typed = self.settings.get("optimizer_args")
        old = _arguments.as_meant(_arguments.parse(typed)[0])
        spelt = _arguments.clean_items(typed if isinstance(typed, list) else [])
        items = []
        for key, value in options.items():
            is_kept = key in old and repr(old[key]) == repr(value)
            items.append(spelt[key] if is_kept and key in spelt else _arguments.written(key, value))
            if not is_kept or key not in spelt:
                reason = "Kohya reads it in this form" if is_kept else _REASONS[key]
                self.findings.add("changed", f"optimizer_args has {items[-1]}: {reason}.")
        if dropped := [key for key in old if key not in options]:
            self.findings.add(
                "changed", f"optimizer_args loses {', '.join(dropped)}: {reason_to_drop}."
            )
        if items != (typed or []) or self.config.misreads_arguments:
            if [*options] == [*old] and all(key in spelt for key in old):
                self.findings.add("changed", "optimizer_args is written as Kohya reads it.")
            self.config.set("optimizer_args", items)


def to_equivalent(editor: Editor) -> None:
    mend_spelling(editor)
    choice = chosen(editor.settings)
    origin, options = choice.origin, arguments_of(editor.settings)
    set_type(editor, origin.path, f"it takes the place of {choice.name}")
    editor.set_arguments(
        origin.translated(options) | take_over_fusing(editor), "stepfuse has no use for that"
    )
    for difference in origin.differences:
        editor.findings.note(difference)
    if options.get("is_paged") and "is_paged" in origin.sheds:
        editor.findings.note("Paging is lost: the state stays on the GPU.")
    _mend_rates(editor, choice)
    _mend_scheduler(editor, choice)


def arguments_of(settings: Settings) -> dict[str, Any]:
    return _arguments.as_meant(_arguments.parse(settings.get("optimizer_args"))[0])


def set_type(editor: Editor, path: str, reason: str) -> None:
    editor.set("optimizer_type", path, reason)
    for flag in TYPE_FLAGS:
        editor.unset(flag, "optimizer_type names the optimizer now")


def take_over_fusing(editor: Editor) -> dict[str, Any]:
    """Returns the arguments that stand for Kohya's fused_backward_pass."""
    if not editor.settings.get("fused_backward_pass"):
        return {}
    editor.unset("fused_backward_pass", "fused_back_pass=True stands for it, and needs no launcher")
    if editor.settings.number("max_grad_norm", quoted=True):
        editor.findings.note(
            "Kohya's fused step clipped each tensor to max_grad_norm. stepfuse limits the norm of "
            "all of them together."
        )
    return {"fused_back_pass": True}


def mend_spelling(editor: Editor) -> None:
    """Values that can mean only one thing, but that Kohya would not take so."""
    settings = editor.settings
    for key, meant in spelling.misspelt(settings).items():
        if meant == "optimizer_type":
            raise OptionError(
                f"Kohya ignores the key {key!r}, and would use AdamW. Rename it optimizer_type, or "
                "remove it."
            )
    if editor.config.has_byte_order_mark:
        editor.config.has_byte_order_mark = False
        editor.findings.add("changed", "The byte order mark is gone: Kohya misreads it.")
    for key in NUMBERS:
        if isinstance(value := settings.get(key), list):
            numbers = [spelt_number(x) if isinstance(x, str) else x for x in value]
            if all(type(x) in (int, float) for x in numbers) and not _is_uniform(value):
                editor.set(key, [float(str(x)) for x in numbers], "Kohya needs one kind of number")
        elif isinstance(value, str) and (number := spelt_number(value)) is not None:
            editor.set(key, number, "Kohya takes a number in quotes for text")
    for key in FLAGS:
        if isinstance(value := settings.get(key), str) and value.lower() in ("true", "false"):
            editor.set(key, value.lower() == "true", "Kohya takes any text as true")
    for key, names in (("lr_scheduler", NAMED), ("mixed_precision", ("no", "fp16", "bf16"))):
        if (name := settings.text(key).strip().lower()) in names and key in settings:
            editor.set(key, name, "Kohya knows it only in lower case")


def _is_uniform(values: list[Any]) -> bool:
    return {type(value) for value in values} in ({int}, {float}, set())


def _mend_rates(editor: Editor, choice: Choice) -> None:
    settings, origin = editor.settings, choice.origin
    if "d0" in origin.equivalent.declaration.options and not editor.config.states_a_rate():
        editor.set("learning_rate", 1.0, f"no rate was set, and {origin.ours} wants 1")
    if origin.takes_first_rate and (applied := rates.applied(settings)):
        first = applied[0].value
        for key in dict.fromkeys(rate.key for rate in applied if rate.value != first):
            reason = "dadaptation trained every part at the first one's rate, and stepfuse does not"
            editor.set(key, rates.mapped(settings, key, lambda rate: rate and first), reason)


def _mend_scheduler(editor: Editor, choice: Choice) -> None:
    settings = editor.settings
    if choice.origin.ours.endswith("ScheduleFree"):
        if choice.origin.takes and arguments_of(settings).get("use_schedulefree") is False:
            editor.findings.note(
                "Kohya ignored lr_scheduler and the warm-up under the old name. With "
                'use_schedulefree=False, stepfuse applies them; "constant" gives the old run.'
            )
        return
    given = arguments_of(settings)
    is_relative = given.get("relative_step", True) or given.get("warmup_init")
    if choice.origin.ours == "Adafactor" and choice.origin.takes and is_relative:
        if not settings.text("lr_scheduler"):
            editor.set("lr_scheduler", "constant", "Kohya needs a name")
        for key in ("lr_scheduler_args", "lr_scheduler_type", "lr_warmup_steps"):
            editor.unset(key, "relative steps follow no scheduler")
        return
    options, repairs = _arguments.parse(settings.get("lr_scheduler_args"), "lr_scheduler_args")
    typed = settings.get("lr_scheduler_args")
    if repairs or len(_arguments.clean_items(typed or [])) < len(options):
        items = [_arguments.written(*item) for item in _arguments.as_meant(options).items()]
        editor.set("lr_scheduler_args", items, "Kohya reads it in this form")
    is_constant = settings.text("lr_scheduler") == "constant"
    if (
        is_constant
        and not settings.text("lr_scheduler_type")
        and settings.number("lr_warmup_steps")
    ):
        editor.set("lr_scheduler", "constant_with_warmup", 'Kohya refuses a warm-up on "constant"')
