"""An option that is given as a tensor follows changes in place, as torch's do."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, CyclicLR

import cases
import stepfuse
from cases import PLAIN, assert_same, run, saved_and_loaded, snapshot
from marks import each_optimizer_in_torch

SHAPES = [(7,), (33, 20), (33, 20)]


def mapped(function, option):
    return tuple(map(function, option)) if isinstance(option, tuple) else function(option)


def real_options(make):
    defaults = make(cases.parameters(SHAPES), weight_decay=0.1, max_grad_norm=2.0).defaults
    options = {name: x for name, x in defaults.items() if isinstance(x, float | tuple)}
    return options | ({"d_max": 4e-3} if "d_max" in defaults else {})


@pytest.mark.filterwarnings("ignore:.*has changed during the run")
@pytest.mark.parametrize("shape", [(), (1,)])
@each_optimizer_in_torch
def test_changing_every_option_in_place_is_the_same_as_assigning_it(make, shape):
    numbers = real_options(make)
    tensors = {
        name: mapped(lambda x: torch.full(shape, x, dtype=torch.float64), option)
        for name, option in numbers.items()
    }
    results = []
    for options in (numbers, tensors):
        params = cases.parameters(SHAPES)
        optimizer = make(cases.in_two_groups(params), **options)
        for step in range(6):
            run(optimizer, params, [step])
            for name, option in options.items():
                if options is tensors:
                    mapped(lambda x: x.mul_(0.99), option)
                for group in optimizer.param_groups if options is numbers else ():
                    group[name] = mapped(lambda x: x * 0.99, group[name])
        optimizer.eval()
        results.append(snapshot(optimizer))
    torch.testing.assert_close(results[1]["params"], results[0]["params"], rtol=1e-6, atol=1e-8)
    for ours, theirs in zip(*(x["param_groups"] for x in results), strict=True):
        assert {key: type(x) for key, x in ours.items()} == {k: type(x) for k, x in theirs.items()}
        assert all(ours[name] == theirs[name] for name in numbers)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda x: CyclicLR(x, torch.tensor(0.1), torch.tensor(0.2), 3, cycle_momentum=False),
        lambda x: CosineAnnealingLR(x, 8),
    ],
    ids=["cyclic", "cosine"],
)
def test_torchs_schedulers_drive_a_tensor_as_in_torch(schedule):
    results = []
    for make in (stepfuse.AdamW, torch.optim.AdamW):
        params, lr = cases.parameters(SHAPES), torch.tensor(0.1)
        optimizer = make(params, lr=lr)
        scheduler = schedule(optimizer)
        for step in range(7):
            run(optimizer, params, [step])
            scheduler.step()
        assert optimizer.param_groups[0]["lr"] is lr
        results.append([*params, lr])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["adamw", "auto"])
def test_each_of_many_groups_may_have_a_tensor_of_its_own_at_any_time(name):
    results = []
    for kind in (float, lambda x: torch.tensor(x, dtype=torch.float64)):
        params = cases.parameters([(5,)] * 20)
        optimizer = PLAIN[name]([{"params": [x]} for x in params], backend="torch")
        run(optimizer, params, range(2))
        for at, group in enumerate(optimizer.param_groups):
            group.update(lr=kind(0.1 + at / 64), weight_decay=kind(0.25))
        run(optimizer, params, range(2, 4))
        results.append(params)
    assert_same(*results)


def test_loading_fills_the_tensors_that_the_user_holds():
    params = cases.parameters(SHAPES)
    saved = stepfuse.AdamW(cases.in_two_groups(params), lr=0.5, betas=(0.75, 0.5))
    saved.param_groups[1]["lr"] = 0.25
    lr, beta = torch.tensor(1.0), torch.tensor(0.9)
    optimizer = stepfuse.AdamW(cases.in_two_groups(params), lr=lr, betas=(beta, 0.9))
    optimizer.load_state_dict(saved_and_loaded(saved.state_dict()))
    assert_same(optimizer.state_dict(), saved.state_dict())
    assert (lr, beta) == (0.5, 0.75)

    lr.zero_()
    before = copy.deepcopy(params)
    run(optimizer, params, [0])
    assert [*map(torch.equal, params, before)] == [True, False, True]
