"""Runs a test for each optimizer of `cases`, on both backends."""

from functools import partial

import pytest
import torch

from cases import ALL, PLAIN, WITH_KERNELS

SLOW_KERNELS = [pytest.mark.kernels, pytest.mark.thorough]
# Between them these have every kind of pass and of state.
QUICK_KERNELS = ("prodigy", "adamw")
# Too slow for `make test`, but run by CI.
TELLING = [pytest.mark.thorough, pytest.mark.telling]


def telling(test):
    return pytest.mark.telling(pytest.mark.thorough(test))


def thorough_unless(quick, *values, **options):
    return pytest.param(*values, marks=() if quick else pytest.mark.thorough, **options)


def _each(table, quick, quick_in_torch=ALL):
    """Kernels are interpreted, so only the optimizers in ``quick`` use them in CI."""
    runs = [thorough_unless(name in quick_in_torch, make, id=name) for name, make in table.items()]
    for name in table.keys() & WITH_KERNELS:
        marks = SLOW_KERNELS
        if name in quick:
            marks = [pytest.mark.kernels, *(() if name in QUICK_KERNELS else TELLING)]
        runs.append(
            pytest.param(partial(ALL[name], backend="triton"), id=f"{name}-triton", marks=marks)
        )
    return pytest.mark.parametrize("make", sorted(runs, key=lambda run: run.id))


each_optimizer = _each(PLAIN, quick=PLAIN)
each_variant = _each(ALL, quick=PLAIN)
# For tests of many steps or many elements.
each_optimizer_at_length = _each(PLAIN, quick=())
each_variant_at_length = _each(ALL, quick=())
each_variant_at_most_length = _each(ALL, quick=(), quick_in_torch=PLAIN)
# For tests of the torch driver itself.
each_optimizer_in_torch = pytest.mark.parametrize("make", PLAIN.values(), ids=PLAIN)
each_variant_in_torch = pytest.mark.parametrize("make", ALL.values(), ids=ALL)

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
