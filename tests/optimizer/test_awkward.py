"""Tensors, gradients and rates that break the published optimizers."""

import copy
import logging
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cases
import published
import stepfuse
import traffic
from cases import assert_same, run
from marks import each_optimizer, each_variant, each_variant_at_length
from stepfuse import _devices


@each_variant_at_length
def test_empty_tensors_change_nothing_and_single_numbers_learn(make):
    shapes = [(), (1,), (1, 1), (1, 1, 1, 1)]
    alone, params = cases.parameters(shapes), cases.parameters([*shapes, (0,), (0, 40), (3, 0, 2)])
    for each in (alone, params):
        optimizer = make(each)
        run(optimizer, each, range(5))
        optimizer.eval()
    assert_same(params[:4], alone)
    for param, start in zip(alone, cases.parameters(shapes), strict=True):
        assert 0 < (param - start).abs() < 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("fused", [False, True])
@each_optimizer
def test_a_tied_tensor_is_updated_once_even_if_listed_twice(make, fused):
    results = []
    for repeats in (1, 2):
        (tied,) = cases.parameters([(40, 3)])
        saved = None
        for _ in range(3):  # through a checkpoint each time
            optimizer = make([tied] * repeats, fused_back_pass=fused)
            if saved:
                optimizer.load_state_dict(saved)
            optimizer.train()
            (tied.T @ tied - 1).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.remove_hooks()
            optimizer.eval()
            saved = optimizer.state_dict()
        assert optimizer.state[tied]["step"] == 3
        results.append(tied)
    assert_same(*results)


