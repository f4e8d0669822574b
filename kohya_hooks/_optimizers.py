"""The classes that Kohya names."""

from __future__ import annotations

import logging
from typing import Any

from torch import Tensor

import stepfuse
from stepfuse._engine.optimizer import Optimizer

from . import _trainer

logger = logging.getLogger("stepfuse")


class InKohya(Optimizer):
    """Makes the gradient hooks follow accelerate, and step aside where they would be wrong."""

    _max_grad_norm = 0.0

    def __init__(self, params: Any, *args: Any, **options: Any) -> None:
        self._max_grad_norm = getattr(_trainer.find_args(), "max_grad_norm", 0.0)
        super().__init__(params, *args, **_as_meant(options))

    def _on_gradient(self, param: Tensor) -> None:
        if _trainer.is_accumulating():
            return
        if not self._taken and (obstacle := _trainer.obstacle_to_fusing(self._max_grad_norm)):
            logger.warning("fused_back_pass is off, and steps are ordinary ones: %s.", obstacle)
            self.remove_hooks()
            return
        super()._on_gradient(param)


def _as_meant(options: dict[str, Any]) -> dict[str, Any]:
    """Kohya keeps the space in ``a = 1``, and reads ``a=1,`` as a tuple."""
    meant = {}
    for key, value in options.items():
        stray_comma = isinstance(value, tuple) and len(value) == 1 and key.strip() != "betas"
        meant[key.strip()] = value[0] if stray_comma else value
    return meant


class ProdigyPlusScheduleFree(InKohya, stepfuse.ProdigyPlusScheduleFree):
    """`stepfuse.ProdigyPlusScheduleFree`. Kohya knows by this name to call ``eval()``."""


class NAG(InKohya, stepfuse.NAG):
    """`stepfuse.NAG`."""


class DAdaptAdan(InKohya, stepfuse.DAdaptAdan):
    """`stepfuse.DAdaptAdan`."""


class Kron(InKohya, stepfuse.Kron):
    """`stepfuse.Kron`."""


class Adafactor(InKohya, stepfuse.Adafactor):
    """`stepfuse.Adafactor` with the defaults of Kohya's, so it takes relative steps."""

    def __init__(self, params: Any, lr: float | None = None, **options: Any) -> None:
        options = {"behaviour": "fairseq", **_as_meant(options)}
        params = list(params)
        by_default = options["behaviour"] == "fairseq"
        if options.get("relative_step", by_default) or options.get("warmup_init"):
            options["relative_step"], lr = True, None
            params = [{**each, "lr": None} if isinstance(each, dict) else each for each in params]
        super().__init__(params, lr, **options)
