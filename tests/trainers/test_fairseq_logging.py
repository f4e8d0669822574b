"""fairseq's meters hold d as a tensor, and read it only to print it."""

from importlib.util import find_spec

import pytest

import cases
from forking import run_ranks
from metering import Meter


def _step_and_print(name):
    import argparse

    from fairseq.logging import metrics
    from fairseq.optim import OPTIMIZER_REGISTRY, build_optimizer

    import fairseq_optim  # noqa: F401

    parser = argparse.ArgumentParser()
    OPTIMIZER_REGISTRY[name].add_args(parser)
    args = parser.parse_args([], argparse.Namespace(optimizer=name, lr=[0.5], seed=1))
    params = cases.parameters([(8, 4), (7,)])
    optimizer = build_optimizer(args, params)
    with metrics.aggregate() as meters:
        metrics.log_scalar("d", 1.0, weight=0)  # as an earlier release's checkpoint has it
        cases.run(optimizer, params, range(5))
        d = float(optimizer.param_groups[0]["d"])
        with Meter() as meter:
            cases.run(optimizer, params, [5])
    assert meter.reads == 0
    printed = meters.get_smoothed_values()
    assert printed == {"d": d, "d_lr": d / 2}
    assert set(map(type, printed.values())) == {float}


@pytest.mark.skipif(find_spec("fairseq") is None, reason="fairseq is not installed")
@pytest.mark.parametrize("name", ["auto", "prodigy", "prodigy_schedulefree", "dadapt_adan"])
def test_a_step_does_not_read_d(name):
    (outcome,) = run_ranks(_step_and_print, name)
    assert outcome.code == 0, outcome.output
