"""Our replacements for functions of Kohya's. One that a version never calls must say so."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._report import logger


def version_in(folder: Path) -> str:
    """sd-scripts states its version only at the head of the change log in its README."""
    readme = folder / "README.md"
    text = readme.read_text(encoding="utf-8", errors="replace") if readme.is_file() else ""
    found = re.search(r"Version (\d+(?:\.\d+)+)", text)
    return f"sd-scripts {found[1]}" if found else f"the sd-scripts of unknown version in {folder}"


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
                "0.11: use one of those, or upgrade stepfuse.",
                *(self._name, version_in(self._folder), self._consequence),
            )
