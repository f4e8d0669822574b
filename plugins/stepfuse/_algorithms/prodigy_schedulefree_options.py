"""Prodigy + Schedule-Free's options: their ranges, and how they bear on each other."""

from __future__ import annotations

import logging
import warnings

from stepfuse._errors import OptionError
from stepfuse._optimizer import options
from stepfuse._optimizer.base import Group
from stepfuse._optimizer.options import Check

from .self_tuning import check_d_max

logger = logging.getLogger("stepfuse")

_behaviours = options.one_of("2.0", "1.9")

CHECKS: dict[str, Check] = {
    "lr": options.non_negative,
    "betas": options.fractions(2),
    "beta3": options.optional(options.fraction),
    "weight_decay": options.non_negative,
    "weight_decay_by_lr": options.flag,
    "d0": options.positive,
    "d_max": check_d_max,
    "d_coef": options.positive,
    "d_limiter": options.flag,
    "prodigy_steps": options.integer(0),
    "schedulefree_c": options.non_negative,
    "eps": options.optional(options.positive),
    "split_groups": options.flag,
    "split_groups_mean": options.optional(options.flag),
    "factored": options.flag,
    "factored_fp32": options.flag,
    "use_bias_correction": options.flag,
    "use_stableadamw": options.flag,
    "use_schedulefree": options.flag,
    "use_speed": options.flag,
    "use_cautious": options.flag,
    "use_grams": options.flag,
    "use_adopt": options.flag,
    "use_orthograd": options.flag,
    "use_focus": options.flag,
    "use_muon_pp": options.flag,
    # Config files hand over behaviour=1.9 as a number.
    "behaviour": lambda name, x: _behaviours(name, str(x) if isinstance(x, float) else x),
    "stats_dtype": options.optional(options.dtype),
}


def settle(defaults: Group) -> None:
    """Resolve the constructor's options, turning off the loser of each conflict."""
    legacy = defaults["behaviour"] == "1.9"
    if defaults["split_groups_mean"] is None:
        defaults["split_groups_mean"] = legacy
    if legacy and defaults["beta3"] is None:
        defaults["beta3"] = defaults["betas"][1] ** 0.5

    for applies, winner, loser, on_by_default in (
        (defaults["eps"] is None, "eps=None", "use_stableadamw", True),
        (defaults["use_cautious"], "use_cautious", "use_grams", False),
        (defaults["use_focus"], "use_focus", "factored", True),
        (defaults["use_focus"], "use_focus", "use_muon_pp", False),
    ):
        if applies and defaults[loser]:
            defaults[loser] = False
            notice = f"ProdigyPlusScheduleFree: {winner} turns {loser} off."
            if on_by_default:
                logger.info(notice)
            else:
                warnings.warn(notice, stacklevel=1)
    if defaults["use_speed"] and defaults["weight_decay"] > 0:
        warnings.warn(
            "use_speed takes weight decay for distance travelled, so d may run away. "
            "If it does, lower weight_decay.",
            stacklevel=1,
        )


def check_group(group: Group) -> None:
    beta1, beta2 = group["betas"]
    if group["behaviour"] == "1.9":
        if group["schedulefree_c"] or not group["use_schedulefree"]:
            name = "schedulefree_c" if group["schedulefree_c"] else "use_schedulefree=False"
            raise OptionError(f"{name} needs behaviour='2.0'.")
    elif group["use_muon_pp"]:
        raise OptionError("use_muon_pp needs behaviour='1.9'.")
    if beta1 == 0 and group["use_schedulefree"]:
        raise OptionError(
            "betas[0]=0 leaves Schedule-Free no way to find its average. "
            "Raise it, or set use_schedulefree=False."
        )
    if group["use_bias_correction"] and beta2 <= 0.6:
        raise OptionError(
            f"With betas[1]={beta2} the warm-up of use_bias_correction never ends, and no weight "
            "would move. Raise it above 0.6, or set use_bias_correction=False."
        )
