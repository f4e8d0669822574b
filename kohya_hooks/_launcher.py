"""``python -m kohya_hooks SCRIPT ...``: runs a script of Kohya's, for what it would refuse first.

That is ``--fused_backward_pass``, and ``optimizer_args`` that its parser cannot read.
"""

from __future__ import annotations

import importlib
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _arguments
from ._patches import Patch, version_in
from ._report import logger

_USAGE = """\
usage: python -m kohya_hooks SCRIPT [its arguments]
   or: accelerate launch [its options] -m kohya_hooks SCRIPT [its arguments]"""
# 0.11 defines it in the first, and keeps the name in the second, where earlier versions define it.
_HOMES = ("optimizer", "train_util")
_WITHOUT_IT = 'To fuse, drop --fused_backward_pass and add "fused_back_pass=True" to optimizer_args'
_UNPATCHED = (
    "If the script got as far as its optimizer, --fused_backward_pass and optimizer_args reached "
    f"Kohya as they were typed. {_WITHOUT_IT}"
)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(_USAGE)
    script = Path(sys.argv[1])
    if not script.is_file() or not script.with_name("library").is_dir():
        sys.exit(f"{script} is not a script in an sd-scripts folder.\n{_USAGE}")
    sys.argv = sys.argv[1:]
    folder = script.resolve().parent
    sys.path.insert(0, str(folder))
    patch = Patch("get_optimizer", folder, _UNPATCHED)
    for module in _modules_with_get_optimizer(folder):
        patch.apply(module, _get_optimizer)
    # Without this, a run that went round the patch would say so only when it ended.
    register_optimizer_step_pre_hook(lambda *_: patch.report_if_unused())
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:
        patch.report_if_unused()
        raise
    patch.report_if_unused()


def _modules_with_get_optimizer(folder: Path) -> list[ModuleType]:
    names = [name for name in _HOMES if (folder / "library" / f"{name}.py").is_file()]
    modules = [importlib.import_module(f"library.{name}") for name in names]
    if found := [module for module in modules if hasattr(module, "get_optimizer")]:
        return found
    sys.exit(
        f"The launcher cannot find get_optimizer in {version_in(folder)}. Run the script without "
        f"the launcher. {_WITHOUT_IT}."
    )


def _get_optimizer(original: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
    if (args.optimizer_type or "").startswith("kohya_hooks."):
        prepare(args)
    return original(args, *rest, **kwargs)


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
