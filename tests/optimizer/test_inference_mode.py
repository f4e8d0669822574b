"""Any call may be made inside ``torch.inference_mode()``, and the run carries on outside it."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cases
from cases import PLAIN, assert_same, run, saved_and_loaded, snapshot

SHAPES = [(7,), (33, 20), (33, 20)]


def journey(make, dtype, fused, around):
    """Each call is made once under ``around``, with ordinary steps in between."""
    params = cases.parameters(SHAPES, dtype)
    with around():
        optimizer = make(params[1:], fused_back_pass=fused, bucket_size=1, max_grad_norm=1)
        optimizer.add_param_group({"params": params[:1]})

    def iterate(step, mode):
        loss = sum((x * cases.gradient(x, at, step)).sum() for at, x in enumerate(params))
        with mode():
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def step_one_tensor():
        params[0].grad = torch.ones_like(params[0])
        optimizer.step_param(params[0])
        optimizer.step()
        optimizer.zero_grad()

    iterate(0, around)
    iterate(1, nullcontext)
    with around():
        optimizer.eval()
    optimizer.train()
    optimizer.eval()
    with around():
        optimizer.train()
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved_and_loaded(saved))
    kept = tree_leaves([saved, dict(optimizer.state)])
    assert not any(x.is_inference() for x in kept if torch.is_tensor(x))
    iterate(2, around)
    with around():
        step_one_tensor()
    iterate(3, nullcontext)
    return snapshot(optimizer)


@pytest.mark.parametrize(
    ("backend", "dtype", "fused"),
    [
        ("torch", torch.float32, False),
        ("torch", torch.bfloat16, True),
        pytest.param("native", torch.float32, True, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("name", PLAIN)
def test_inference_mode_changes_no_bit(name, backend, dtype, fused):
    def make(params, **options):
        return PLAIN[name](params, backend=backend, **options)

    got = journey(make, dtype, fused, torch.inference_mode)
    assert_same(got, journey(make, dtype, fused, nullcontext))


@pytest.mark.parametrize("name", ["adamw", "auto"])
def test_weights_that_were_made_in_inference_mode_are_trained_there(name):
    results = []
    for mode in (torch.inference_mode, nullcontext):
        with mode():
            params = cases.parameters(SHAPES)
            optimizer = PLAIN[name](params, backend="torch")
            run(optimizer, params, range(3))
            optimizer.eval()
        results.append(params)
    assert_same(*results)
