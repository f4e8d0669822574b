import pytest
import torch

from marks import SLOW_KERNELS, thorough_unless
from recorded import CASES, maker
from traces import replay

_QUICK = ("pp2-base", "nag-base")
WIDE = [name for name, case in CASES.items() if "wide" in case["tolerance"]]


def on_native(name):
    """Most of Kron's step is in torch anyway, and most of 1.9's options repeat those of 2.0."""
    is_quick = name.endswith("-base") or not name.startswith(("kron-", "pp1-"))
    return thorough_unless(is_quick, name, "native")


def on_triton(name):
    """Under the interpreter. `tests/gpu` has every trace on the compiled kernels."""
    return pytest.param(name, "triton", marks=pytest.mark.kernels)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "torch") for name in CASES), *map(on_native, CASES), *map(on_triton, _QUICK)],
)
def test_matches_the_release(name, backend):
    case = CASES[name]
    assert replay.compare(case, replay.replay(case, maker(case, backend=backend))) == []


@pytest.mark.parametrize(
    "backend",
    [
        "torch",
        pytest.param("native", marks=pytest.mark.thorough),
        pytest.param("triton", marks=SLOW_KERNELS),
    ],
)
@pytest.mark.parametrize("name", WIDE)
def test_matches_the_release_with_wide_statistics(name, backend):
    case = CASES[name]
    got = replay.replay(case, maker(case, stats_dtype=torch.float32, backend=backend))
    assert replay.compare(case, got, "wide") == []


def test_kron_balances_its_factors():
    case, made = CASES["kron-base"], []

    def make(*args):
        made.append(maker(case)(*args))
        return made[0]

    replay.replay(case, make)
    stored = replay.load_file(f"{case['folder']}/kron-base.safetensors")
    names = [name for group in case["groups"] for name in group["params"]]
    params = [param for group in made[0].param_groups for param in group["params"]]
    factors = {key: value for key, value in stored.items() if "factors/" in key}
    assert len(factors) > len(names)
    for key, want in factors.items():
        name, axis = key.split("/")[-2:]
        got = made[0].state[params[names.index(name)]]["Q"][int(axis)]
        assert (got - want).norm() <= 1e-4 * want.norm(), key
