"""The dataclass of each optimizer: its flags on the command line, and its keys under Hydra."""

# fairseq reads these annotations at run time, and knows only typing's spellings.
# ruff: noqa: UP006, UP035, UP045

from dataclasses import dataclass, field
from typing import Any, List, Optional

from fairseq.dataclass import FairseqDataclass
from omegaconf import II


def _option(default: Any, text: str, alias: Optional[str] = None) -> Any:
    metadata = {"help": text, "argparse_alias": alias}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class CommonConfig(FairseqDataclass):
    lr: List[float] = II("optimization.lr")
    seed: int = II("common.seed")
    weight_decay: float = _option(0.0, "decoupled weight decay", "--wd")
    decay_biases_and_norms: bool = _option(True, "also decay tensors with fewer than two axes")
    stochastic_rounding: bool = _option(True, "round bfloat16 weights stochastically")
    skip_nonfinite: bool = _option(True, "skip a tensor whose gradient is NaN or infinite")
    backend: str = _option("auto", "what runs the step: auto, torch or triton")


@dataclass
class AutoConfig(CommonConfig):
    betas: List[float] = _option([0.6, 0.99], "interpolation, and the whitening's memory")
    d0: float = _option(1e-6, "first value of the step size d")
    d_max: Optional[float] = _option(None, "a ceiling on d, which a resumed run takes too")


@dataclass
class ProdigyScheduleFreeConfig(CommonConfig):
    betas: List[float] = _option([0.9, 0.99], "interpolation, and the second moment's memory")
    beta3: Optional[float] = _option(None, "memory of d's statistics; none is sqrt(betas[1])")
    weight_decay_by_lr: bool = _option(True, "multiply the decay by the step size")
    d0: float = _option(1e-6, "first value of the step size d")
    d_max: Optional[float] = _option(None, "a ceiling on d, which a resumed run takes too")
    d_coef: float = _option(1.0, "multiplies the estimate of d")
    d_limiter: bool = _option(True, "let d grow by at most 2^0.25 an update")
    prodigy_steps: int = _option(0, "if positive, freeze d from this update on")
    schedulefree_c: float = _option(0.0, "if positive, rescales the averaging weight")
    eps: Optional[float] = _option(1e-8, "added to the denominator; none selects atan2")
    split_groups: bool = _option(False, "give undecayed biases and norms a d of their own")
    split_groups_mean: Optional[bool] = _option(None, "step with the harmonic mean of the two d")
    factored: bool = _option(True, "factor the second moment of large tensors")
    factored_fp32: bool = _option(True, "keep those factors in float32")
    use_bias_correction: bool = _option(False, "warm up as RAdam does")
    use_stableadamw: bool = _option(True, "shrink updates whose rms exceeds 1")
    use_schedulefree: bool = _option(True, "average the weights, instead of Adam's momentum")
    use_speed: bool = _option(False, "estimate d with SPEED")
    use_cautious: bool = _option(False, "drop movement that opposes the update")
    use_grams: bool = _option(False, "give the movement the update's sign")
    use_adopt: bool = _option(False, "normalise by the previous second moment")
    use_orthograd: bool = _option(False, "step across the weights")
    use_focus: bool = _option(False, "sign updates, drawn to the weights' average")
    use_muon_pp: bool = _option(False, "orthogonalise the updates of matrices (behaviour 1.9)")
    behaviour: str = _option("2.0", "follow prodigy-plus-schedule-free 2.0 or 1.9")
    stats_dtype: Optional[str] = _option(None, "precision of d's statistics; none is bfloat16")


