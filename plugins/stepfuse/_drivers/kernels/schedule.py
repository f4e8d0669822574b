"""A rule's passes over a tiled tensor.

Each pass is a *sweep*, with a program for each region, and then a *settle*, with a program for
each tensor, which adds up the regions' partial sums in a fixed order.
"""

from __future__ import annotations

from stepfuse._drivers.passes import Passes, source_of
from stepfuse._language.trace import Trace
from stepfuse._language.values import Value

from .tiling import tile


class Schedule(Passes):
    def __init__(self, trace: Trace) -> None:
        self.tiling, domains = tile(trace)
        super().__init__(trace, domains, self.tiling.tiled)

    def parts(self, total: Value) -> int:
        """The number of partial sums behind each element of a total."""
        divided = self.is_divided(source_of(total))
        return self.tiling.regions(self.reduced_axes(total)) if divided else 1
