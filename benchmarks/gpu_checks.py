"""Runs tests/kernel_checks.py and the recorded traces on a device, without pytest.

Most of the time goes to compiling, so several processes share the work.
"""

from __future__ import annotations

import importlib
import json
import multiprocessing
import sys
import traceback
import types
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import kernel_checks as checks
from cases import ALL, PLAIN

_DTYPES = {"F32": torch.float32, "F64": torch.float64, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}


def _read_safetensors(path: str) -> dict[str, torch.Tensor]:
    data = bytearray(Path(path).read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: torch.frombuffer(
            data[start:][slice(*x["data_offsets"])], dtype=_DTYPES[x["dtype"]]
        ).view(x["shape"])
        for name, x in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def _recorded() -> types.ModuleType:
    # The traces' own reader imports safetensors, which a bare machine lacks.
    sys.modules["safetensors.torch"] = types.SimpleNamespace(load_file=_read_safetensors)
    return importlib.import_module("recorded")


def matches_the_trace(name: str, device: str) -> None:
    recorded = _recorded()
    case = recorded.CASES[name]
    got = recorded.replay.replay(case, recorded.maker(case, backend="triton"), device)
    faults = recorded.replay.compare(case, got)
    assert not faults, faults


def first_checks() -> list[partial[None]]:
    """Whether the kernels that most people would use are right. Without that no time matters."""
    names = ("adamw", "prodigy", "auto", "lion")
    found = [partial(checks.follows_torch, x, dtype) for x in names for dtype in checks.DTYPES[:2]]
    found += [partial(checks.packed_state_follows_float32, name) for name in names]
    return [*found, partial(checks.tf32_changes_no_bit, "auto")]


def other_checks(device: str) -> list[partial[None]]:
    found = [partial(checks.auto_takes_the_kernels, name, torch.bfloat16) for name in PLAIN]
    found += [partial(checks.a_step_never_waits_for_the_gpu, name) for name in PLAIN]
    found += [partial(checks.tf32_changes_no_bit, name) for name in checks.WITH_PRODUCTS[1:]]
    found += [partial(checks.rounding_is_unbiased_and_white)]
    found += [partial(checks.a_tensor_past_2_to_the_31)]
    anywhere = []
    for name in PLAIN:
        anywhere += [partial(checks.fusing_changes_no_bit, name, x) for x in checks.DTYPES[:2]]
        anywhere += [partial(checks.follows_torch, name, x) for x in checks.DTYPES[1:]]
        anywhere += [partial(checks.memory_changes_no_bit, name, torch.bfloat16)]
        anywhere += [partial(checks.packed_state_follows_float32, name)]
        anywhere += [partial(checks.resumes_on_other_backends, name)]
    anywhere += [partial(checks.follows_torch, name, torch.float32) for name in ALL]
    anywhere += [partial(matches_the_trace, name) for name in _recorded().CASES]
    if device == "cpu":
        return [x for x in anywhere if "nag" in x.args or "nag-base" in x.args]
    return found + anywhere


def _label(check: partial[None]) -> str:
    return f"{check.func.__name__}({', '.join(map(str, check.args))})"


def _run(check: partial[None], device: str) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # some checks feed bad gradients
    check(device=device)
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def failures(found: list[partial[None]], device: str, workers: int) -> Iterator[str]:
    """A report of each check that fails."""
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for check, future in [(check, pool.submit(_run, check, device)) for check in found]:
            error = future.exception()
            print("FAILED" if error else "ok", _label(check), file=sys.stderr, flush=True)
            if error:
                yield f"{_label(check)}\n{''.join(traceback.format_exception(error))}"
