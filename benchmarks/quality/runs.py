"""Finished runs are kept as files, so that an interrupted benchmark continues."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from .contenders import CONTENDERS, Settings
from .task import Task
from .training import Point, train

# Named as text, so that a task's packages are imported only if it has to be trained.
TASKS = {
    "translation": "quality.translation:Translation",
    "language_model": "quality.language_model:LanguageModel",
    "lora": "quality.lora:Lora",
}


class Runs:
    """One task's runs."""

    def __init__(self, name: str, data: Path, out: Path) -> None:
        self._name, self._data, self._folder = name, data, out / name

    @cached_property
    def task(self) -> Task:
        return pkgutil.resolve_name(TASKS[self._name])(self._data)

    def curve(
        self, optimizer: str, settings: Settings, seed: int, make: Callable[..., Any] | None = None
    ) -> list[Point]:
        """``make`` is for an optimizer that is not among the contenders."""
        label = f"{optimizer}, {settings}, seed {seed}"
        path = self._folder / f"{label.replace(', ', '_').replace(' ', '-')}.json"
        if not path.exists():
            curve = train(self.task, make or CONTENDERS[optimizer].make, settings, seed, label)
            print(f"{self._name}: {label}: {curve[-1].loss:.3f}", flush=True)
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(curve), encoding="utf-8")
            partial.replace(path)
        return [Point(*point) for point in json.loads(path.read_text(encoding="utf-8"))]
