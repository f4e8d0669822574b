"""The names that ``--optimizer`` takes."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from fairseq.optim import register_optimizer
from torch import Tensor

import stepfuse

from . import _configs
from ._adapter import Adapter
from ._flags import numbers


@register_optimizer("auto", dataclass=_configs.AutoConfig)
class StepfuseAuto(Adapter):
    core = stepfuse.Auto
    self_tuning = True


@register_optimizer("prodigy_schedulefree", dataclass=_configs.ProdigyScheduleFreeConfig)
class StepfuseProdigyScheduleFree(Adapter):
    core = stepfuse.ProdigyPlusScheduleFree
    self_tuning = True


@register_optimizer("prodigy", dataclass=_configs.ProdigyConfig)
class StepfuseProdigy(Adapter):
    core = stepfuse.Prodigy
    self_tuning = True


@register_optimizer("stepfuse_adam", dataclass=_configs.AdamConfig)
class StepfuseAdam(Adapter):
    core = stepfuse.AdamW

    @property
    def optimizer_config(self) -> dict[str, Any]:
        config = super().optimizer_config
        if self.cfg.fp16_adam_stats:
            if config["state_bits"] not in (None, 16):
                raise ValueError("--fp16-adam-stats means --state-bits 16. Keep only one of them.")
            config["state_bits"] = 16
        if isinstance(config["betas"], str):
            config["betas"] = tuple(numbers(config["betas"]))
        return config

    def average_params(self) -> None:
        """For BMUF's ``--average-sync``, under which the built-in averages its moments too."""

        def mean_over_ranks(moment: Tensor) -> Tensor:
            share = moment / dist.get_world_size()
            dist.all_reduce(share)
            return share

        self.controls.edit_state(("exp_avg", "exp_avg_sq"), mean_over_ranks)


@register_optimizer("lion", dataclass=_configs.LionConfig)
class StepfuseLion(Adapter):
    core = stepfuse.Lion


@register_optimizer("stepfuse_nag", dataclass=_configs.NAGConfig)
class StepfuseNAG(Adapter):
    core = stepfuse.NAG


@register_optimizer("stepfuse_adafactor", dataclass=_configs.AdafactorConfig)
class StepfuseAdafactor(Adapter):
    core = stepfuse.Adafactor

    @property
    def optimizer_config(self) -> dict[str, Any]:
        config = super().optimizer_config
        if config["relative_step"]:  # fairseq always has a rate
            config["lr"] = None
        return config


@register_optimizer("dadapt_adan", dataclass=_configs.DAdaptAdanConfig)
class StepfuseDAdaptAdan(Adapter):
    core = stepfuse.DAdaptAdan
    self_tuning = True


@register_optimizer("kron", dataclass=_configs.KronConfig)
class StepfuseKron(Adapter):
    core = stepfuse.Kron
