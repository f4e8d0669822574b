"""All that an algorithm tells the optimizer. Its options are in its public class's signature."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from stepfuse._drivers.tasks import Coefficients
from stepfuse._language.scalars import Scalar
from stepfuse._language.trace import SKIPPED, Trace
from stepfuse._state.blocks import Slot
from stepfuse._state.loading import SavedGroup

from .cohorts import Cohort, Memory
from .part import Average, Part
from .run import Group, Run
from .tensor_options import as_number

#: Each group's total of each sum that the rule adds to.
Totals: TypeAlias = Mapping[str, list[Scalar]]


class Published(NamedTuple):
    """Whether the published optimizer ``wrote`` a saved group, and how to edit it into ours."""

    wrote: Callable[[SavedGroup], bool]
    adopt: Callable[[list[SavedGroup]], None]


class Algorithm:
    """Only `coefficients` and `rule` are required."""

    #: The parts that it is built with, such as an average.
    uses: ClassVar[tuple[Callable[[Run], Part], ...]] = ()
    #: The sums that the rule may add to.
    sums: ClassVar[tuple[str, ...]] = ()
    #: A group's running values, without which a checkpoint is refused.
    running: ClassVar[tuple[str, ...]] = ()
    #: If `phase` only reads some entries of the state, naming them saves a call for each tensor.
    phase_reads: ClassVar[tuple[str, ...]] = ()
    #: Flags under which the rule does without some of its state.
    state_saving_flags: ClassVar[tuple[str, ...]] = ()
    #: Whether the rule may need whole tensors on a later step, even if the first does not.
    has_occasional_calls: ClassVar[bool] = False
    published: ClassVar[Published | None] = None

    def __init__(self, run: Run) -> None:
        self.run, self.parts = run, [make(run) for make in self.uses]
        self.memory = Memory()

    def cohort(self, places: Sequence[int]) -> Cohort:
        """Some groups as one. `coefficients` and `close` are given these in place of groups."""
        return Cohort(self.run.groups, places, (SKIPPED, *self.running), self.memory)

    def in_numbers(self, group: Mapping[str, Any]) -> Group:
        """Return a copy of a group in which options that were given as tensors are numbers."""
        options = self.run.defaults.keys()
        return {key: as_number(x) if key in options else x for key, x in group.items()}

    def start(self, group: Group) -> None:
        """Check a new group's options against each other, and start its running values."""

    def rate(self, group: Group) -> Any:
        """The open step's rate, for a log: a number, or a new tensor."""
        factors = (group[key] for part in self.parts for key in part.rate_factors)
        return math.prod(factors, start=1.0) * as_number(group["lr"])

    def why_momentum_is_fixed(self, group: Group) -> str | None:
        """If no scheduler may change ``betas[0]``: the rest of a sentence about the optimizer."""
        if any(isinstance(part, Average) and part.applies_to(group) for part in self.parts):
            return "needs one betas[0] throughout, to find its average"
        return None

    def phase(self, group: Group, slot: Slot, state: dict[str, Any]) -> Hashable:
        """Whatever sets this tensor's coefficients apart in its group, such as its step count."""
        return None

    def coefficients(self, group: Group, phase: Any) -> Coefficients:
        """The rule's flags and numbers for this step. It must change nothing."""
        raise NotImplementedError

    @staticmethod
    def rule(t: Trace, c: Any) -> None:
        """Declare the state of one tensor ``t``, and update it, given the coefficients ``c``."""
        raise NotImplementedError

    def close(self, groups: Sequence[Group], totals: Totals) -> None:
        """Advance the running values of ``groups``. A `Scalar` left in one becomes a 0-d tensor.

        It may be cut short and run again on smaller cohorts. ``run.groups`` changes afterwards.
        """
