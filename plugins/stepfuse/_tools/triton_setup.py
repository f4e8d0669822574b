"""``stepfuse setup triton``: installs the release of Triton that suits the installed torch."""

from __future__ import annotations

import sys

from stepfuse._drivers.kernels.triton.runtime import requirement

from .errors import UserError
from .fairseq_setup import pip


def install() -> None:
    if sys.platform not in ("linux", "win32"):
        raise UserError("Triton is made for Linux and Windows only. stepfuse runs without it.")
    pip("install", requirement())
    print(f"Installed {requirement()}. `stepfuse doctor` tries it on your GPU.")


def undo() -> None:
    raise UserError("torch may need Triton too, so it is left. To remove it, use `pip uninstall`.")
