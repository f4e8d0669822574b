"""Command-line flags for a config.

fairseq's own generator turns a default-on option off by its own name, cannot set an optional
one to None, and drops a clashing flag without a word.
"""

from __future__ import annotations

import argparse
import dataclasses
import typing
from collections.abc import Callable
from typing import Any, NoReturn


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, config: Any) -> None:
    group = parser.add_argument_group("stepfuse optimizer")
    for field in dataclasses.fields(config):
        if "help" not in field.metadata:
            continue
        names = [flag_name(field.name), *filter(None, [field.metadata["argparse_alias"]])]
        default = getattr(config, field.name)
        kind: Any
        kind, *nullable = typing.get_args(field.type) or [field.type]
        how: dict[str, Any]
        if kind is bool:
            negative = field.name.startswith("no_")
            how = {"action": "store_true" if negative else argparse.BooleanOptionalAction}
        elif isinstance(default, list):
            how = {"type": numbers}
        else:
            parse = numbers if typing.get_origin(kind) is list else kind
            how = {"type": _or_none(parse) if nullable else parse}
        text = f"{field.metadata['help']} (default: %(default)s)"
        group.add_argument(*names, default=default, help=text, **how)
    if not hasattr(config, "behaviour"):  # argparse would not say what to do about it
        hidden: dict[str, Any] = dict.fromkeys(("default", "help"), argparse.SUPPRESS)
        group.add_argument("--behaviour", type=_refuse, **hidden)


def _refuse(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError("this optimizer has no such option: remove it")


def numbers(text: str) -> list[float]:
    """``(0.9, 0.99)``, ``[0.9,0.99]`` or ``0.9,0.99``."""
    return [float(item) for item in text.strip("()[] ").replace(",", " ").split()]


def _or_none(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def value(text: str) -> Any:
        return None if text.lower() in ("none", "null") else kind(text)

    return value
