"""``python -m kohya_hooks SCRIPT ...``: runs a script of Kohya's, for what it would refuse first.

That is ``--fused_backward_pass``, and ``optimizer_args`` that its parser cannot read.
"""

from __future__ import annotations

import importlib.util
import runpy
import sys
from pathlib import Path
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
    folder = script.resolve().parent
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(folder))
    if script.is_file() and (folder / "library").is_dir():
        owners = _sd_scripts_modules(folder)
    elif not script.is_file() or not importlib.util.find_spec("musubi_tuner"):
        sys.exit(
            f"{script} is not a script in an sd-scripts folder, nor one of an installed "
            f"musubi-tuner. If it is a trainer of another layout, run it without the launcher. "
            f"{_WITHOUT_IT}.\n{_USAGE}"
        )
    else:
        owners = [_musubi_trainer()]
    _run_patched(script, [owner for owner in owners if hasattr(owner, "get_optimizer")])


def _sd_scripts_modules(folder: Path) -> list[Any]:
    names = [name for name in _HOMES if (folder / "library" / f"{name}.py").is_file()]
    return [importlib.import_module(f"library.{name}") for name in names]


def _musubi_trainer() -> Any:
    """The base class of its trainers, which earlier versions keep in HunyuanVideo's script."""
    for home in ("training.trainer_base", "hv_train_network"):
        if importlib.util.find_spec(f"musubi_tuner.{home.split('.')[0]}"):
            return getattr(importlib.import_module(f"musubi_tuner.{home}"), "NetworkTrainer", None)
    return None


def _run_patched(script: Path, owners: list[Any]) -> None:
    folder = script.resolve().parent
    if not owners:
        sys.exit(
            f"The launcher cannot find get_optimizer in {version_in(folder)}. Run the script "
            f"without the launcher. {_WITHOUT_IT}."
        )
    patch = Patch("get_optimizer", folder, _UNPATCHED)
    for owner in owners:
        patch.apply(owner, _get_optimizer)
    # Without this, a run that went round the patch would say so only when it ended.
    register_optimizer_step_pre_hook(lambda *_: patch.report_if_unused())
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:
        patch.report_if_unused()
        raise
    patch.report_if_unused()


def _get_optimizer(original: Any, *given: Any, **named: Any) -> Any:
    """It is a function in sd-scripts, and a method in musubi-tuner."""
    args = next(x for x in (*given, *named.values()) if hasattr(x, "optimizer_type"))
    if (args.optimizer_type or "").startswith("kohya_hooks."):
        prepare(args)
    return original(*given, **named)


def prepare(args: Any) -> None:
    """Rewrite the trainer's settings into a form that Kohya passes on to us."""
    options, repairs = _arguments.parse(args.optimizer_args)
    for repair in repairs:
        logger.warning("optimizer_args: reading %s as %s.", *repair)
    if getattr(args, "fused_backward_pass", False):  # musubi-tuner's LoRA scripts lack it
        # With the flag on, Kohya would install its own Adafactor and never call step().
        args.fused_backward_pass = False
        options["fused_back_pass"] = True
    args.optimizer_args = [_arguments.written(key, value) for key, value in options.items()]
