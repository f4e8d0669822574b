"""The runs recorded from the published optimizers, which are kept outside the repository."""

import importlib.util
import os
from pathlib import Path

import stepfuse

FOLDER = Path(os.environ.get("STEPFUSE_TRACES", Path(__file__).parents[2] / "shared" / "traces"))


def load(folder):
    """The folder's module that replays runs, and the runs by name."""
    spec = importlib.util.spec_from_file_location("replay", folder / "replay.py")
    replay = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(replay)
    return replay, {case["name"]: case for case in replay.load_cases(folder)}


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
