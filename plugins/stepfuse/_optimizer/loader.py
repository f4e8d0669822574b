"""Takes saved state, ours or a published optimizer's, through every check and conversion."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepfuse._state import loading, migrations
from stepfuse._state.loading import SavedGroup

from . import distributed_checkpoint
from .algorithm import Algorithm
from .declaration import Declaration
from .declared import Declared
from .run import Group


class Loader:
    def __init__(
        self, declaration: Declaration, algorithm: Algorithm, asked: Mapping[str, Any]
    ) -> None:
        self._declaration, self._algorithm, self._asked = declaration, algorithm, asked

    def fitted(self, state_dict: dict[str, Any], own: list[Group]) -> list[SavedGroup]:
        """Saved state in today's form, once it is known to fit ``own``. Changes nothing else."""
        declaration, algorithm = self._declaration, self._algorithm
        groups = loading.paired(state_dict, own, self._asked)
        if algorithm.published and all(_takes_over(declaration, group) for group in groups):
            try:
                algorithm.published.adopt(groups)
            except KeyError as error:
                raise ValueError(
                    f"This state is missing its {error}. Use an intact checkpoint."
                ) from None
            for group in groups:
                group.values["algorithm"] = declaration.name
        checks = {name: option.check for name, option in declaration.options.items()}
        for group in groups:
            heirs = (other.name for other in declaration.family if _takes_over(other, group))
            loading.check_writer(group, next(heirs, None))
            migrations.upgrade(group)
            loading.complete(group, algorithm.running, checks)
            for part in algorithm.parts:
                part.resume(group)
            declared = Declared(algorithm, group.values)
            distributed_checkpoint.fit(declared, group)
            for entry in group.entries:
                loading.check_entry(entry, declared.shapes(entry))
        return groups


def _takes_over(declaration: Declaration, saved: SavedGroup) -> bool:
    published = declaration.algorithm.published
    return published is not None and not saved.has("algorithm") and published.wrote(saved)
