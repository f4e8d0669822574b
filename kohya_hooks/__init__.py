"""stepfuse's optimizers for Kohya's sd-scripts: ``optimizer_type = "kohya_hooks.NAME"``."""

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
