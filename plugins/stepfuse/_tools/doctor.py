"""``stepfuse doctor``: what is installed, and what would run."""

from __future__ import annotations

import platform
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

import stepfuse
from stepfuse._drivers.kernels.native.target import NATIVE
from stepfuse._drivers.kernels.target import Target
from stepfuse._drivers.kernels.trial import device_fault
from stepfuse._drivers.kernels.triton.target import TRITON

from .errors import UserError
from .fairseq_setup import FAIRSEQ, hook_installed, version


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise UserError(f"{name} is missing from this installation. Install stepfuse again.")
    return Path(spec.origin).parent


def _backend() -> str:
    """What ``backend="auto"`` picks. This compiles and runs a small kernel."""
    target: Target = NATIVE
    device = torch.device("cpu")
    if torch.cuda.is_available():
        target, device = TRITON, torch.device("cuda", torch.cuda.current_device())
    if reason := device_fault(target, device):
        return f"torch (batched), because {reason}"
    return f"{target.name} (a test kernel ran rightly)"


def report() -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU (no CUDA device)"
    fairseq = version("fairseq")
    hook = "in place" if hook_installed() else "not in place; run `stepfuse setup fairseq`"
    rows = {
        "stepfuse": stepfuse.__version__,
        "Python": f"{platform.python_version()} ({sys.executable})",
        "torch": torch.__version__,
        **{name: version(name) or "not installed" for name in ("hydra-core", "omegaconf")},
        "fairseq": fairseq or "not installed",
        "accelerate": version("accelerate") or "not installed",
        "triton": version("triton") or version("triton-windows") or "not installed",
        "llvmlite": version("llvmlite") or "not installed",
        "device": device,
        "backend": _backend(),
        "fairseq hook": hook,
        "--user-dir": package_folder("fairseq_optim"),
        "--config-dir": package_folder("stepfuse.configs"),
    }
    if fairseq not in (None, FAIRSEQ):
        rows["fairseq"] = f"{fairseq}, but stepfuse is made for {FAIRSEQ}"
    for name, value in rows.items():
        print(f"{name:14}{value}")
