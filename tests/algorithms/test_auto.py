"""Auto's own maths. The shared contract is tested through `cases`."""

import math

import pytest
import torch

import cases
import shape_sets
from cases import state_bytes
from stepfuse import Auto
from stepfuse._algorithms.parts import whitening


def exact_inverse_root(covariance):
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * (values + 1e-3).rsqrt().unsqueeze(-2) @ vectors.mT


def direction(g, state, k):
    """The update as docs/which-optimizer.md describes it, with an exact root."""
    mix = 0.01 / (1 - 0.99**k)
    x = g.reshape(len(g), -1) if g.ndim > 1 else g.reshape(1, -1)
    tall = x.shape[0] >= x.shape[1]
    x = x.T if tall else x
    state["v"] = (1 - mix) * state.get("v", 0) + mix * x.square().mean(0)
    x = x / state["v"].sqrt()
    if len(x) > 1:
        state["c"] = (1 - mix) * state.get("c", 0) + mix * x @ x.T / x.shape[1]
        if k in (1, 2, 4) or k % 8 == 0:
            state["root"] = exact_inverse_root(state["c"])
        x = state["root"] @ x
    return (x.T if tall else x).reshape(g.shape) / x.square().mean().sqrt().clamp_min(1)


def reference(start, steps, d, decay):
    """The average x and d, from Schedule-Free's three sequences written out."""
    x, z = ([p.detach().clone() for p in start] for _ in range(2))
    states, s, numerator, weights = [{} for _ in start], 0, 0, 0
    for k in range(1, steps + 1):
        h = d * (1 + 25 / k)
        weights += h * h * k**5
        sampled, back = [], []
        for i, state in enumerate(states):
            y = 0.6 * x[i] + 0.4 * z[i]
            g = cases.gradient(y, i, k - 1)
            sampled.append(g.flatten()[::11])
            back.append((start[i].detach() - z[i]).flatten()[::11])
            z[i] = z[i] - h * (direction(g, state, k) + decay * y)
            x[i] = x[i].lerp(z[i], h * h * k**5 / weights)
        s = 0.99**0.5 * s + d * d * torch.cat(sampled)
        numerator = 0.99**0.5 * numerator + d * d * float(torch.cat(sampled) @ torch.cat(back))
        d = max(d, min(0.6 * numerator / float(s.abs().sum()), 1.5 * d))
    return x, d


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_it_follows_the_maths_written_out(decay):
    shapes = [*cases.SMALL, (8, 8), (40, 1), (50, 2, 3)]
    params = cases.parameters(shapes, torch.float64)
    params[4].data.zero_()  # as a LoRA's up-projection starts
    want, d = reference(params, 20, 1e-4, decay)
    optimizer = Auto(cases.in_two_groups(params), d0=1e-4, weight_decay=decay)
    cases.run(optimizer, params, range(20))
    optimizer.eval()
    assert d > 1e-2
    assert [float(g["d"]) for g in optimizer.param_groups] == pytest.approx([d, d], rel=1e-3)
    torch.testing.assert_close([p.detach() for p in params], want, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("size", "rank"), [(2, 2), (32, 1), (32, 32), (256, 8), (256, 256)])
def test_the_inverse_root_is_accurate_on_singular_covariances(size, rank):
    x = cases.noise((2, size, rank), size, rank)
    covariance = x @ x.mT / rank
    want = exact_inverse_root(covariance.double())
    assert (whitening.inverse_root(covariance) - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("shape", [(260, 300), (300, 260)], ids=["wide", "tall"])
def test_a_long_side_is_whitened_in_blocks(shape):
    assert whitening.factor_shape(shape) == (2, 130, 130)
    x = cases.noise((2, *shape), 0)
    covariance, root = torch.zeros(2, 2, 2, 130, 130)
    got = whitening.whiten(x, torch.ones(2), covariance, root, refresh=True)
    blocks, got = ((y.mT if shape[0] > shape[1] else y).unflatten(1, (2, 130)) for y in (x, got))
    want = exact_inverse_root(blocks @ blocks.mT / 300) @ blocks
    assert (got - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_the_scale_of_the_loss_does_not_matter(scale):
    plain, scaled = cases.parameters(), cases.parameters()
    cases.run(Auto(plain), plain, range(30))
    optimizer = Auto(scaled)
    for step in range(30):
        for index, param in enumerate(scaled):
            param.grad = scale * cases.gradient(param, index, step)
        optimizer.step()
    assert cases.distance(plain) < 0.9 * cases.distance(cases.parameters())
    torch.testing.assert_close(scaled, plain, rtol=0, atol=1e-4)


def test_a_group_added_later_takes_no_hastened_step():
    params = cases.parameters([(40, 3), (7,)])
    optimizer = Auto(params[:1])
    cases.run(optimizer, params[:1], range(49))
    d, before = float(optimizer.param_groups[0]["d"]), params[1].detach().clone()
    optimizer.add_param_group({"params": params[1:]})
    cases.run(optimizer, params, [49])
    assert (params[1] - before).abs().tolist() == pytest.approx([1.5 * d] * 7, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_state_on_an_sdxl_lora_is_no_larger_than_adamws(dtype):
    shapes = shape_sets.shapes("sdxl_lora_r32")
    params = shape_sets.parameters(shapes, dtype, "meta")
    optimizer = Auto(params)
    optimizer.step()
    weights = sum(map(math.prod, shapes)) * dtype.itemsize
    assert weights < state_bytes(optimizer) <= 2 * weights


def test_it_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="no way to find its average"):
        Auto(cases.parameters(), betas=(0, 0.99))
    with pytest.raises(ValueError, match="d_coef"):
        Auto(cases.parameters(), d_coef=2)
    optimizer = Auto(cases.parameters())
    optimizer.eval()
    with pytest.raises(RuntimeError, match="Auto is in eval mode"):
        optimizer.step()
