"""stepfuse's optimizers for Kohya's sd-scripts: ``optimizer_type = "kohya_hooks.NAME"``."""

from ._optimizers import (
    NAG,
    Adafactor,
    AdamW,
    AutoScheduleFree,
    DAdaptAdan,
    Kron,
    Lion,
    Prodigy,
    ProdigyPlusScheduleFree,
)

__all__ = [
    "NAG",
    "Adafactor",
    "AdamW",
    "AutoScheduleFree",
    "DAdaptAdan",
    "Kron",
    "Lion",
    "Prodigy",
    "ProdigyPlusScheduleFree",
]
