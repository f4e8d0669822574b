"""Nesterov's accelerated gradient, in fairseq's form."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse._drivers.tasks import Coefficients
from stepfuse._errors import OptionError
from stepfuse._language.trace import Trace
from stepfuse._optimizer import options
from stepfuse._optimizer.algorithm import Totals
from stepfuse._optimizer.base import Group
from stepfuse._optimizer.optimizer import CommonOptions, Optimizer
from stepfuse._state.loading import SavedGroup


class NAG(Optimizer):
    """Nesterov momentum, with the velocity rescaled when the rate changes.

    After Sutskever et al., "On the importance of initialization and momentum in deep learning"
    (2013). With r the rate over the previous step's rate::

        b <- momentum * r * b - lr * g
        p <- p * (1 - lr * weight_decay) + momentum * b - lr * g

    Args:
        params: Tensors, or groups of them.
        lr: The rate. Required, here or in every group.
        momentum: Share of the velocity that is kept.
        weight_decay: Decoupled decay.
        **common: See `Optimizer`.

    Example:
        >>> import torch
        >>> p = torch.ones(2, requires_grad=True)
        >>> optimizer = NAG([p], lr=0.1, momentum=0.5)
        >>> p.sum().backward()
        >>> optimizer.step()
        >>> p.detach()
        tensor([0.8500, 0.8500])
    """

    _algorithm = "NAG"
    _checks = {
        "lr": options.optional(options.non_negative),
        "momentum": options.fraction,
        "weight_decay": options.non_negative,
    }
    _running = _published_keys = ("lr_old",)

    supports_flat_params = True
    supports_memory_efficient_fp16 = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            params, dict(lr=lr, momentum=momentum, weight_decay=weight_decay, **common)
        )

    def _start_group(self, group: Group) -> None:
        if group["lr"] is None:
            raise OptionError("NAG needs a rate: pass lr, or give one in every group.")
        group["lr_old"] = group["lr"]

    def _resume(self, saved: SavedGroup) -> None:
        if not any("step" in state for state in saved.states()):  # fairseq's does not count them
            for state in saved.states():
                state["step"] = 0

    def _coefficients(self, group: Group, phase: None) -> Coefficients:
        lr, lr_old, momentum = group["lr"], group["lr_old"], group["momentum"]
        rescale = lr / lr_old if lr_old > 0 else lr
        return Coefficients(
            {"decays": group["weight_decay"] != 0},
            {
                "lr": lr,
                "pull": momentum / lr if lr else 0.0,  # at a rate of 0 the velocity is 0 too
                "carry": momentum * rescale,
                "keep": 1 - lr * group["weight_decay"],
            },
        )

    @staticmethod
    def _rule(t: Trace, k: Any) -> None:
        b = t.state("momentum_buffer", t.working_dtype)
        b = t.store(b, k.carry * b - k.lr * t.grad)
        kept = k.keep * t.param if k.decays else t.param
        t.store(t.param, kept - k.lr * (t.grad - k.pull * b))

    def _close(self, totals: Totals) -> None:
        for group in self.param_groups:
            group["lr_old"] = float(group["lr"])
