"""stepfuse's optimizers for Kohya's sd-scripts: ``optimizer_type = "kohya_hooks.NAME"``."""

from ._optimizers import (
    NAG,
    Adafactor,
    AutoScheduleFree,
    DAdaptAdan,
    Kron,
    Prodigy,
    ProdigyPlusScheduleFree,
)

__all__ = [
    "NAG",
    "Adafactor",
    "AutoScheduleFree",
    "DAdaptAdan",
    "Kron",
    "Prodigy",
    "ProdigyPlusScheduleFree",
]
