"""Edits a config, and records each change with its reason."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from .. import _arguments
from .config import Config
from .findings import Findings
from .settings import Settings

_REASONS = {
    "behaviour": "it keeps the maths of the release that the config was written for",
    "momentum": "Kohya gives SGDNesterov that momentum",
    "decouple": "it is D-Adapt Adam's default",
    "weight_decay": "SGDNesterov's momentum multiplied the old value",
    "state_bits": "the old type kept 8-bit state",
    "fused_back_pass": "it updates each weight inside backward, with no launcher",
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

    def set_arguments(self, options: dict[str, Any], reason_to_drop: str = "") -> None:
        """Set optimizer_args. Items that already say the right thing keep their spelling."""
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

    def set_network_options(self, changes: Mapping[str, str | None], reason: str) -> None:
        """Give items of network_args new values, and remove those whose value is None."""
        items = []
        for item in self.settings.arguments("network_args"):
            key = item.partition("=")[0]
            if key not in changes:
                items.append(item)
            elif changes[key] is None:
                self.findings.add("changed", f"network_args loses {item}: {reason}.")
            else:
                items.append(f"{key}={changes[key]}")
                self.findings.add("changed", f"network_args has {items[-1]}: {reason}.")
        if items != self.settings.arguments("network_args"):
            self.config.set("network_args", items)
