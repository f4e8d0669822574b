"""``python -m kohya_hooks SCRIPT ...``: runs a script of Kohya's, for what it would refuse first.

That is ``--fused_backward_pass``, and ``optimizer_args`` that its parser cannot read.
"""

from __future__ import annotations

import functools
import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

from . import _arguments
from ._report import logger

_USAGE = """\
usage: python -m kohya_hooks SCRIPT [its arguments]
   or: accelerate launch [its options] -m kohya_hooks SCRIPT [its arguments]"""


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(_USAGE)
    script = Path(sys.argv[1])
    if not script.is_file() or not script.with_name("library").is_dir():
        sys.exit(f"{script} is not a script in an sd-scripts folder.\n{_USAGE}")
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(script.resolve().parent))
    train_util: Any = importlib.import_module("library.train_util")
    original = train_util.get_optimizer

    @functools.wraps(original)
    def get_optimizer(args: Any, *rest: Any, **kwargs: Any) -> Any:
        if (args.optimizer_type or "").startswith("kohya_hooks."):
            prepare(args)
        return original(args, *rest, **kwargs)

    train_util.get_optimizer = get_optimizer
    runpy.run_path(str(script), run_name="__main__")


def prepare(args: Any) -> None:
    """Rewrite the trainer's settings into a form that Kohya passes on to us."""
    options, repairs = _arguments.parse(args.optimizer_args)
    for repair in repairs:
        logger.warning("optimizer_args: reading %s as %s.", *repair)
    if args.fused_backward_pass:
        # With the flag on, Kohya would install its own Adafactor and never call step().
        args.fused_backward_pass = False
        options["fused_back_pass"] = True
    args.optimizer_args = [_arguments.written(key, value) for key, value in options.items()]
