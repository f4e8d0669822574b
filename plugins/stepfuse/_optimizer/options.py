"""Checks on options: each returns the value in its clean form, or says what is wrong."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from stepfuse._errors import OptionError

Check: TypeAlias = Callable[[str, Any], Any]


def _refuse(name: str, value: Any, expected: str) -> OptionError:
    return OptionError(f"{name}={value!r} is not valid: {name} must be {expected}.")


def number(expected: str, holds: Callable[[float], bool]) -> Check:
    def check(name: str, value: Any) -> float:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (real or (torch.is_tensor(value) and value.numel() == 1)) or not holds(float(value)):
            raise _refuse(name, value, expected)
        return float(value)

    return check


positive = number("a number above 0", lambda x: 0 < x < math.inf)
non_negative = number("a number, 0 or more", lambda x: 0 <= x < math.inf)
fraction = number("a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)


def integer(least: float = -math.inf) -> Check:
    expected = "a whole number" + (f", {least} or more" if least > -math.inf else "")
    whole = number(expected, lambda x: x >= least and x.is_integer())

    def check(name: str, value: Any) -> int:
        whole(name, value)
        return int(value)

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral) or value not in (0, 1):
        raise _refuse(name, value, "True or False")
    return bool(value)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def one_of(*choices: str | None) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            hint = nearest(str(value), [str(choice) for choice in choices])
            expected = "one of " + ", ".join(map(repr, choices))
            raise _refuse(name, value, expected + (f" (did you mean {hint}?)" if hint else ""))
        return value

    return check


def fractions(*lengths: int) -> Check:
    def check(name: str, value: Any) -> tuple[float, ...]:
        if isinstance(value, str) or not isinstance(value, Sequence) or len(value) not in lengths:
            raise _refuse(name, value, f"a tuple of {' or '.join(map(str, lengths))} numbers")
        return tuple(fraction(f"{name}[{at}]", item) for at, item in enumerate(value))

    return check


def dtype(name: str, value: Any) -> torch.dtype:
    """A dtype, or its name, since config files cannot hold the object."""
    for candidate in (torch.float32, torch.bfloat16, torch.float64):
        if value in (candidate, str(candidate), str(candidate).removeprefix("torch.")):
            return candidate
    raise _refuse(name, value, "float32, bfloat16 or float64 (float16 state underflows)")


def nearest(word: str, names: Collection[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word.strip().lower(), names, n=1, cutoff=cutoff)
    return matches[0] if matches else None


# Spellings that no measure of similarity would find.
_SYNONYMS = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "epsilon": "eps",
    "fused_backward_pass": "fused_back_pass",
}

_ELSEWHERE = {
    "torch.optim": ("amsgrad", "dampening", "maximize", "nesterov"),
}


def objection(
    key: str,
    optimizer: str,
    valid: Collection[str],
    others: Mapping[str, Collection[str]],
    in_group: bool,
) -> str | None:
    """What is wrong with ``key``, which is not in ``valid``.

    Hosts keep keys of their own in groups, so there only near-misses and the options of
    ``others`` are refused.
    """
    owners = [owner for owner, names in {**others, **_ELSEWHERE}.items() if key in names]
    hint = _SYNONYMS.get(key)
    if hint not in valid:
        hint = nearest(key, valid, cutoff=0.8) or _slip_of(key, valid)
    if in_group and not owners and not hint:
        return None
    hint = hint or nearest(key, valid)
    message = f"{optimizer} has no option {key!r}."
    if owners:
        message += f" It belongs to {' and '.join(owners)}: remove it."
    if hint:
        message += f" Did you mean {hint!r}?"
    elif not owners:
        message += f" Its options are {', '.join(sorted(valid))}."
    return message


def _slip_of(key: str, names: Collection[str]) -> str | None:
    """A name with the same letters, in another order or case: short names defeat `nearest`."""
    letters = sorted(key.strip().lower().replace("_", ""))
    return next((name for name in names if sorted(name.replace("_", "")) == letters), None)
