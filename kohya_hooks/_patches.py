"""Our replacements for functions of Kohya's. One that a version never calls must say so."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._report import logger


def version_in(folder: Path) -> str:
    """The trainer and version of a script's folder. Neither has its version in its code."""
    for root in (folder, *folder.parents[:3]):
        if (root / "src" / "musubi_tuner").is_dir():
            found = re.search(r'^version = "(.+)"', _text(root / "pyproject.toml"), re.MULTILINE)
            return f"musubi-tuner {found[1] if found else f'of unknown version in {root}'}"
    found = re.search(r"Version (\d+(?:\.\d+)+)", _text(folder / "README.md"))
    return f"sd-scripts {found[1]}" if found else f"the sd-scripts of unknown version in {folder}"


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


class Patch:
    """``name`` is the function, and ``consequence`` what the user must know if it never runs."""

    def __init__(self, name: str, folder: Path, consequence: str) -> None:
        self._name, self._folder, self._consequence = name, folder, consequence
        self._needs_report = True

    def apply(self, owner: Any, replacement: Callable[..., Any]) -> None:
        """``replacement`` gets the original first."""
        original = getattr(owner, self._name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            self._needs_report = False
            return replacement(original, *args, **kwargs)

        setattr(owner, self._name, patched)

    def report_if_unused(self) -> None:
        """Call once it should have run."""
        if self._needs_report:
            self._needs_report = False
            logger.error(
                "stepfuse's patch of %s never ran in %s. %s. It is made for sd-scripts 0.10 and "
                "0.11 and musubi-tuner 0.3: use one of those, or upgrade stepfuse.",
                *(self._name, version_in(self._folder), self._consequence),
            )
