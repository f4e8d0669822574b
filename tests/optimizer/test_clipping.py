"""``max_grad_norm``: exact in an ordinary step, and never passed inside backward."""

import copy
import math
import random
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cases
import stepfuse
from cases import PLAIN, assert_same, run, saved_and_loaded, snapshot
from marks import each_optimizer, each_optimizer_in_torch
from metering import second_step

SHAPES = [(), (7,), (7,), (40, 3), (33, 20)]
each_backend = pytest.mark.parametrize(
    "backend", ["torch", "native", pytest.param("triton", marks=pytest.mark.kernels)]
)


def norm(tensors):
    return math.sqrt(sum(float(x.double().square().sum()) for x in tensors if x is not None))


@each_optimizer
def test_an_ordinary_step_clips_as_torch_does(make):
    params, twins = cases.parameters(SHAPES), cases.parameters(SHAPES)
    wide = {"stats_dtype": torch.float32} if make.func is stepfuse.ProdigyPlusScheduleFree else {}
    optimizer = make(cases.in_two_groups(params), max_grad_norm=40, **wide)
    twin = make(cases.in_two_groups(twins), **wide)
    for step, size in enumerate([1, 100, 0.5, 3]):
        for at, (param, other) in enumerate(zip(params, twins, strict=True)):
            param.grad = size * cases.gradient(other, at, step)
            other.grad = param.grad.clone()
        given = [param.grad.clone() for param in params]
        before = torch.nn.utils.clip_grad_norm_(twins, 40)
        optimizer.step()
        twin.step()
        assert_same([param.grad for param in params], given)
        torch.testing.assert_close(optimizer.grad_norm, before)
        torch.testing.assert_close(twin.grad_norm, before.clamp_max(40))
    torch.testing.assert_close(params, twins, rtol=1e-4, atol=1e-5)
    assert (int(optimizer.clipped_steps), int(twin.clipped_steps)) == (2, 0)


@each_optimizer_in_torch
def test_nothing_is_read_from_the_device(make):
    assert second_step(partial(make, max_grad_norm=1), SHAPES).reads == 0


def test_the_readings_are_scalars_on_the_device():
    params = cases.parameters(SHAPES, device="meta")
    optimizer = PLAIN["adamw"](params, max_grad_norm=1)
    for _ in range(2):
        for reading in (optimizer.grad_norm, optimizer.clipped_steps):
            assert (reading.shape, reading.device.type) == ((), "meta")
        run(optimizer, params, [0])


class Probe:
    """Descent at a rate of 1 from 0 shows the gradients that the rule was given."""

    def __init__(self, shapes, limit, **options):
        self.params = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
        self.optimizer = stepfuse.NAG(self.params, lr=1, momentum=0, max_grad_norm=limit, **options)

    @torch.no_grad()
    def clipped(self, grads, order=None):
        for param, grad in zip(self.params, grads, strict=False):
            param.zero_().grad = grad
        for at in range(len(grads)) if order is None else order:
            self.optimizer.step_param(self.params[at])
        self.optimizer.step()
        return [-param.clone() for param in self.params]


_SIZES = st.sampled_from([None, 0, 1e-20, 1e-3, 1, 1, 30, 1e12, math.nan])


@settings(max_examples=20)
@given(st.lists(st.lists(_SIZES, min_size=5, max_size=5), min_size=3, max_size=8), st.randoms())
@pytest.mark.filterwarnings("ignore:.*has skipped")
def test_in_pieces_the_limit_is_never_passed_and_the_order_does_not_matter(steps, draw):
    probe, shuffled = Probe(SHAPES, 2.0), Probe(SHAPES, 2.0)
    for step, sizes in enumerate(steps):
        grads = [
            None if size is None else size * cases.noise(shape, at, step)
            for at, (shape, size) in enumerate(zip(SHAPES, sizes, strict=True))
        ]
        got = probe.clipped(grads)
        assert norm(got) <= 2.0
        assert_same(shuffled.clipped(grads, draw.sample(range(5), 5)), got)
        sound = [x for x in grads if x is not None and x.isfinite().all()]
        assert float(probe.optimizer.grad_norm) == pytest.approx(norm(sound), rel=1e-5, abs=1e-15)
    assert_same(snapshot(probe.optimizer), snapshot(shuffled.optimizer))


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_steady_run_at_a_tenth_of_the_limit_is_untouched_after_five_steps(backend):
    """One tensor has most of the norm, some next to none, one is often idle and one starts late."""
    draw, sizes = random.Random(0), [10, *(10 ** (-at / 30) for at in range(297)), 1, 1]
    probe = Probe([(4,)] * len(sizes), 1.0, backend=backend)
    for step in range(30):
        grads = [
            x * draw.uniform(0.5, 2) * cases.noise((4,), at, step) for at, x in enumerate(sizes)
        ]
        grads[-1], grads[-2] = grads[-1] * (step > 1), grads[-2] * (step % 7 == 0)
        scale = 0.1 / norm(grads)
        grads = [grad * scale for grad in grads]
        got = probe.clipped(grads, [0])
        if step == 4:
            early = int(probe.optimizer.clipped_steps)
        elif step > 4:
            assert_same(got, grads)
    assert probe.optimizer.clipped_steps == early


