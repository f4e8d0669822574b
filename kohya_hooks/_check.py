"""``stepfuse check``: whether Kohya will start on a config, and the run can learn."""

from __future__ import annotations

import sys
from pathlib import Path

from ._configs import files
from ._configs.findings import Findings, Verdict
from ._configs.optimizer_types import chosen
from ._configs.review import review
from ._configs.settings import Settings
from ._configs.trial import Trial


def check(path: Path) -> int:
    """Print what is wrong or doubtful, and return the exit status."""
    findings = Findings()
    try:
        config = files.read(path)
    except ValueError as error:
        sys.stdout.write(f"{path}: error: {error}\n")
        return 1
    trial = review(config, findings)
    if trial and findings.verdict in (Verdict.OK, Verdict.NEEDS_LAUNCHER):
        _describe(trial, config.settings, findings)
    sys.stdout.writelines(findings.lines(config.explain))
    sys.stdout.write(f"{path}: {findings.verdict.value}\n")
    return int(findings.verdict is not Verdict.OK)


def _describe(trial: Trial, settings: Settings, findings: Findings) -> None:
    when = "" if chosen(settings).origin.takes is None else " once converted"
    if not trial.is_fused:
        fusing = f"no: {trial.why_unfused}."
    elif settings.number("gradient_accumulation_steps") > 1:
        fusing = "yes, but gradient_accumulation_steps keeps the gradients in memory."
    else:
        fusing = "yes."
    findings.add(f"fused on one GPU{when}", fusing)
    size = f"{trial.bytes_of_state:.2g}"
    findings.add(f"state{when}", f"about {size} bytes a parameter in this {settings.kind}.")
