"""Each optimizer's dataclass. Only what differs from its options in stepfuse is written here."""

import stepfuse

from ._dataclasses import config_for

AutoConfig = config_for(stepfuse.Auto, "AutoConfig")
# Groups are there only to spare biases and norms the decay, so by default they share d.
ProdigyScheduleFreeConfig = config_for(
    stepfuse.ProdigyPlusScheduleFree, "ProdigyScheduleFreeConfig", defaults={"split_groups": False}
)
# That option is for a sharding that is refused here.
ProdigyConfig = config_for(stepfuse.Prodigy, "ProdigyConfig", without=["fsdp_in_use"])
DAdaptAdanConfig = config_for(stepfuse.DAdaptAdan, "DAdaptAdanConfig")
KronConfig = config_for(stepfuse.Kron, "KronConfig", without=["draws"])

# These have the flags and defaults of the built-in optimizers that they replace.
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