@dataclass
class ProdigyConfig(CommonConfig):
    betas: List[float] = _option([0.9, 0.999], "memory of the gradient and of the second moment")
    beta3: Optional[float] = _option(None, "memory of d's statistics; none is sqrt(betas[1])")
    eps: float = _option(1e-8, "added to the denominator")
    decouple: bool = _option(True, "decay as AdamW does, instead of through the gradient")
    use_bias_correction: bool = _option(False, "apply Adam's bias correction")
    safeguard_warmup: bool = _option(False, "keep a warm-up from inflating d")
    d0: float = _option(1e-6, "first value of the step size d")
    d_max: Optional[float] = _option(None, "a ceiling on d, which a resumed run takes too")
    d_coef: float = _option(1.0, "multiplies the estimate of d")
    growth_rate: float = _option(float("inf"), "most that d may be multiplied by in one update")
    slice_p: int = _option(1, "estimate d from every so-manyth element, to save memory")


@dataclass
class NAGConfig(CommonConfig):
    momentum: float = _option(0.99, "share of the velocity that is kept")


@dataclass
class AdafactorConfig(CommonConfig):
    adafactor_eps: List[float] = _option(
        [1e-30, 1e-3], "added to the squared gradient, and the floor for a parameter's scale"
    )
    clip_threshold: float = _option(1.0, "cap on the update's rms")
    decay_rate: float = _option(-0.8, "the second moment mixes in a share update^decay_rate")
    beta1: Optional[float] = _option(None, "momentum")
    scale_parameter: bool = _option(False, "multiply the rate by the parameter's rms")
    relative_step: bool = _option(False, "use min(0.01, 1/sqrt(update)) in place of --lr")
    warmup_init: bool = _option(False, "grow the relative step size from 1e-6")
    min_dim_size_to_factor: int = _option(16, "only longer axes are factored (behaviour timm)")
    caution: bool = _option(False, "drop momentum that opposes the gradient")
    behaviour: str = _option("fairseq", "follow the Adafactor of fairseq or timm")


@dataclass
class DAdaptAdanConfig(CommonConfig):
    weight_decay: float = _option(0.02, "decoupled weight decay", "--wd")
    betas: List[float] = _option(
        [0.98, 0.92, 0.99], "memory of the gradient, its change and the second moment"
    )
    eps: float = _option(1e-8, "added to the denominator")
    no_prox: bool = _option(False, "decay as AdamW does, instead of by a proximal step")
    log_every: int = _option(0, "if positive, log the terms of d this often")
    d0: float = _option(1e-6, "first value of the step size d")
    d_max: Optional[float] = _option(None, "a ceiling on d, which a resumed run takes too")
    growth_rate: float = _option(float("inf"), "most that d may be multiplied by in one update")


@dataclass
class KronConfig(CommonConfig):
    momentum: float = _option(0.9, "memory of the gradient")
    preconditioner_update_probability: Optional[float] = _option(
        None, "share of updates that fit the factors; none falls from 1 to 0.03"
    )
    max_size_triangular: int = _option(2048, "longer axes get a diagonal factor")
    min_ndim_triangular: int = _option(2, "tensors with fewer axes get diagonal factors")
    memory_save_mode: Optional[str] = _option(None, "one_diag, smart_one_diag or all_diag")
    momentum_into_precond_update: bool = _option(True, "fit to the momentum, not the gradient")
    precond_lr: float = _option(0.1, "rate for the factors")
    precond_init_scale: float = _option(1.0, "first value of the factors' product")
    mu_dtype: Optional[str] = _option(None, "storage of the momentum; none is the parameter's")
    precond_dtype: Optional[str] = _option(None, "storage of the factors; none is the parameter's")
    decoupled_decay: bool = _option(False, "needed by corrected_weight_decay")
    corrected_weight_decay: bool = _option(False, "also multiply the decay by the rate over --lr")
    flatten: bool = _option(False, "treat a range of axes as one")
    flatten_start_dim: int = _option(2, "first axis of that range")
    flatten_end_dim: int = _option(-1, "last axis of that range")
    stochastic_weight_decay: bool = _option(False, "multiply each decay by a draw from [0, 2)")
    deterministic: bool = _option(False, "no effect: draws always follow --seed")
