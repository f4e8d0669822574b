"""Shares a test's cases out between CI, `make test-gpu` and the thorough run."""

import itertools

import pytest
import torch

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def each(telling=(), usual=None, **choices):
    """Run a test for every combination of ``choices``, which are its arguments' values.

    CI runs the combinations in ``telling``. Those for which ``usual`` is false are thorough.
    """
    runs = []
    for values in itertools.product(*choices.values()):
        marks = []
        if (values if len(values) > 1 else values[0]) in telling:
            marks = [pytest.mark.telling]
        elif usual and not usual(*values):
            marks = [pytest.mark.thorough]
        label = "-".join(str(x).removeprefix("torch.") for x in values)
        runs.append(pytest.param(*values, marks=marks, id=label))
    return pytest.mark.parametrize(tuple(choices), runs)


def only_telling(*_):
    """As ``usual``: every case that CI does not run is thorough."""
    return False
