"""Turns the saved state of each published release into ours, by editing a copy.

An option that a release lacks comes from our constructor, unless it is set here.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse._state.loading import SavedGroup

from .kron_factors import Layout

_SPEED = {"exp_avg_x0_dot": 0.0, "max_x0_minus_l1_norm": 1e-8, "max_x0_minus_l2_norm": 1e-8}


def prodigy_schedulefree(groups: list[SavedGroup], mean: bool | None) -> None:
    """prodigy-plus-schedule-free. ``mean`` is the user's split_groups_mean, which 1.9 omits."""
    first = groups[0].values
    version = tuple(first.get("optimiser_version", (1, 9)))[:2]
    if version not in ((1, 9), (2, 0)) or (version == (1, 9) and "use_focus" not in first):
        raise ValueError(
            "This state was saved by a prodigy-plus-schedule-free other than 1.9.x and 2.0.x, "
            "with other maths. Finish the run with that release, or load the weights alone."
        )
    legacy = version == (1, 9)
    if len(groups) == 1:  # the releases call a lone group unsplit
        split = groups[0].own["split_groups"]
    else:
        split = "running_d_numerator" in groups[1].values
    for group in groups:
        values = group.values
        values.update(behaviour="1.9" if legacy else "2.0", split_groups=split)
        values.setdefault("weight_sum", 0.0)
        values.setdefault("schedulefree_c", 0.0)
        values.setdefault("use_muon_pp", False)
        if legacy:
            values.update(use_schedulefree=True, max_d_numerator=0.0)
            values["split_groups_mean"] = mean is not False
            # 1.9 leaves d_prev stale in later unsplit groups, and once d is frozen.
            frozen = 0 < values["prodigy_steps"] < values["k"]
            values["d_prev"] = values["d"] if frozen else (values if split else first)["d_prev"]
        if not values["use_schedulefree"]:
            values["train_mode"] = True
        _drop(values, "running_d_numerator", "running_d_denom", "running_weight_sum", "shared_d")
        _drop(values, "optimiser_version", "prev_d_numerator", "fused_back_pass")
        for state in group.states():
            _prodigy_schedulefree_tensor(state, values)


def _prodigy_schedulefree_tensor(state: dict[str, Any], values: dict[str, Any]) -> None:
    _drop(state, "muon", "exp_avg_sq_metadata")
    _adopt_start(state)
    state["step"] = values["k"] - 1
    if isinstance(state.get("exp_avg_sq"), list):
        state["exp_avg_sq_row"], state["exp_avg_sq_col"], *_ = state.pop("exp_avg_sq")
    scalars = {}
    if values["use_adopt"] or values["use_speed"]:
        scalars["gradients_used"] = min(state["step"], 2)
    if values["use_speed"] and values["behaviour"] == "2.0":
        scalars |= {key: state.get(key, start) for key, start in _SPEED.items()}
    state.update({key: torch.tensor(float(x), dtype=torch.float32) for key, x in scalars.items()})
    state["y"] = None  # the training weights were not kept


def prodigyopt(groups: list[SavedGroup]) -> None:
    _follow_first(groups, "betas", "beta3", "decouple", "use_bias_correction")
    _follow_first(groups, "d_coef", "growth_rate")
    for group in groups:
        values = group.values
        # Its d_max is the largest estimate so far, not a ceiling.
        values.update(d_peak=values.pop("d_max"), fsdp_in_use=False)
        values.setdefault("slice_p", 1)
        _drop(values, "d_hat", "d_denom")
        for state in group.states():
            _adopt_start(state)


def dadaptation(groups: list[SavedGroup]) -> None:
    _follow_first(groups, "betas", "no_prox", "growth_rate", "log_every")
    if len({group.values["lr"] for group in groups}) > 1:
        warnings.warn(
            "dadaptation trained every group at the first group's rate, and from here on each "
            "gets its own. To carry on as before, give them all the first one's.",
            stacklevel=1,
        )
    states = [state for group in groups for state in group.states()]
    exchanged = _moments_are_exchanged(states)
    for group in groups:
        group.values["idle"] = 0.0
    for state in states:
        state["seen_at"] = torch.tensor(float(groups[0].values["k"] if state.get("step") else 0))
        if exchanged:
            state.update(exp_avg_sq=state["exp_avg_diff"], exp_avg_diff=state["exp_avg_sq"])


def _moments_are_exchanged(states: list[dict[str, Any]]) -> bool:
    """Release 2.0 has the second moment and the gradient's change under each other's names."""
    names = ("exp_avg_sq", "exp_avg_diff")
    if not all(name in state for state in states for name in names):
        return False  # refused later, by name
    # Only the change can be negative. Where it is not, as after one step, it is the smaller.
    square, change = (
        (
            not any(bool((state[name] < 0).any()) for state in states),
            sum(float(state[name].float().sum()) for state in states),
        )
        for name in names
    )
    return change > square


def adafactor(groups: list[SavedGroup]) -> None:
    """timm, fairseq or Transformers. Only timm has a single number as eps."""
    for group in groups:
        values = group.values
        values["behaviour"] = "fairseq" if isinstance(values.get("eps"), Sequence) else "timm"
        values.update(betas=None, k=1 + max((x.get("step", 0) for x in group.states()), default=0))
        values.setdefault("caution", False)
        values.setdefault("min_dim_size_to_factor", 16)
        for state in group.states():
            _drop(state, "RMS")


def kron(groups: list[SavedGroup]) -> None:
    """timm. Its random stream is left behind, as draws here follow ``seed``."""
    for group in groups:
        values = group.values
        values.setdefault("corrected_weight_decay", False)
        for key in ("mu_dtype", "precond_dtype"):
            if values.get(key) == torch.float16:
                values[key] = torch.float32
        layout = Layout.of({**group.own, **values})
        for param, _, state in group.entries:
            if "Q" not in state:
                continue  # refused later, by name
            state["Q"] = [torch.atleast_1d(q) for q in state["Q"]]
            # timm settles a tie for the longest axis differently from one processor to the next.
            saved, shape = [tuple(q.shape) for q in state["Q"]], tuple(param.shape)
            if layout.mode == "one_diag" and layout.factor_shapes(shape) != saved:
                for axis in range(len(saved)):
                    if layout._replace(longest=axis).factor_shapes(shape) == saved:
                        state["longest_axis"] = axis


def _adopt_start(state: dict[str, Any]) -> None:
    """The releases keep a lone 0 as the start of a tensor that began at zero."""
    start = state.get("p0")
    state["zero_start"] = isinstance(start, Tensor) and start.ndim == 0 and not start.any()
    if state["zero_start"]:
        del state["p0"]


def _follow_first(groups: list[SavedGroup], *keys: str) -> None:
    """For options that a release reads from its first group alone."""
    first = groups[0].values
    for group in groups[1:]:
        group.values.update({key: first[key] for key in keys if key in first})


def _drop(values: dict[str, Any], *keys: str) -> None:
    for key in keys:
        values.pop(key, None)
