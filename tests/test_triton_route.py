"""The rules, unchanged, as Triton kernels: run under the interpreter and compiled for a GPU."""

import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cases
from stepfuse import NAG, Adafactor
from stepfuse._engine.trace import Trace
from triton_driver import Kernel

pytest.importorskip("triton", minversion="3.6")

SHAPES = [(40, 20), (18, 100), (70, 33), (17, 17)]
RULES = {
    "adafactor": lambda params: Adafactor(params),
    "adafactor-momentum": lambda params: Adafactor(
        params, lr=0.01, betas=(0.9,), caution=True, weight_decay=0.1
    ),
    "nag": lambda params: NAG(params, lr=0.02, momentum=0.9, weight_decay=0.1),
}


def traced(optimizer, shape):
    coefficients = optimizer._coefficients(optimizer.param_groups[0], 1)
    trace = Trace(shape, torch.float32, guard=True)
    numbers = {name: trace.number(name) for name in coefficients.numbers}
    optimizer._rule(trace, SimpleNamespace(**coefficients.flags, **numbers))
    return trace


def interpret(name, folder):
    params, ours = cases.parameters(SHAPES), cases.parameters(SHAPES)
    optimizer = RULES[name](params)
    kernel = Kernel(traced(optimizer, SHAPES[0]))
    function = kernel.load(folder / "kernel.py")
    members = [
        {"param": param.detach()}
        | {key: torch.zeros(s.shape) for key, s in traced(optimizer, shape).states.items()}
        for param, shape in zip(ours, SHAPES, strict=True)
    ]
    for step in range(1, 6):
        for index, (param, member) in enumerate(zip(params, members, strict=True)):
            param.grad = member["grad"] = cases.gradient(param, index, step)
        if step == 3:
            params[1].grad[3, 4] = math.nan
        numbers = optimizer._coefficients(optimizer.param_groups[0], step).numbers
        kernel.launch(function, members, numbers)
        optimizer.step()
    for got, want, start in zip(ours, params, cases.parameters(SHAPES), strict=True):
        assert (got - want).norm() < 1e-4 * (want - start).norm()


@pytest.mark.parametrize("name", RULES)
def test_one_launch_updates_mixed_shapes_as_the_torch_driver_does(name, tmp_path):
    # Triton chooses its interpreter when it is imported.
    command = [sys.executable, __file__, name, tmp_path]
    subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("name", RULES)
def test_the_same_source_compiles_for_a_gpu(name, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = Kernel(traced(RULES[name](cases.parameters(SHAPES)), SHAPES[0]))
    signature = {"table": "*i64", "numbers": "*fp32"}
    source = triton.compiler.ASTSource(kernel.load(tmp_path / "kernel.py"), signature)
    assert ".target sm_90" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]


if __name__ == "__main__":
    interpret(sys.argv[1], Path(sys.argv[2]))
