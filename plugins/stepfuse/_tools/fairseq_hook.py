"""Imports stepfuse's ``fairseq_optim`` when, and only when, fairseq is imported.

``stepfuse setup fairseq`` copies this file into site-packages, with a .pth file that runs it at
start-up: fairseq's commands and their workers import fairseq before any plugin could fix it.
So it must stay cheap, and do nothing once stepfuse has been uninstalled.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing typing would slow every start of Python
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class Hook:
    """A finder that stands in for fairseq's loader, once."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "fairseq":
            return None
        from importlib.util import find_spec

        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is None or spec.origin is None or find_spec("fairseq_optim") is None:
            return None
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Python hands the importer whatever is in sys.modules afterwards: the real fairseq.
        sys.meta_path.remove(self)
        del sys.modules["fairseq"]
        __import__("fairseq_optim")
        __import__("fairseq")


def install() -> None:
    if not any(isinstance(finder, Hook) for finder in sys.meta_path):
        sys.meta_path.insert(0, Hook())
