"""Groups that differ only in their numbers, shown to an algorithm as one group.

Layer-wise rates make a group for each tensor, and an algorithm's code is too slow to run for each.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepfuse._devices import double_dtype, upload
from stepfuse._language import scalars
from stepfuse._language.columns import Column, Diverges
from stepfuse._language.scalars import Evaluator, Scalar

T = TypeVar("T")
_MOST_COHORTS = 16
_Group = dict[str, Any]


class Vectors:
    """Knows which 0-d tensors are the elements of a vector, so that they need not be stacked."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Sequence[Tensor], Tensor]] = {}

    def split(self, vector: Tensor) -> Sequence[Tensor]:
        elements = vector.unbind()
        self._known[id(elements[0])] = (elements, vector)
        return elements

    def joined(self, values: Sequence[Any]) -> Tensor:
        elements, vector = self._known.get(id(values[0]), ((), None))
        if vector is not None and len(elements) == len(values) and all(map(is_, elements, values)):
            return vector
        device = next(x.device for x in values if isinstance(x, Tensor))
        dtype = double_dtype(device)
        # A group that has just been added still has floats.
        return torch.stack(
            [
                x.to(device, dtype) if isinstance(x, Tensor) else upload([x], dtype, device)[0]
                for x in values
            ]
        )


class Cohort(dict[str, Any]):
    """The groups at ``places``, read as one. What is written to it waits for `write_back`.

    Where they differ, a float is a `Column` and a ``running`` value may be a vector. Any other
    difference `Diverges`.
    """

    def __init__(
        self, groups: list[_Group], places: Sequence[int], running: Collection[str], known: Vectors
    ) -> None:
        self.places, self._running, self._known = places, running, known
        self._groups = [*map(groups.__getitem__, places)]
        self._read: _Group = {}

    def __missing__(self, key: str) -> Any:
        if key not in self._read:
            self._read[key] = self._merged(key, [*map(itemgetter(key), self._groups)])
        return self._read[key]

    def write_back(self, device: torch.device, evaluator: Evaluator, written: Vectors) -> None:
        """A `Scalar` becomes a 0-d tensor in each group."""
        values = dict(self)
        if formulas := {key: x for key, x in self.items() if isinstance(x, Scalar)}:
            matrix = scalars.evaluate([*formulas.values()], device, evaluator)
            vectors = matrix.unbind(1) if len(matrix) > 1 else ()
            for at, first in enumerate(matrix[0].unbind()):
                key, formula = [*formulas.items()][at]
                shared = formula.lanes == 1
                formula.become(first if shared else vectors[at])
                values[key] = (
                    first if shared else Column([*written.split(vectors[at])], self.places)
                )
        for key, value in values.items():
            each = value.numbers if isinstance(value, Column) else repeat(value)
            for group, own in zip(self._groups, each, strict=False):
                group[key] = own

    def _merged(self, key: str, values: Sequence[Any]) -> Any:
        first = values[0]
        if all(map(is_, values, repeat(first))):
            return first
        if key == "params":
            return [*chain.from_iterable(values)]
        kinds = set(map(type, values))
        if Tensor in kinds and key in self._running:
            return self._known.joined(values)
        if kinds <= {tuple, list} and len(set(map(len, values))) == 1:
            return tuple(self._merged(key, each) for each in zip(*values, strict=True))
        if kinds <= {float, int, bool, str} and values.count(first) == len(values):
            return first
        if kinds <= {float, int} and float in kinds:
            return Column([*values], self.places)
        ways: Iterator[Any] = (x if isinstance(x, int | str) else _kind(x) for x in values)
        divergence = Diverges(self.places, ways)
        raise divergence if len(divergence.parts) > 1 else Diverges(self.places, self.places)


def _kind(value: Any) -> Any:
    """Floats may stay together, and so may sequences of one length."""
    if isinstance(value, tuple | list):
        return (tuple, len(value))
    return float if type(value) is float else (object, id(value))


def each_apart(
    make: Callable[[Sequence[int]], Cohort], places: Sequence[int], work: Callable[[Cohort], T]
) -> Iterator[tuple[Cohort, T]]:
    """Do ``work`` on the fewest cohorts that it can be done on."""
    waiting = [places]
    while waiting:
        cohort = make(waiting.pop())
        try:
            yield cohort, work(cohort)
        except Diverges as divergence:
            waiting += divergence.parts


def all_together(
    make: Callable[[Sequence[int]], Cohort], count: int, work: Callable[[list[Cohort]], None]
) -> list[Cohort]:
    """Do ``work`` on cohorts that have all ``count`` groups between them, in order."""
    parts: list[Sequence[int]] = [range(count)]
    while True:
        cohorts = [*map(make, parts)]
        try:
            work(cohorts)
        except Diverges as divergence:
            # Each attempt takes all the cohorts, so a few attempts must be enough.
            others = [part for part in parts if part is not divergence.groups]
            parts = sorted(others + divergence.parts, key=itemgetter(0))
            if len(parts) > _MOST_COHORTS:
                parts = [[place] for place in range(count)]
        else:
            return cohorts
