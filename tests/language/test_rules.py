"""What a rule means, how it prints, and what is refused when it is traced."""

import math

import pytest
import torch

from stepfuse._language.operations import RuleError
from stepfuse._language.printer import Listing
from stepfuse._language.reference import interpret
from stepfuse._language.rule import Rule
from stepfuse._language.values import call

F32 = torch.float32
GRAD = torch.tensor([[0.25, 1.0, 4.0], [9.0, 0.5, 2.0]], dtype=torch.float64)


def traced(formulas, guard=False):
    def rule(t, c):
        formulas(t, c)

    return Rule(rule, {"flag": True}, ("lr",), ("total",), guard).trace((2, 3), F32)


def outcome(formulas, grad=GRAD, state=None, guard=False):
    return interpret(traced(formulas, guard), torch.ones(2, 3), grad, state or {}, {"lr": 0.5})


@pytest.mark.parametrize(
    "formula",
    [
        lambda g: g**2,
        lambda g: g**3,
        lambda g: g**0.5,
        lambda g: g**-0.5,
        lambda g: g**-1.5,
        lambda g: -g,
        lambda g: g.square(),
        lambda g: abs(1 - g),
        lambda g: 2 / g,
        lambda g: (g >= 1) * g,
        lambda g: (g <= 1) * g,
        lambda g: g.norm() + g.mean() - g.sum() * g,
    ],
)
def test_a_formula_means_what_it_does_in_torch(formula):
    got = outcome(lambda t, c: t.store(t.param, formula(t.grad))).param
    torch.testing.assert_close(got, formula(GRAD))


def test_an_axis_may_count_from_the_end():
    got = outcome(lambda t, c: t.store(t.param, t.grad.mean(-1))).param
    torch.testing.assert_close(got, GRAD.mean(-1, keepdim=True).expand(2, 3))


def test_a_store_does_not_change_what_the_rule_reads():
    def delay(t, c):
        last, before = t.state("last", F32), t.state("before", F32)
        t.store(last, t.grad)
        t.store(before, last)

    state = {}
    for step in (1, 2, 3):
        state = outcome(delay, torch.full((2, 3), step), state).state
    assert [state[key].unique().tolist() for key in ("last", "before")] == [[3], [2]]


def test_shares_of_one_sum_add_up_and_the_guard_holds_everything_back():
    def formulas(t, c):
        t.store(t.param, t.param - c.lr)
        t.add_to("total", t.grad.sum())
        t.add_to("total", c.lr)
        t.count("total", when=c.lr > 1)

    good, bad = (outcome(formulas, grad, guard=True) for grad in (GRAD, GRAD * math.nan))
    assert good.sums.pop("grad norm") == pytest.approx(float(GRAD.norm()))
    assert bad.sums.pop("grad norm") == 0
    assert (good.sums, good.param.mean()) == ({"nonfinite": 0, "total": 17.25}, 0.5)
    assert (bad.sums, bad.param.mean()) == ({"nonfinite": 1, "total": 0}, 1)


def test_a_call_gets_stacks_and_changes_its_buffer():
    def formulas(t, c):
        seen = t.buffer("seen", F32, (2, 2), 1.0)
        t.store(t.param, call(lambda g, seen: seen.add_(g @ g.mT) @ g, t.grad, seen))

    got = outcome(formulas)
    torch.testing.assert_close(got.state["seen"], 1 + GRAD @ GRAD.T)
    torch.testing.assert_close(got.param, (1 + GRAD @ GRAD.T) @ GRAD)


def test_a_rule_prints():
    def formulas(t, c):
        rows = t.state("rows", F32, (2, 1))
        t.store(t.param, t.param - c.lr * t.store(rows, t.grad.mean(1), when=c.lr > 0))
        t.add_to("total", rows.sum())

    assert str(Listing(traced(formulas))).splitlines() == [
        "%0: 2x1 = axis_mean(grad, (1,))",
        "%1: 1x1 = greater(c.lr, 0)",
        "%2: 2x1 = mul(%0, c.lr)",
        "%3: 2x3 = sub(param, %2)",
        "%4: 1x1 = sum(state['rows'])",
        "state['rows'] <- %0 if %1",
        "param <- %3",
        "sum['total'] += %4",
    ]


WRONG = {
    "branch on its flags": lambda t, c: t.grad.sum() > 0 or None,
    "reads 'rate'": lambda t, c: c.rate,
    "stores the parameter twice": lambda t, c: [t.store(t.param, x) for x in (t.grad, -t.grad)],
    "other than t.param": lambda t, c: t.store(t.param * 2, t.grad),
    "stores or adds 0.0": lambda t, c: t.store(t.param, 0.0),
    "more or other elements than 's'": lambda t, c: t.store(t.scalar_state("s"), t.grad),
    "other elements than the parameter": lambda t, c: t.store(t.param, t.grad.every(2)),
    "condition that is not a scalar": lambda t, c: t.store(t.param, t.grad, t.grad > 0),
    "For a flag, use `if`": lambda t, c: t.store(t.param, t.grad, c.flag),
    "its sums are": lambda t, c: t.add_to("other", t.grad.sum()),
    "more than a scalar": lambda t, c: t.add_to("total", t.grad),
    "reduces a scalar": lambda t, c: t.add_to("total", c.lr.sum()),
    "mixes the shapes": lambda t, c: t.store(t.param, t.grad + t.grad.every(3)),
    # This sample has the shape of a row.
    "mixes a sample": lambda t, c: t.store(t.param, t.grad + t.grad.every(2)),
    "samples a value": lambda t, c: t.add_to("total", t.grad.mean(0).every(2).sum()),
    "sample, which has no axes": lambda t, c: t.add_to("total", t.grad.every(2).mean(1)),
    "declared twice": lambda t, c: (t.state("m", F32), t.state("m", torch.bfloat16)),
    "length 1 or the parameter's": lambda t, c: t.add_to("total", t.state("m", F32, (2, 2)).sum()),
    "is stochastic": lambda t, c: t.store(t.param, t.state("m", F32, (2, 1), stochastic=True)),
    "only a call may use": lambda t, c: t.store(t.param, -t.buffer("b", F32, (2, 3), 0.0)),
    "has the operand tensor": lambda t, c: t.store(t.param, t.grad + torch.ones(())),
    "not among the rule's numbers": lambda t, c: t.store(t.param, t.number("rate")),
    "multiple of 0.5": lambda t, c: t.grad**c.lr,
}


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_rule_is_refused_when_it_is_traced(cause, guard):
    with pytest.raises(RuleError, match=cause):
        traced(WRONG[cause], guard)


def test_a_rule_that_returns_its_update_is_refused():
    rule = Rule(lambda t, c: t.param - c.lr * t.grad, {}, ("lr",))
    with pytest.raises(RuleError, match=r"would train nothing.*t\.store"):
        rule.trace((2, 3), F32)


def test_a_refusal_shows_the_line_at_fault():
    with pytest.raises(RuleError, match=r"(?s)^%1 mixes.*\n%1: 2x3 = add\(grad, %0\)"):
        traced(WRONG["mixes a sample"])