@each_backend
def test_a_run_above_the_limit_uses_nearly_all_of_it_and_a_spike_takes_little_from_the_rest(
    backend,
):
    probe, sizes = Probe(SHAPES, 1.0, backend=backend), [1, 0.1, 30, 2, 1]
    grads = [size * cases.noise(shape, 1) for size, shape in zip(sizes, SHAPES, strict=True)]
    for _ in range(2):
        steady = probe.clipped(grads)
    exact = [grad / norm(grads) for grad in grads]
    assert norm(map(torch.sub, steady, exact)) < 0.15
    assert 0.97 < norm(steady) <= 1
    probe.clipped([1e9 * grads[0], *grads[1:]])
    assert norm(probe.clipped(grads)[1:]) > 0.65 * norm(steady[1:])
    assert probe.optimizer.clipped_steps == 4


def fused_run(make, steps, saved=None, **options):
    params = cases.parameters(SHAPES)
    optimizer = make(cases.in_two_groups(params), fused_back_pass=True, **options)
    if saved is not None:
        torch._foreach_copy_([param.data for param in params[::2] + params[1::2]], saved["params"])
        optimizer.load_state_dict(saved)
    for step in steps:
        grads = (cases.gradient(param, at, step) for at, param in enumerate(params))
        sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
        optimizer.step()
    return optimizer


@each_optimizer
def test_fused_clipping_resumes_exactly_whatever_the_bucket(make):
    whole = fused_run(make, range(4), max_grad_norm=3, bucket_size=1)
    half = saved_and_loaded(snapshot(fused_run(make, range(2), max_grad_norm=3, bucket_size=10**6)))
    assert_same(snapshot(fused_run(make, range(2, 4), half)), snapshot(whole))
    assert whole.clipped_steps == 4


@pytest.mark.parametrize(("given", "wanted"), [(None, 3), (5, 5), (0, 0)])
def test_a_limit_that_is_given_wins_over_a_saved_one(given, wanted):
    saved = snapshot(fused_run(PLAIN["adamw"], range(2), max_grad_norm=3))
    optimizer = fused_run(PLAIN["adamw"], range(2), saved, max_grad_norm=given)
    optimizer.add_param_group({"params": cases.parameters([(2,)])})
    assert [group["max_grad_norm"] for group in optimizer.param_groups] == [wanted] * 3
    assert copy.deepcopy(optimizer).clipped_steps == (4 if wanted else 2)


def test_loading_an_earlier_state_forgets_the_later_shares():
    start = snapshot(fused_run(PLAIN["nag"], (), max_grad_norm=3))
    optimizer = fused_run(PLAIN["nag"], range(2), max_grad_norm=3)
    optimizer.load_state_dict(start)
    assert (optimizer.clipped_steps, optimizer.param_groups[0]["grad_shares"]) == (0, [])


@pytest.mark.parametrize("limit", [-1, math.nan, "1.0", True])
def test_a_bad_limit_is_refused_by_name(limit):
    with pytest.raises(ValueError, match="max_grad_norm must be a number, 0 or more"):
        PLAIN["adamw"](cases.parameters(), max_grad_norm=limit)


def test_a_group_cannot_have_a_limit_of_its_own():
    with pytest.raises(ValueError, match="cannot be set for one group"):
        PLAIN["adamw"]([{"params": cases.parameters(), "max_grad_norm": 1}])


def test_without_the_guard_or_a_limit_the_norm_is_not_known():
    params = cases.parameters()
    for limit, known in ((None, False), (math.inf, True)):
        optimizer = PLAIN["adamw"](params, skip_nonfinite=False, max_grad_norm=limit)
        run(optimizer, params, [0])
        assert (optimizer.grad_norm > 0) == known != optimizer.grad_norm.isnan()
