"""The runs in ``traces/``, which were recorded from the published optimizers."""

from pathlib import Path

import stepfuse
from traces import replay

CASES = {case["name"]: case for case in replay.load_cases(Path(replay.__file__).parent)}


def maker(case, **extra):
    def make(groups, kwargs, draws):
        kwargs = {"stochastic_rounding": False, **kwargs, **extra}
        family = case["name"].split("-")[0]
        if family == "kron":
            return stepfuse.Kron(groups, draws=draws, **kwargs)
        if case["behaviour"]:
            return stepfuse.ProdigyPlusScheduleFree(groups, behaviour=case["behaviour"], **kwargs)
        classes = {
            "nag": stepfuse.NAG,
            "adafactor": stepfuse.Adafactor,
            "adan": stepfuse.DAdaptAdan,
        }
        return classes[family](groups, **kwargs)

    return make
