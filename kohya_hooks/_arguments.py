"""``optimizer_args`` as people type them."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stepfuse._optimizer.host import OptionError

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
_KEY = re.compile(r"(?:^|(?<=[\s,;]))([A-Za-z_]\w*)\s*=")


def as_meant(options: Mapping[str, Any]) -> dict[str, Any]:
    """Mend what gets through Kohya's parser: spaces in keys, trailing commas, the flag's name."""
    meant: dict[str, Any] = {}
    for key, value in options.items():
        key = key.strip().replace("fused_backward_pass", "fused_back_pass")
        if isinstance(value, tuple) and len(value) == 1:
            value = value[0] if key != "betas" or isinstance(value[0], Sequence) else value
        _put(meant, key, value)
    return meant


def rate(value: Any) -> Any:
    """A rate that is quoted in a TOML file arrives as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value  # for the optimizer to refuse by name


def parse(items: Sequence[str] | str | None) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """The options, and each item that Kohya's own parser would fail on, with its mended form."""
    if isinstance(items, str):
        options, _ = parse([items])
        return options, [(repr(items), str([written(*item) for item in options.items()]))]
    if not all(isinstance(item, str) for item in items or ()):
        raise OptionError(f'optimizer_args={items!r} must be a list of "key=value" strings.')
    # A shell or a GUI may have split one argument in two, or left several in one.
    before, *parts = _KEY.split(" ".join(items or ()))
    if before.strip():
        raise OptionError(f"optimizer_args: {before.strip()!r} is not of the form key=value.")
    options, repairs = {}, []
    readable = {item.split("=")[0].strip() for item in items or () if _kohya_reads(item)}
    for key, text in zip(parts[::2], parts[1::2], strict=True):
        _put(options, key, _value(key, text.strip().rstrip(",;")))
        if key not in readable or not _kohya_reads(f"{key}={text}"):
            repairs.append((repr(f"{key}={text.strip()}"), repr(written(key, options[key]))))
    if not repairs:
        repairs = [(repr(item), "part of its neighbour") for item in items or () if "=" not in item]
    return options, repairs


def written(key: str, value: Any) -> str:
    """The form that Kohya reads, with no space for a shell to split at."""
    text = "1e999" if value == float("inf") else repr(value)
    return f"{key}={text.replace(', ', ',')}"


def _put(options: dict[str, Any], key: str, value: Any) -> None:
    if options.setdefault(key, value) != value:
        raise OptionError(f"{key} is given twice, as {options[key]!r} and {value!r}. Keep one.")


def _kohya_reads(item: str) -> bool:
    try:
        _, text = item.split("=")
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return False
    return True


def _value(key: str, text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[A-Za-z_][\w.]*", text):
        return text
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise OptionError(
            f"optimizer_args: cannot read {text!r} as the value of {key}. Write a number, True, "
            "False, None, a word, or a tuple such as (0.9,0.99)."
        ) from None
