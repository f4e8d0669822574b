"""The habits of `torch.optim`, for every optimizer."""

import copy
import pickle
from functools import partial

import pytest
import torch

import cases
import stepfuse
from cases import assert_same, run, saved_and_loaded, snapshot
from marks import (
    each_dtype,
    each_optimizer,
    each_variant,
    each_variant_at_most_length,
)

parameters = partial(cases.parameters, cases.CONTRACT)


@each_dtype
@each_variant_at_most_length
def test_learns(make, dtype):
    params = parameters(dtype=dtype)
    before = cases.distance(params)
    optimizer = make(params)
    if optimizer.defaults.get("prodigy_steps") or optimizer.defaults.get("use_orthograd"):
        optimizer = make(params, d0=0.02)  # these cannot grow the weights fast from the usual d
    run(optimizer, params, range(80))
    assert cases.distance(params) < 0.9 * before


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.thorough)],
    ids=str,
)
@each_variant
def test_resume_is_exact(make, dtype, mode):
    params = parameters(dtype=dtype)
    optimizer = make(cases.in_two_groups(params))
    run(optimizer, params, range(2))
    getattr(optimizer, mode)()
    state, copies = saved_and_loaded(optimizer.state_dict()), copy.deepcopy(params)
    resumed = make(cases.in_two_groups(copies), seed=5)
    resumed.load_state_dict(state)
    for each, own in ((optimizer, params), (resumed, copies)):
        each.train()
        run(each, own, range(2, 5))
    assert_same(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("fused", [False, True])
@each_optimizer
def test_a_copy_steps_like_the_original(make, fused, duplicate):
    params = parameters()
    optimizer = make(params, fused_back_pass=fused)
    run(optimizer, params, range(2))
    twin = duplicate(optimizer)
    for each in (optimizer, twin):
        for index, param in enumerate(each.param_groups[0]["params"]):
            param.backward(cases.gradient(param, index, 2))
            assert (type(param.grad) is torch.Tensor) != fused
        each.step()
    assert_same(snapshot(twin), snapshot(optimizer))


@each_optimizer
def test_loading_takes_a_copy(make):
    params = parameters()
    optimizer = make(params)
    run(optimizer, params, range(2))
    copies = copy.deepcopy(params)
    twin = make(copies)
    twin.load_state_dict(optimizer.state_dict())
    run(optimizer, params, [2])
    run(twin, copies, [2])
    assert_same(snapshot(twin), snapshot(optimizer))


@each_optimizer
def test_saved_state_is_plain_named_and_separable(make):
    params = cases.parameters([(40, 3)] * 50)
    optimizer = make(params)
    run(optimizer, params, range(2))
    saved = optimizer.state_dict()
    (group,) = saved["param_groups"]
    assert (group["algorithm"], group["format_version"]) == (type(optimizer).__name__, 3)
    assert not any(torch.is_tensor(value) for value in group.values())
    entries = saved_and_loaded(saved["state"][7]).values()
    tensors = [entry for entry in entries if torch.is_tensor(entry)]
    assert tensors
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)


@each_optimizer
def test_state_that_a_host_replaces_is_used(make):
    results = []
    for replaced in (False, True):
        params = parameters()
        optimizer = make(params)
        run(optimizer, params, range(2))
        for at, state in enumerate(optimizer.state.values()):
            for key, value in state.items():
                if replaced and torch.is_tensor(value) and at % 2:
                    state[key] = value.clone()
                elif replaced and torch.is_tensor(value):
                    value.data = value.data.clone()
        run(optimizer, params, range(2, 4))
        results.append(snapshot(optimizer))
    assert_same(*results)


@each_optimizer
def test_a_tensor_without_a_gradient_has_no_state_and_no_decay(make):
    idle, *params = cases.parameters([(40, 3), (40, 3), (0, 40)])
    before = idle.detach().clone()
    optimizer = make([idle, *params], weight_decay=0.5)
    run(optimizer, params, range(3))
    assert not optimizer.state.get(idle)
    assert torch.equal(idle, before)


@each_optimizer
def test_groups_have_their_own_rates(make):
    params = [torch.nn.Parameter(torch.full((40, 3), 0.01)) for _ in range(3)]
    base = make(params).defaults["lr"]
    optimizer = make(
        [{"params": [p], "lr": base * share} for p, share in zip(params, (1, 0.5, 0), strict=True)],
        weight_decay=0,
        **({"precond_lr": 0} if make.func is stepfuse.Kron else {}),
    )
    for param in params:
        param.grad = cases.noise((40, 3), 0)
    optimizer.step()
    full, half, none = (param.detach() - 0.01 for param in params)
    assert full.norm() > 0
    assert (half - full / 2).norm() < 1e-3 * full.norm()
    assert not none.any()


@each_variant
def test_a_group_can_be_added_mid_run(make):
    params = parameters()
    optimizer = make([{"params": params[:2]}, {"params": params[2:5]}])
    run(optimizer, params[:5], range(3))
    before = copy.deepcopy(params[5:])
    optimizer.add_param_group({"params": params[5:]})
    run(optimizer, params, range(3, 6))
    assert not any(map(torch.equal, params[5:], before))
    assert all(param.isfinite().all() for param in params)


@each_optimizer
def test_a_scheduler_sets_the_rate(make):
    scheduled, by_hand = parameters(), parameters()
    optimizer, other = make(scheduled), make(by_hand)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
    for step in range(4):
        other.param_groups[0]["lr"] = other.defaults["lr"] * (step / 4)
        run(optimizer, scheduled, [step])
        run(other, by_hand, [step])
        scheduler.step()
    assert_same(scheduled, by_hand)
    constant = parameters()
    run(make(constant), constant, range(4))
    assert not torch.equal(scheduled[4], constant[4])


@each_optimizer
def test_a_grad_scaler_unscales_and_skips_overflows(make):
    scaled, plain = parameters(), parameters()
    optimizer, scaler = make(scaled), torch.amp.GradScaler("cpu", init_scale=1024)
    for step in (None, 0, None, 1):
        grads = [cases.gradient(p, i, step or 0) for i, p in enumerate(scaled)]
        loss = sum((p * grad).sum() for p, grad in zip(scaled, grads, strict=True))
        scaler.scale(loss * (float("inf") if step is None else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    run(make(plain), plain, range(2))
    assert_same(scaled, plain)


@each_variant
def test_layout_in_memory_changes_nothing(make):
    plain, laid_out = (cases.parameters([(40, 6, 3, 3)] * 2 + [(33, 20)] * 2) for _ in range(2))
    laid_out[0].data = laid_out[0].data.to(memory_format=torch.channels_last)
    laid_out[2].data = laid_out[2].data.T.contiguous().T
    for params in (plain, laid_out):
        run(make(params), params, range(3))
    assert_same(laid_out, plain)


@each_optimizer
def test_sparse_and_complex_tensors_are_refused_by_name(make):
    with pytest.raises(ValueError, match="complex64"):
        make([torch.zeros(3, dtype=torch.complex64, requires_grad=True)])
    embedding = torch.nn.Embedding(5, 3, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse=False"):
        make(embedding.parameters()).step()
