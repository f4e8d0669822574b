"""Runs the kernels' checks and benchmarks on a GPU, and writes a table and a chart.

The most telling results come first, and each is written at once. It needs only torch and Triton:
nothing has to be installed, and nothing is downloaded.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PEERS = "prodigy-plus-schedule-free==2.0.1 timm==1.0.32 opt_einsum bitsandbytes"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    install = f"made by: pip install --no-deps --target FOLDER {PEERS}"
    parser.add_argument("--peers", type=Path, help=f"the published optimizers, {install}")
    parser.add_argument(
        "--out", type=Path, default=Path("build/gpu-report"), help="default: %(default)s"
    )
    parser.add_argument("--only", choices=("checks", "goals"), help="run one half")
    parser.add_argument(
        "--workers", type=int, default=min(12, os.cpu_count() or 1), help="processes for the checks"
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try this script on a CPU, on tiny tensors under Triton's interpreter",
    )
    return parser.parse_args()


def main() -> None:
    args = arguments()
    sys.path[:0] = [str(x) for x in (ROOT / "plugins", ROOT / "tests", args.peers) if x]
    if args.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    import torch

    import gpu_checks
    import gpu_goals
    from bar_chart import bar_chart
    from stepfuse._drivers.kernels.trial import device_fault
    from stepfuse._drivers.kernels.triton.target import TRITON

    device = "cpu" if args.rehearse else "cuda"
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU. To try the script itself, pass --rehearse.")
    if reason := device_fault(TRITON, torch.device(device)):
        sys.exit(f"Triton cannot run here: {reason}.")
    missing = [x for x in ("prodigyplus", "timm") if not importlib.util.find_spec(x)]
    if args.only != "checks" and missing:
        sys.exit(f"{missing[0]} is not installed. Pass --peers (see --help), or --only checks.")

    card = (
        "A rehearsal on a CPU: no figure means anything"
        if args.rehearse
        else torch.cuda.get_device_name()
    )
    versions = f"torch {torch.__version__}, Triton {importlib.import_module('triton').__version__}"
    args.out.mkdir(parents=True, exist_ok=True)
    failures: list[str] = []
    with open(args.out / "report.md", "w", encoding="utf-8") as file:

        def write(text: str) -> None:
            for stream in (file, sys.stdout):
                print(text, file=stream, flush=True)

        def check(title: str, found: list[Any]) -> None:
            write(f"## {title}\n")
            before = len(failures)
            for failure in gpu_checks.failures(found, device, args.workers):
                failures.append(failure)
                write(f"```\n{failure}```\n")
            write(f"{len(found) - len(failures) + before} of {len(found)} checks passed.\n")

        write(f"# {card}\n\n{versions}\n")
        if args.only != "goals":
            check("The main kernels", gpu_checks.first_checks())
        if args.only != "checks":
            write("## Goals\n\n| Measure | Result | Goal | Met | From |\n|---|---|---|---|---|")
            bars = []
            for measure in gpu_goals.measures(device):
                try:
                    for goal in measure():
                        met = "yes" if goal.share >= 1 else "no"
                        write(
                            f"| {goal.name} | {goal.result} | {goal.aim} | {met} | {goal.detail} |"
                        )
                        bars.append((goal.name, goal.share, goal.result))
                        (args.out / "goals.svg").write_text(bar_chart(card, bars), encoding="utf-8")
                except Exception as error:  # the other goals are still worth having
                    traceback.print_exc()
                    failures.append(repr(error)[:200])
                    write(f"| A measure failed | | | no | `{failures[-1]}` |")
            write("\n![Each result as a share of its goal](goals.svg)\n")
        if args.only != "goals":
            check("Everything else", gpu_checks.other_checks(device))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
