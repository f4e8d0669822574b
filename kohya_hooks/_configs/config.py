"""What every format of config offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from stepfuse._optimizer.host import OptionError

from .findings import Findings
from .settings import RATES, Settings

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
TOO_DEEP = f"It is nested more than {MAX_DEPTH} levels deep, which no training config is."
BYTE_ORDER_MARK = "\ufeff"


class Config(ABC):
    """A config's text, which can be edited setting by setting."""

    #: The most that a rate can be set to.
    largest_rate: ClassVar[float] = float("inf")

    def __init__(self, text: str) -> None:
        self.has_byte_order_mark = text.startswith(BYTE_ORDER_MARK)
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._load(text.removeprefix(BYTE_ORDER_MARK))

    @property
    def text(self) -> str:
        """As it stands, with no byte order mark."""
        return self._text

    def _load(self, text: str) -> None:
        try:
            self.settings = self._parse(text)
        except RecursionError:
            raise OptionError(TOO_DEEP) from None
        self._text = text

    def _reload(self, edited: str) -> None:
        """Every edit is read back, so that `settings` is what Kohya will get from `text`."""
        self._load(edited.replace("\r\n", "\n").replace("\n", self._newline))

    @abstractmethod
    def _parse(self, text: str) -> Settings: ...

    @abstractmethod
    def set(self, key: str, value: Any) -> None: ...

    @abstractmethod
    def unset(self, key: str) -> None: ...

    @abstractmethod
    def review(self, findings: Findings) -> None:
        """Report what goes wrong on the way from the file to the trainer."""

    @property
    def misreads_arguments(self) -> bool:
        """Whether optimizer_args must be written anew, though its items are right."""
        return False

    def states_a_rate(self) -> bool:
        return any(key in self.settings for key in RATES)

    def explain(self, message: str) -> str:
        """``message``, which names Kohya's settings, for someone who edits this format."""
        return message


def refuse_deep_nesting(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise OptionError(TOO_DEEP)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            refuse_deep_nesting(item, depth + 1)
