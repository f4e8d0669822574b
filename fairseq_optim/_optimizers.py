"""The names that ``--optimizer`` takes."""

from __future__ import annotations

from typing import Any

from fairseq.optim import register_optimizer

import stepfuse

from . import _configs
from ._adapter import Adapter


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