@pytest.mark.parametrize("fused", [False, True])
@each_optimizer
def test_a_tensor_can_be_frozen_and_thawed_part_way(make, fused):
    params = cases.parameters([(40, 3)] * 3)
    params[2].requires_grad_(False)
    optimizer = make(params, fused_back_pass=fused, weight_decay=0.1)

    def steps(*trained):
        before = copy.deepcopy(params)
        for at, param in enumerate(params):
            param.requires_grad_(at in trained)
        for _ in range(2):
            sum((param - 1).square().sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [at for at in range(3) if not torch.equal(params[at], before[at])]

    assert [steps(0, 1), steps(0, 2), steps(1, 2)] == [[0, 1], [0, 2], [1, 2]]
    assert [optimizer.state[param]["step"] for param in params] == [4, 4, 4]


@each_optimizer
def test_each_dtype_in_one_group_follows_the_float32_run(make):
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
    plain, start = (cases.parameters([(40, 3)] * 4) for _ in range(2))
    mixed = [
        torch.nn.Parameter(p.detach().to(x, copy=True)) for p, x in zip(plain, dtypes, strict=True)
    ]
    for params in (plain, mixed):
        run(
            make(params, **({"d0": 0.02} if "d0" in make(params).defaults else {})),
            params,
            range(8),
        )
    assert [param.dtype for param in mixed] == dtypes
    for got, want, before in zip(mixed, plain, start, strict=True):
        assert (got.float() - want).norm() < 0.1 * (want - before).norm()


@pytest.mark.parametrize("name", ["nag", "adafactor", "kron"])  # d cannot leave the meta device
def test_tensors_on_two_devices_in_one_group_each_keep_their_state_there(name):
    plain, mixed = cases.parameters([(40, 3)] * 2), cases.parameters([(40, 3)] * 2)
    mixed[0] = torch.nn.Parameter(mixed[0].detach().to("meta"))
    for params in (plain, mixed):
        optimizer = cases.PLAIN[name](params)
        run(optimizer, params, range(3))
    assert_same(mixed[1], plain[1])
    for param in mixed:
        tensors = filter(torch.is_tensor, optimizer.state[param].values())
        assert {tensor.device for tensor in tensors} == {param.device}


@each_variant
def test_a_zero_rate_from_the_start_moves_nothing_and_spoils_nothing(make):
    params = cases.parameters([(7,), (40, 3)])
    start = copy.deepcopy(params)
    optimizer = make(params, weight_decay=0)
    (group,) = optimizer.param_groups
    if not group.get("relative_step"):  # which takes no rate
        rate, group["lr"] = group["lr"], 0.0
        run(optimizer, params, range(3))
        assert_same(params, start)
        group["lr"] = rate
    run(optimizer, params, range(3, 8))
    assert cases.distance(params) < cases.distance(start)


@pytest.mark.filterwarnings("ignore:.*gradients are all zero")
@pytest.mark.parametrize("name", [name for name in cases.PLAIN if name != "lion"])  # see below
def test_it_learns_again_after_thousands_of_zero_gradients(name):
    params = cases.parameters([(6, 5)])
    optimizer = cases.PLAIN[name](params, weight_decay=0)
    run(optimizer, params, range(3))
    params[0].grad = torch.zeros(6, 5)
    for _ in range(2000):
        optimizer.step()
    assert all(q.abs().max() < 10 for q in optimizer.state[params[0]].get("Q", ()))
    before = cases.distance(params)
    run(optimizer, params, range(60))
    assert cases.distance(params) < 0.9 * before


def test_lion_keeps_moving_on_zero_gradients_and_turns_back_as_the_published_one_does():
    results = []
    for make in (stepfuse.Lion, published.lion):
        params = cases.parameters([(6, 5)])
        optimizer = make(params, lr=0.02)
        run(optimizer, params, range(3))
        params[0].grad = torch.zeros(6, 5)
        for _ in range(2000):
            optimizer.step()
        assert params[0].abs().min() > 30
        run(optimizer, params, range(60))
        results.append(params)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("size", [0.0, 1e-40, 1e-22])
def test_krons_factors_stay_usable_however_small_the_gradients(size):
    (param,) = cases.parameters([(6, 5)])
    optimizer = stepfuse.Kron([param], lr=0.02, precond_lr=0.5)
    for step in range(99):
        param.grad = size * cases.noise((6, 5), step)
        optimizer.step()
    before = cases.distance([param])
    run(optimizer, [param], range(80))
    assert cases.distance([param]) < 0.9 * before


@pytest.mark.filterwarnings("ignore:Kron's factors")
def test_kron_names_the_modes_that_would_fit_before_allocating():
    (param,) = cases.parameters([(4_000_000, 1)])  # its triangular factor would take 64 TB
    param.grad = torch.ones_like(param)
    optimizer = stepfuse.Kron([param], max_size_triangular=10**7)
    with pytest.raises(RuntimeError, match=r"need 64000\.00 GB.*fit with .*'one_diag' \(0\.02 GB"):
        optimizer.step()
    assert not optimizer.state[param]
    optimizer.param_groups[0]["memory_save_mode"] = "one_diag"
    optimizer.step()
    assert [q.shape for q in optimizer.state[param]["Q"]] == [(4_000_000,), (1,)]


def test_kron_logs_the_size_of_small_factors_too(caplog):
    with caplog.at_level(logging.INFO, "stepfuse"):
        stepfuse.Kron(cases.parameters([(500, 100)]))
    assert "will take 1.04 MB" in caplog.text


@pytest.mark.parametrize("fused", [False, True])
@each_optimizer
def test_a_gradient_that_is_negated_by_a_flag_steps_as_any_other(make, fused):
    results = []
    for lazy_steps in ((), (0, 3)):  # the first step, and one after some that were alike
        params = cases.parameters([(1,), (1,), (40, 3)])
        optimizer = make(params, fused_back_pass=fused)
        for step in range(4):
            for index, param in enumerate(params):
                grad = cases.gradient(param, index, step)
                param.grad = torch._neg_view(-grad) if step in lazy_steps and index else grad
                if fused:
                    optimizer.step_param(param)
            optimizer.step()
        results.append(params)
    assert_same(*results)


def test_a_parameter_that_is_negated_by_a_flag_is_refused():
    param = torch.nn.Parameter(torch.ones(1, dtype=torch.complex64).conj().imag)
    param.grad = torch.ones(1)
    with pytest.raises(ValueError, match="resolve_neg"):
        stepfuse.AdamW([param]).step()


@pytest.mark.parametrize("name", cases.PLAIN)
def test_a_device_without_doubles_is_given_none(name, monkeypatch):
    """As Intel's Arc, which the meta device stands in for."""
    arc = torch.device("xpu", 0)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: Mock(has_fp64=False))
    widest, real = _devices.double_dtype(arc), _devices.double_dtype
    for module in [x for name, x in sys.modules.items() if name.startswith("stepfuse.")]:
        if getattr(module, "double_dtype", None) is real:
            monkeypatch.setattr(module, "double_dtype", lambda _: widest)
    seen = set()

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            seen.update(x.dtype for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta)
            return result

    make = partial(cases.PLAIN[name], max_grad_norm=1.0, state_bits=8)
    with Dtypes(), traffic.dry_run(make, [(128, 64), (7,)], torch.bfloat16, "torch") as optimizer:
        optimizer.eval()
    assert torch.float32 in seen
    assert torch.float64 not in seen
