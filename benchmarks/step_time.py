"""Times one step of each optimizer beside the published one, in turns within one run."""

from __future__ import annotations

import argparse
import logging
import math
import platform
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import published
import shape_sets
import stepfuse

Make = Callable[[list[torch.nn.Parameter]], Any]


class Case(NamedTuple):
    ours: Make
    theirs: Make
    dtype: torch.dtype = torch.float32
    most_elements: float = 1.2e8  # both sides' weights, gradients and state must fit in memory
    largest: float = math.inf  # Kron takes seconds over each of the largest tensors


_NAG = {"lr": 1e-3, "momentum": 0.9}
_ONE_DIAG = {"memory_save_mode": "one_diag"}
CASES = {
    "adamw": Case(stepfuse.AdamW, published.adamw),
    "adamw-bf16": Case(stepfuse.AdamW, published.adamw, torch.bfloat16),
    "adamw-fused": Case(stepfuse.AdamW, partial(published.adamw, fused=True)),
    "lion": Case(stepfuse.Lion, published.lion),
    "auto": Case(stepfuse.Auto, published.prodigy),
    "auto-bf16": Case(stepfuse.Auto, published.prodigy, torch.bfloat16),
    "prodigy": Case(stepfuse.ProdigyPlusScheduleFree, published.prodigy),
    "prodigy-bf16": Case(stepfuse.ProdigyPlusScheduleFree, published.prodigy, torch.bfloat16),
    "prodigy-classic": Case(stepfuse.Prodigy, published.classic_prodigy),
    # Every one of Kron's first 500 steps fits the factors.
    "kron-one_diag": Case(
        partial(stepfuse.Kron, **_ONE_DIAG),
        partial(published.kron, **_ONE_DIAG),
        most_elements=3e7,
        largest=4.2e6,
    ),
    "kron": Case(stepfuse.Kron, published.kron, most_elements=2e6, largest=1.7e6),
    "adan": Case(stepfuse.DAdaptAdan, published.adan),
    "adafactor": Case(stepfuse.Adafactor, published.adafactor),
    "nag-foreach": Case(
        partial(stepfuse.NAG, **_NAG), partial(torch.optim.SGD, **_NAG, nesterov=True, foreach=True)
    ),
    "nag-fairseq": Case(partial(stepfuse.NAG, **_NAG), partial(published.nag, **_NAG)),
}
_GROWN = ("prodigy", "prodigy-classic", "kron-one_diag", "adan", "adafactor", "nag-foreach")


def medians(steps: list[Callable[[], Any]], seconds: float, device: str) -> list[float]:
    """Each function's median time in ms, after a first call that makes its state."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for step in steps:
        step()
    times: list[list[float]] = [[] for _ in steps]
    end = time.perf_counter() + seconds
    while len(times[0]) < 2 or (time.perf_counter() < end and len(times[0]) < 40):
        for step, record in zip(steps, times, strict=True):
            wait()
            start = time.perf_counter()
            step()
            wait()
            record.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(record) for record in times]


def compare(name: str, case: Case, seconds: float, device: str) -> str:
    sizes = shape_sets.shapes(name, case.most_elements, case.largest)
    steps = [make(shape_sets.parameters(sizes, case.dtype, device)).step for make in case[:2]]
    ours, theirs = medians(steps, seconds, device)
    return f"{_size(sizes)} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x"


def yardsticks(name: str, seconds: float, device: str) -> str:
    sizes = shape_sets.shapes(name, Case._field_defaults["most_elements"])
    params = shape_sets.parameters(sizes, device=device)
    source = torch.ones(sum(param.numel() for param in params), device=device)
    steps = [torch.optim.AdamW(params, fused=True).step, partial(source.clone().copy_, source)]
    adamw, copy = medians(steps, seconds, device)
    return f"On {_size(sizes)}: fused AdamW {adamw:.1f} ms, one copy of the weights {copy:.1f} ms."


def growth(name: str, case: Case, seconds: float, device: str) -> str:
    sizes = shape_sets.shapes(name, case.most_elements / 10, case.largest)
    steps = [case.ours(shape_sets.parameters(sizes * n, case.dtype, device)).step for n in (1, 10)]
    once, tenfold = medians(steps, seconds, device)
    return f"{tenfold / once:.1f}x"


def _size(sizes: list[tuple[int, ...]]) -> str:
    return f"{len(sizes)} tensors, {sum(map(math.prod, sizes)) / 1e6:.0f} M"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=shape_sets.SETS, default=[*shape_sets.SETS])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--seconds", type=float, default=6, help="time to spend on each row")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", "Kron's factors")

    hardware = torch.cuda.get_device_name() if args.device == "cuda" else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in args.sets:
        print(f"\n{name}\n\n| Case | Size | stepfuse, ms | Published, ms | Ratio |")
        print("|---|---|---|---|---|")
        for label in args.cases:
            row = compare(name, CASES[label], args.seconds, args.device)
            print(f"| {label} | {row} |", flush=True)
        print("\n" + yardsticks(name, args.seconds, args.device), flush=True)
        if name == "sd15_lora_r16":
            each = (
                f"{x} {growth(name, CASES[x], 2, args.device)}" for x in args.cases if x in _GROWN
            )
            print("Time at ten times the tensors: " + ", ".join(each), flush=True)


if __name__ == "__main__":
    main()
