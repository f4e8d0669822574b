"""The GUI's "Additional parameters": flags for Kohya, which override the other fields."""

from __future__ import annotations

import re
import shlex
from typing import Any

from .findings import Findings
from .settings import FLAGS, KNOWN, LISTS, NUMBERS, spelt_number

_BEFORE_A_FLAG = re.compile(r'(?<!\S)(?="?--)')


class CommandLine:
    def __init__(self, text: str) -> None:
        self._parts = _BEFORE_A_FLAG.split(text)

    @property
    def text(self) -> str:
        return "".join(self._parts)

    @property
    def settings(self) -> dict[str, Any]:
        return {key: _value(key, words) for key, words in map(_read, self._parts) if key}

    def replace(self, key: str, value: Any) -> None:
        words = " ".join(map(str, value if isinstance(value, list) else [value]))
        self._parts = [
            f"--{key} {words}{part[len(part.rstrip()) :]}" if _read(part)[0] == key else part
            for part in self._parts
        ]

    def remove(self, key: str) -> None:
        if key in self.settings:
            kept = "".join(part for part in self._parts if _read(part)[0] != key)
            self._parts = _BEFORE_A_FLAG.split(kept.strip())

    def quoted(self, key: str) -> list[str]:
        """The items that the GUI quotes for a shell, though it then uses none."""
        return [word for word in self.settings.get(key, ()) if shlex.quote(word) != word]

    def review(self, findings: Findings) -> None:
        for key, words in map(_read, self._parts):
            if key in FLAGS and words:
                findings.error(f"--{key} takes no value. Write it alone, or leave it out.")
        for key in LISTS:
            if odd := self.quoted(key):
                findings.error(
                    f'The GUI puts quotes around {odd[0]} in "Additional parameters", and Kohya '
                    "cannot read that. Write it without brackets or quotes, or in its own field."
                )


def _read(part: str) -> tuple[str | None, list[str]]:
    """The setting that a part gives, if it is one that we know, and its words."""
    flag, *words = part.replace('"', "").split() or [""]
    name, _, attached = flag.removeprefix("--").partition("=")
    # Kohya takes any abbreviation that fits one flag alone.
    fits = [name] if name in KNOWN else [key for key in KNOWN if key.startswith(name)]
    key = fits[0] if flag.startswith("--") and len(fits) == 1 else None
    return key, [attached, *words] if attached else words


def _value(key: str, words: list[str]) -> Any:
    if key in FLAGS or key in LISTS:
        return words if key in LISTS else True
    if key == "text_encoder_lr":
        return [_number(word) for word in words]
    return _number(" ".join(words)) if key in NUMBERS else " ".join(words)


def _number(word: str) -> Any:
    number = spelt_number(word)
    return word if number is None else number
