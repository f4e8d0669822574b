"""An optimizer's ``defaults``, all that a scheduler or a logger asks before it uses the groups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepfuse._errors import OptionError
from stepfuse._torch import scheduler_is_calling

from .algorithm import Algorithm


class Defaults(dict[str, Any]):
    """Whoever finds ``betas`` here goes on to use ``betas[0]`` of every group.

    `OneCycleLR` and `CyclicLR` look only if they will cycle it, and Lightning in order to log it.
    """

    def __init__(self, values: Mapping[str, Any], algorithm: Algorithm) -> None:
        super().__init__(values)
        self._algorithm = algorithm

    def __contains__(self, key: object) -> bool:
        if key != "betas":
            return super().__contains__(key)
        run = self._algorithm.run
        if scheduler_is_calling():
            for reason in filter(None, map(self._algorithm.why_momentum_is_fixed, run.groups)):
                raise OptionError(
                    f"This scheduler cycles the momentum, and {run.name} {reason}. "
                    "Give the scheduler cycle_momentum=False."
                )
        return super().__contains__(key) and all(group["betas"] for group in run.groups)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
