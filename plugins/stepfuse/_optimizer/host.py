"""The host interface: all that a trainer's adapter may use, besides the public classes."""

from stepfuse._devices import chunks
from stepfuse._errors import OptionError
from stepfuse._state.checkpoint import STEPPED
from stepfuse._torch import Caller, callers, calling_object, copy_each, keeping_version

from .declaration import Declaration
from .hosting import Controls, Host
from .optimizer import Optimizer
from .options import Option, Scope
from .readings import ADAM_SIZED, PERIOD
from .spelling import nearest

__all__ = [
    "ADAM_SIZED",
    "PERIOD",
    "STEPPED",
    "Caller",
    "Controls",
    "Declaration",
    "Host",
    "Optimizer",
    "Option",
    "OptionError",
    "Scope",
    "callers",
    "calling_object",
    "chunks",
    "copy_each",
    "keeping_version",
    "nearest",
]
