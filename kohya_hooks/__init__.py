"""stepfuse's optimizers for Kohya's sd-scripts: ``optimizer_type = "kohya_hooks.NAME"``."""

from ._optimizers import NAG, Adafactor, DAdaptAdan, Kron, Prodigy, ProdigyPlusScheduleFree

__all__ = ["NAG", "Adafactor", "DAdaptAdan", "Kron", "Prodigy", "ProdigyPlusScheduleFree"]
