"""Each optimizer's dataclass. Only what differs from its options in stepfuse is written here."""

from typing import Any

from omegaconf import II

import stepfuse

from ._dataclasses import Setting, config_for

AutoConfig = config_for(stepfuse.Auto, "AutoConfig")
# Groups are there only to spare biases and norms the decay, so by default they share d.
ProdigyScheduleFreeConfig = config_for(
    stepfuse.ProdigyPlusScheduleFree, "ProdigyScheduleFreeConfig", defaults={"split_groups": False}
)
# That option is for a sharding that is refused here.
ProdigyConfig = config_for(stepfuse.Prodigy, "ProdigyConfig", without=["fsdp_in_use"])
DAdaptAdanConfig = config_for(stepfuse.DAdaptAdan, "DAdaptAdanConfig")
KronConfig = config_for(stepfuse.Kron, "KronConfig", without=["draws"])
LionConfig = config_for(stepfuse.Lion, "LionConfig")

# These have the flags and defaults of the built-in optimizers that they replace.
AdamConfig = config_for(
    stepfuse.AdamW,
    "AdamConfig",
    defaults={"behaviour": "fairseq", "weight_decay": 0.0},
    renamed={"eps": "adam_eps"},
    without=["betas", "maximize"],
    own={
        # Recipes write these as text, "(0.9, 0.98)", or as a list.
        "adam_betas": Setting(Any, (0.9, 0.999), "Memory of the two moments.", option="betas"),
        "use_old_adam": Setting(bool, False, "Has no effect: these are always its results."),
        "fp16_adam_stats": Setting(bool, False, "The same as --state-bits 16."),
        "tpu": Setting(bool, II("common.tpu")),
    },
)
NAGConfig = config_for(stepfuse.NAG, "NAGConfig", defaults={"momentum": 0.99})
AdafactorConfig = config_for(
    stepfuse.Adafactor,
    "AdafactorConfig",
    defaults={
        "behaviour": "fairseq",
        "eps": (1e-30, 1e-3),
        "scale_parameter": False,
        "relative_step": False,
    },
    renamed={"eps": "adafactor_eps"},
    without=["betas", "eps_scale"],
)
