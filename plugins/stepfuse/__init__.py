"""PyTorch optimizers on one batched core, with updates inside backward.

The names below are the whole public interface.
"""

from ._algorithms.adafactor import Adafactor
from ._algorithms.adamw import AdamW
from ._algorithms.adan import DAdaptAdan
from ._algorithms.auto import Auto
from ._algorithms.kron import Kron
from ._algorithms.lion import Lion
from ._algorithms.nag import NAG
from ._algorithms.prodigy import Prodigy
from ._algorithms.prodigy_schedulefree import ProdigyPlusScheduleFree
from ._optimizer.declaration import introduce as _introduce

__all__ = [
    "NAG",
    "Adafactor",
    "AdamW",
    "Auto",
    "DAdaptAdan",
    "Kron",
    "Lion",
    "Prodigy",
    "ProdigyPlusScheduleFree",
]
__version__ = "0.1.0"

_introduce([globals()[name] for name in __all__])
