"""Replay a recorded optimizer trace and compare the outcome with the recording.

    for case in load_cases("tests/traces"):
        got = replay(case, lambda groups, kwargs, draws: MyOptimizer(groups, **kwargs))
        assert not compare(case, got)

README.md describes the files, the test problem and the error measure.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

Case = dict[str, Any]
Tensors = dict[str, torch.Tensor]


class Draws:
    """Stand-ins for Kron's random draws. Each answer is for the step now being taken."""

    def __init__(self, case: Case, problem: Tensors, params: Tensors) -> None:
        self.step = 0
        self._case = case
        self._problem = problem
        self._names = {id(p): name for name, p in params.items()}

    def _row(self, kind: str, param: torch.Tensor) -> torch.Tensor:
        bank = self._problem[f"{kind}/{self._names[id(param)]}"]
        return bank[(self.step - 1) % len(bank)]

    def probe(self, param: torch.Tensor) -> torch.Tensor:
        """The Gaussian probe: float32, in the parameter's shape."""
        return self._row("probe", param).float() / 32

    def balance(self, param: torch.Tensor) -> bool:
        """Whether the 1-in-100 balancing coin came up."""
        return self.step in self._case["balance_steps"]

    def uniform(self, param: torch.Tensor) -> float:
        """The number in [0, 1) used by stochastic weight decay."""
        return float(self._row("uniform", param))


MakeOptimizer = Callable[[list[dict[str, Any]], dict[str, Any], Draws], Any]


def load_cases(folder: str | Path) -> list[Case]:
    """Read ``cases.json``; each case remembers its folder."""
    cases = json.loads((Path(folder) / "cases.json").read_text(encoding="utf-8"))
    return [{**case, "folder": str(folder)} for case in cases]


def _load(case: Case, stem: str) -> Tensors:
    return load_file(str(Path(case["folder"]) / f"{stem}.safetensors"))


def _decode(options: dict[str, Any]) -> dict[str, Any]:
    decoded = dict(options)
    for key, value in options.items():
        if isinstance(value, list):
            decoded[key] = tuple(value)
        elif key.endswith("_dtype") and value is not None:
            decoded[key] = getattr(torch, value)
    return decoded


def _initial(case: Case, problem: Tensors) -> Tensors:
    dtype = getattr(torch, case["dtype"])
    names = [name for group in case["groups"] for name in group["params"]]
    return {n: (problem[f"init/{n}"].double() * case["init_scale"]).to(dtype) for n in names}


def gradient(problem: Tensors, name: str, value: torch.Tensor, step: int) -> torch.Tensor:
    """Gradient at ``value`` on ``step`` (counted from 1), in float64 on the CPU."""
    row = (step - 1) % len(problem["gain"])
    error = value.detach().cpu().double() - problem[f"target/{name}"].double()
    noise = problem[f"noise/{name}"][row].double() / 1024
    return problem["gain"][row].double() * problem[f"curvature/{name}"].double() * (error + noise)


def replay(case: Case, make_optimizer: MakeOptimizer, device: str = "cpu") -> Tensors:
    """Run ``make_optimizer(groups, kwargs, draws)`` through the case; return what it did."""
    problem = _load(case, "problem")
    params: Tensors = {
        name: torch.nn.Parameter(value.to(device))
        for name, value in _initial(case, problem).items()
    }
    groups = [
        {"params": [params[name] for name in group["params"]], **_decode(group["options"])}
        for group in case["groups"]
    ]
    draws = Draws(case, problem, params)
    optimizer = make_optimizer(groups, _decode(case["kwargs"]), draws)
    base_lrs = [group["lr"] for group in optimizer.param_groups]
    out: Tensors = {}
    d_rows = []

    def snapshot(label: str) -> None:
        out.update({f"{label}/{n}": p.detach().cpu().clone() for n, p in params.items()})

    for step in range(1, case["steps"] + 1):
        draws.step = step
        if case["lr_factors"] is not None:
            for group, lr in zip(optimizer.param_groups, base_lrs, strict=True):
                group["lr"] = lr * case["lr_factors"][step - 1]
        for name, p in params.items():
            missing = step in case["no_grad"].get(name, ())
            p.grad = None if missing else gradient(problem, name, p, step).to(p.dtype).to(device)
        optimizer.step()
        for method in case["calls"].get(str(step), ()):
            getattr(optimizer, method)()
        if case["has_d"]:
            d_rows.append([float(group["d"]) for group in optimizer.param_groups])
        if step in case["snapshots"]:
            snapshot(f"step{step}")
    if case["has_eval"]:
        optimizer.eval()
        snapshot("eval")
    if case["has_d"]:
        out["d"] = torch.tensor(d_rows, dtype=torch.float64)
    return out


def expected(case: Case, reference: str = "release") -> Tensors:
    """The recording, with the same keys that `replay` returns."""
    if reference not in case["tolerance"]:
        raise KeyError(f"{case['name']} has only these references: {list(case['tolerance'])}")
    prefix = f"{reference}/"
    stored = _load(case, case["name"])
    return {key[len(prefix) :]: value for key, value in stored.items() if key.startswith(prefix)}


def _rms(x: torch.Tensor) -> float:
    return float(x.double().square().mean().sqrt())


def errors(case: Case, got: Tensors, want: Tensors) -> dict[str, float]:
    """Relative error per key of ``want``; infinite if missing, misshapen or not finite."""
    start = _initial(case, _load(case, "problem"))
    found = {}
    for key, ref in want.items():
        if key not in got or got[key].shape != ref.shape or not got[key].isfinite().all():
            found[key] = math.inf
        elif key == "d":
            found[key] = float((got[key] / ref - 1).abs().max())
        else:
            label, name = key.split("/")
            moved = {n: want[f"{label}/{n}"].double() - x.double() for n, x in start.items()}
            pooled = _rms(torch.cat([m.flatten() for m in moved.values()]))
            scale = max(_rms(moved[name]), pooled / 4, 1e-30)
            slack = 4 * torch.finfo(torch.float32).eps * _rms(ref)
            found[key] = max(0.0, _rms(got[key].double() - ref.double()) - slack) / scale
    return found


def compare(case: Case, got: Tensors, reference: str = "release") -> list[str]:
    """One line for each quantity out of tolerance. An empty list is a pass."""
    failures = []
    for key, error in errors(case, got, expected(case, reference)).items():
        limit = case["tolerance"][reference]["d" if key == "d" else "params"]
        if not error <= limit:
            failures.append(f"{case['name']}: {key}: error {error:.3g} > {limit:.3g}")
    return failures
