"""What an algorithm tells the engine."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar, TypeAlias

from torch import Tensor

from stepfuse._drivers.tasks import Coefficients
from stepfuse._language.scalars import Scalar
from stepfuse._language.trace import Trace
from stepfuse._state.blocks import Slot
from stepfuse._state.loading import SavedGroup, Shapes

from . import distributed_checkpoint as checkpoints
from .base import CheckedOptimizer, Group
from .declared import Declared
from .health import Finding, Monitor
from .readings import Reading

# Each group's total of each sum that the rule adds to.
Totals: TypeAlias = Mapping[str, list[Scalar]]


class Algorithm(CheckedOptimizer):
    """An algorithm supplies `_coefficients` and `_rule`, and any methods that do nothing here."""

    #: The sums that the rule may add to.
    _sum_names: ClassVar[tuple[str, ...]] = ()
    #: Flags that let the rule do without some of its state.
    _thrifty: ClassVar[tuple[str, ...]] = ()
    #: The values of a group whose product is the rate applied.
    _rate_factors: ClassVar[tuple[str, ...]] = ("lr",)

    def _meet(self, params: list[Tensor]) -> None:
        """Look at tensors before their first step. Only here may the host read the device."""

    def _phase(self, group: Group, slot: Slot, state: dict[str, Any]) -> Hashable:
        """Whatever sets this tensor's coefficients apart from others' in its group."""
        return None

    def _coefficients(self, group: Group, phase: Any) -> Coefficients:
        """The rule's flags and numbers for this step. Must change nothing."""
        raise NotImplementedError

    @staticmethod
    def _rule(t: Trace, k: Any) -> None:
        """The update of one tensor, given the coefficients ``k``."""
        raise NotImplementedError

    def _close(self, totals: Totals) -> None:
        """Advance the groups' running values, once every tensor has been updated.

        Any `Scalar` that this leaves in a group is then evaluated to a 0-d tensor.
        """

    def _make_uniform(self, state: dict[str, Any]) -> None:
        """Give a tensor's saved state the entries that it would have in any mode."""

    def _diagnose(self, readings: list[Reading], monitor: Monitor) -> Iterator[Finding]:
        """What the last hundred steps show to be wrong with the step size."""
        return iter(())

    def _check_ready(self) -> None:
        """Raise if no tensor may be updated now."""

    def train(self) -> None:
        """Put the training weights in the parameters. Matters only with Schedule-Free."""

    def eval(self) -> None:
        """Put the weights to evaluate or save in the parameters. As `train`."""

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if checkpoints.is_asking():
            checkpoints.make_uniform(self, saved)
        return saved

    def _lay_out(self, saved: SavedGroup) -> None:
        checkpoints.fit(self, saved)

    def _state_shapes(self, saved: SavedGroup) -> list[Shapes]:
        return [*map(Declared(self, saved.values).shapes, saved.entries)]
