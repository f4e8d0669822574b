"""Writes a function's source, with each expression computed once and outside any loop it can be."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = re.compile(r"\bv\d+\b")


class Code:
    def __init__(self) -> None:
        self._bodies: list[list[str]] = [[]]  # the function's, then each open loop's
        self._depths: dict[str, int] = {}
        self._names: dict[str, str] = {}

    def let(self, expression: str) -> str:
        """A name for the value of ``expression``."""
        if expression in self._depths:
            return expression
        if expression not in self._names:
            depth = max((self._depths[x] for x in _VARIABLE.findall(expression)), default=0)
            self._names[expression] = self._assign(expression, depth)
        return self._names[expression]

    def accumulator(self, start: str) -> str:
        """A variable that lives outside all open loops."""
        return self._assign(start, 0)

    def do(self, statement: str, when: str | None = None) -> None:
        self._bodies[-1] += [statement] if when is None else [f"if {when}:", f"    {statement}"]

    @contextmanager
    def loop(self, start: str, end: str) -> Iterator[str]:
        """Counts with ``while``, since Triton's interpreter cannot run ``range`` on a tensor."""
        counter = self._assign(start, len(self._bodies) - 1)
        self._depths[counter] += 1
        self._bodies.append([])
        yield counter
        body = [*self._bodies.pop(), f"{counter} += 1"]
        self._bodies[-1] += [f"while {counter} < {end}:", *(f"    {line}" for line in body)]

    def function(self, signature: str) -> str:
        return f"def {signature}:\n" + "".join(f"    {line}\n" for line in self._bodies[0])

    def _assign(self, expression: str, depth: int) -> str:
        name = f"v{len(self._depths)}"
        self._depths[name] = depth
        self._bodies[depth].append(f"{name} = {expression}")
        return name
