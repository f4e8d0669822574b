"""An optimizer's ``defaults``, all that a scheduler asks before it edits the groups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepfuse._errors import OptionError
from stepfuse._torch import scheduler_is_calling

from .algorithm import Algorithm


class Defaults(dict[str, Any]):
    """`OneCycleLR` and `CyclicLR` look for ``betas`` here only if they will cycle the momentum."""

    def __init__(self, values: Mapping[str, Any], algorithm: Algorithm) -> None:
        super().__init__(values)
        self._algorithm = algorithm

    def __contains__(self, key: object) -> bool:
        if key == "betas" and scheduler_is_calling():
            run = self._algorithm.run
            for reason in filter(None, map(self._algorithm.why_momentum_is_fixed, run.groups)):
                raise OptionError(
                    f"This scheduler cycles the momentum, and {run.name} {reason}. "
                    "Give the scheduler cycle_momentum=False."
                )
        return super().__contains__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
