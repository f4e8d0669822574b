"""``stepfuse setup triton``: installs the release of Triton that suits the installed torch."""

from __future__ import annotations

import sys
from importlib import metadata

import torch

from stepfuse._drivers.kernels.triton.runtime import requirement

from .errors import UserError
from .fairseq_setup import pip


def install() -> None:
    if sys.platform not in ("linux", "win32"):
        raise UserError("Triton is made for Linux and Windows only. stepfuse runs without it.")
    if advice := vendor_advice():
        print(f"Nothing was installed: {advice}.")
    elif others := [name for name in providers() if name not in ("triton", "triton-windows")]:
        print(
            f"Nothing was installed: {others[0]} provides Triton here, and PyPI's would overwrite "
            "its files. `stepfuse doctor` tries it on your GPU."
        )
    else:
        pip("install", requirement())
        print(f"Installed {requirement()}. `stepfuse doctor` tries it on your GPU.")


def undo() -> None:
    raise UserError("torch may need Triton too, so it is left. To remove it, use `pip uninstall`.")


def vendor_advice() -> str | None:
    """Say where Triton comes from, if torch is built for AMD's or Intel's GPUs.

    Those builds have a Triton of their own, in the folder that PyPI's would be written to.
    """
    if torch.version.hip:
        return (
            "torch for ROCm needs the Triton that is built with it. If that is missing, install "
            "torch again from the index that it came from. stepfuse also runs without it"
        )
    if torch.version.xpu:
        return "torch for Intel's GPUs brings its own Triton, and stepfuse needs none on them"
    return None


def providers() -> list[str]:
    """Return the installed distributions that provide the ``triton`` module."""
    return sorted(set(metadata.packages_distributions().get("triton", ())))
