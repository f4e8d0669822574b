"""Inputs at the ends of a dtype's range, on which the published formulas go wrong."""

import pytest
import torch

import cases
import stepfuse

each_backend = pytest.mark.parametrize("backend", ["torch", "native"])


@each_backend
@pytest.mark.parametrize("behaviour", ["timm", "fairseq"])
def test_adafactor_leaves_an_unused_row_alone_beside_huge_gradients(behaviour, backend):
    (param,), (start,) = cases.parameters([(40, 48)]), cases.parameters([(40, 48)])
    param.grad = 1e10 * cases.noise(param.shape, 1)
    param.grad[3] = param.grad[:, 5] = 0
    stepfuse.Adafactor([param], lr=0.01, behaviour=behaviour, backend=backend).step()
    assert torch.equal(param != start, param.grad != 0)
    assert (param - start).abs().max() < 0.1


@each_backend
def test_prodigys_step_stays_bounded_where_the_squared_gradient_underflows(backend):
    param = torch.zeros(100, requires_grad=True)
    param.grad = torch.full_like(param, 1e-17)
    stepfuse.Prodigy([param], d0=1e-6, eps=1e-30, backend=backend).step()
    assert 0 < param.abs().max() < 4e-6


def test_in_bfloat16_prodigys_second_moment_follows_a_gradient_that_shrinks():
    moments = []
    for dtype in (torch.float32, torch.bfloat16):
        (param,) = cases.parameters([(500,)], dtype)
        optimizer = stepfuse.Prodigy([param], d0=1e-4, growth_rate=1.0, d_max=1e-4)
        for step in range(2500):
            param.grad = (cases.noise((500,), step) * (1 if step < 500 else 0.1)).to(dtype)
            optimizer.step()
        moments.append(optimizer.state[param]["exp_avg_sq"].float())
    exact, ours = moments
    assert (ours - exact).norm() < 0.1 * exact.norm()
