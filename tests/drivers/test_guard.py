"""A gradient that is not finite costs its tensor one update, and nothing more."""

import math
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cases
import stepfuse
from cases import assert_same, run, snapshot
from marks import each_dtype, each_optimizer, each_variant, each_variant_in_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*has skipped")

parameters = partial(cases.parameters, cases.CONTRACT)


def step_with(optimizer, params, step, poison):
    for index, param in enumerate(params):
        param.grad = cases.gradient(param, index, step)
        if index in poison and poison[index] is None:
            param.grad = None
        elif index in poison:
            param.grad.view(-1)[-1] = poison[index]
    optimizer.step()


def tensors_of(optimizer, index):
    taken = snapshot(optimizer)
    state = taken["state"][index]
    return [
        taken["params"][index],
        *(x for x in state.values() if isinstance(x, torch.Tensor | list)),
    ]


@each_dtype
@each_variant
def test_the_tensor_and_its_state_stay_and_the_rest_do_not_notice(make, dtype):
    poison = {0: math.inf, 3: -math.inf, 5: math.nan, 8: 1e30}
    poison |= dict.fromkeys(range(len(cases.SMALL), len(cases.CONTRACT)), math.inf)
    params, twins = parameters(dtype=dtype), parameters(dtype=dtype)
    optimizer, twin = make(params), make(twins)
    run(optimizer, params, range(3))
    run(twin, twins, range(3))
    before = [tensors_of(optimizer, index) for index in poison]
    step_with(optimizer, params, 3, poison)
    step_with(twin, twins, 3, dict.fromkeys(poison))
    assert_same([tensors_of(optimizer, index) for index in poison], before)
    assert_same(params, twins)
    (group,), (want,) = optimizer.state_dict()["param_groups"], twin.state_dict()["param_groups"]
    assert_same(group, {**want, "nonfinite": len(poison)})


@each_optimizer
def test_huge_entries_that_cancel_are_skipped_and_the_largest_that_pass_leave_finite_state(make):
    params = cases.parameters([(7,), (33, 20)])
    optimizer = make(params)
    run(optimizer, params, range(3))
    for size, skipped in ((1e22, 2), (8e17, 2)):
        before = tensors_of(optimizer, 1)
        for param in params:
            param.grad = torch.zeros_like(param)
            param.grad.view(-1)[:2] = torch.tensor([size, -size])
        optimizer.step()
        assert optimizer.param_groups[0]["nonfinite"] == skipped
        if size > 1e18:
            assert_same(tensors_of(optimizer, 1), before)
    assert all(x.isfinite().all() for x in tree_leaves(tensors_of(optimizer, 1)))


def survives_bad_first_steps(make, dtype=torch.float32):
    """As under a loss scale, which starts too high. Nothing moves, and nothing jumps afterwards."""
    starts, params, twins = (parameters(dtype=dtype) for _ in range(3))
    optimizer = make(params)
    for bad in (math.inf, math.nan, -math.inf):
        step_with(optimizer, params, 0, dict.fromkeys(range(len(params)), bad))
        assert_same(params, starts)
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["nonfinite"] == 3 * len(params)
    optimizer.load_state_dict(saved)  # which refuses state that is not finite
    run(optimizer, params, range(2))
    run(make(twins), twins, range(2))
    for got, want, start in zip(params, twins, starts, strict=True):
        assert got.isfinite().all()
        if got.numel() > 7:
            assert 0 < (got - start).norm() < 2 * (want - start).norm()


@each_variant
def test_bad_first_steps_cause_no_jump(make):
    survives_bad_first_steps(make)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"max_grad_norm": 1.0}),
        (torch.float32, {"state_bits": 8}),
        (torch.float16, {"weight_bits": 24}),
    ],
    ids=["clipped", "8-bit", "corrected"],
)
@each_variant_in_torch
def test_bad_first_steps_cause_no_jump_when_clipped_or_encoded(make, dtype, options):
    survives_bad_first_steps(partial(make, **options), dtype)


@each_dtype
@each_variant
def test_the_guard_changes_no_healthy_run(make, dtype):
    # On a lone element a product and a sum may be fused in one run alone, which rounds otherwise.
    results, shapes = [], [shape for shape in cases.CONTRACT if math.prod(shape) > 1]
    for guard in (True, False):
        params = cases.parameters(shapes, dtype)
        run(make(params, skip_nonfinite=guard), params, range(4))
        results.append(params)
    assert_same(*results)


@each_optimizer
def test_the_guard_can_be_turned_off(make):
    params = parameters()
    optimizer = make(params, skip_nonfinite=False)
    step_with(optimizer, params, 0, {4: math.nan})
    # The sign of NaN is 0, so Lion is left with it in its momentum.
    spoilt = optimizer.state[params[4]]["exp_avg"] if make.func is stepfuse.Lion else params[4]
    assert spoilt.isnan().any()


def test_skipped_updates_are_reported_while_training_and_on_saving():
    params = cases.parameters([(3,), (3,)])
    optimizer = cases.PLAIN["nag"](params)
    step_with(optimizer, params, 0, {0: math.nan})
    with pytest.warns(RuntimeWarning, match="skipped 1 tensor update"):
        run(optimizer, params, range(99))
    step_with(optimizer, params, 0, {0: math.nan, 1: math.inf})
    with pytest.warns(RuntimeWarning, match="skipped 3 tensor updates"):
        optimizer.state_dict()
