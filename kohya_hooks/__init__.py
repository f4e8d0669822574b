"""stepfuse's optimizers for Kohya's trainers: ``optimizer_type = "kohya_hooks.NAME"``."""

from typing import TYPE_CHECKING

from ._names import no_such_type
from ._optimizers import (
    NAG,
    Adafactor,
    AdamW,
    AdamW8bit,
    AutoScheduleFree,
    DAdaptAdan,
    Kron,
    Lion,
    Lion8bit,
    Prodigy,
    ProdigyPlusScheduleFree,
)

__all__ = [
    "NAG",
    "Adafactor",
    "AdamW",
    "AdamW8bit",
    "AutoScheduleFree",
    "DAdaptAdan",
    "Kron",
    "Lion",
    "Lion8bit",
    "Prodigy",
    "ProdigyPlusScheduleFree",
]

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        raise AttributeError(no_such_type(name, __all__))
