"""Trains every optimizer on three small real tasks, beside a tuned AdamW.

Settings are searched on one seed, and the results come from three others. Run it again to
continue after an interruption; delete a run's file to repeat it.
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

import torch

from . import clipping, costs, eight_bits, report, search
from .contenders import BASELINE, CONTENDERS
from .runs import TASKS, Runs

_SEARCH_SEED, _FINAL_SEEDS = 0, (1, 2, 3)
_CLIPPED, _CLIPPING_SEEDS = "language_model", (1, 2, 3, 4, 5)
_FILES = ("train.de", "train.en", "valid.de", "valid.en")


def measure(runs: Runs, name: str) -> report.Result:
    settings = search.best(
        CONTENDERS[name], lambda settings: runs.curve(name, settings, _SEARCH_SEED)[-1].loss
    )
    return report.Result(settings, [runs.curve(name, settings, seed) for seed in _FINAL_SEEDS])


def main() -> None:
    parser = argparse.ArgumentParser("make quality", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of Multi30k")
    parser.add_argument("--out", type=Path, default=Path("build/quality"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--optimizers", nargs="+", choices=CONTENDERS, default=[*CONTENDERS])
    args = parser.parse_args()
    if missing := [name for name in _FILES if not (args.data / name).is_file()]:
        parser.error(
            f"{args.data} has no {', '.join(missing)}. Set DATA to a folder of Multi30k's "
            "tokenised text; docs/which-optimizer.md says where to get it."
        )
    from .chart import draw  # needs the `quality` extra, so fail before the training

    logging.disable(logging.INFO)
    torch.set_num_threads(1)  # so that CPU time is comparable between optimizers
    torch.set_flush_denormal(True)  # a CPU is slow on these, and a softmax makes many

    names = list(dict.fromkeys([BASELINE, *args.optimizers]))
    results, packed = {}, ""
    for task in args.tasks:
        runs, results[task] = Runs(task, args.data, args.out), {}
        for count, name in enumerate(names, 1):
            print(f"{task}: {name} ({count} of {len(names)})", flush=True)
            results[task][name] = measure(runs, name)
        best = {name: result.settings for name, result in results[task].items()}
        packed += f"\n## {task}, in 8 bits\n\n{eight_bits.table(runs, best, _FINAL_SEEDS)}\n"
        if task == _CLIPPED:
            packed += f"\n## {task}, clipped\n\n{clipping.table(runs, _CLIPPING_SEEDS)}\n"
    tables = "\n".join(f"## {task}\n\n{report.table(each)}\n" for task, each in results.items())
    tables += f"{packed}\n## Costs\n\n{costs.table(names)}\n"
    (args.out / "results.md").write_text(tables, encoding="utf-8")
    draw(results, args.out / "quality.png")
    print(f"\n{tables}\nWrote results.md and quality.png in {args.out}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("\nInterrupted. The same command continues from this run.") from None
