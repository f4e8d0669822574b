"""A rule's passes over a tiled tensor.

Each pass is a *sweep*, with a program for each region, and then a *combine*, with a program for
each tensor, which adds up the regions' partial sums in a fixed order.
"""

from __future__ import annotations

from stepfuse._drivers.passes import Passes
from stepfuse._language.trace import Trace
from stepfuse._language.values import Value, in_order, source_of

from .tiling import tile


class Schedule(Passes):
    def __init__(self, trace: Trace) -> None:
        self.tiling, domains = tile(trace)
        super().__init__(trace, domains, self.tiling.tiled)

    def parts(self, total: Value) -> int:
        """The number of partial sums behind each element of a total."""
        divided = self.is_divided(source_of(total))
        return self.tiling.regions(self.reduced_axes(total)) if divided else 1

    def _is_total(self, reduction: Value) -> bool:
        if super()._is_total(reduction):
            return True
        if self.is_divided(source_of(reduction)):
            return False
        # Shared state is stored a domain at a time, so a reduction of it cannot wait until then.
        stored = (x for store in self.shared_stores for x in store if x is not None)
        return reduction in in_order(stored)
