"""The classes that Kohya names."""

from __future__ import annotations

from typing import Any

import stepfuse

from ._adapter import InKohya
from ._arguments import as_meant
from ._averaging import Averaging


class ProdigyPlusScheduleFree(Averaging):
    """`stepfuse.ProdigyPlusScheduleFree`. Kohya knows by this name to call ``eval()``."""


class AutoScheduleFree(Averaging, stepfuse.Auto):
    """`stepfuse.Auto`, under a name by which Kohya knows to call ``eval()``."""


class Prodigy(InKohya, stepfuse.Prodigy):
    """`stepfuse.Prodigy`."""


class NAG(InKohya, stepfuse.NAG):
    """`stepfuse.NAG`."""


class DAdaptAdan(InKohya, stepfuse.DAdaptAdan):
    """`stepfuse.DAdaptAdan`."""


class Kron(InKohya, stepfuse.Kron):
    """`stepfuse.Kron`."""


class Adafactor(InKohya, stepfuse.Adafactor):
    """`stepfuse.Adafactor` with the defaults of Kohya's, so it takes relative steps."""

    def __init__(self, params: Any, lr: float | None = None, **options: Any) -> None:
        options = {"behaviour": "fairseq", **as_meant(options)}
        by_default = options["behaviour"] == "fairseq"
        if options.get("relative_step", by_default) or options.get("warmup_init"):
            options["relative_step"], lr = True, None
            params = [{**each, "lr": None} if isinstance(each, dict) else each for each in params]
        super().__init__(params, lr=lr, **options)
        # Kohya's "adafactor" scheduler only reports the rate, and refuses any other class.
        scheduler = self._trainer.setting("lr_scheduler")
        if scheduler and (options.get("relative_step") or scheduler.startswith("adafactor")):
            self._trainer.args.lr_scheduler, self._trainer.args.lr_warmup_steps = "constant", 0

    def _report_ignored_rate(self) -> None:
        """Said once, at the start."""
