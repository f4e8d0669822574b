"""``stepfuse convert``: a Kohya config, rewritten for stepfuse."""

from __future__ import annotations

import sys
from pathlib import Path

from ._configs import files
from ._configs.conversion import Editor, to_equivalent
from ._configs.findings import Findings, Verdict
from ._configs.review import review
from ._configs.to_auto import to_auto


def convert(path: Path, output: Path | None = None, auto: bool = False) -> int:
    """Write the new config, explain it on standard error, and return the exit status."""
    findings = Findings()
    try:
        config = files.read(path)
        if output and output.exists() and output.samefile(path):
            raise ValueError("--output names the input, which is never changed. Name another file.")
    except ValueError as error:
        sys.stderr.write(f"{path}: error: {error}\n")
        return 1
    with findings.catching():
        (to_auto if auto else to_equivalent)(Editor(config, findings))
        review(config, findings)
    if findings.verdict is not Verdict.OK:
        errors = Findings([x for x in findings.found if x.verdict is not Verdict.OK])
        sys.stderr.writelines([*errors.lines(config.explain), f"{path}: not converted\n"])
        return 1
    # Only JSON can hold half of a surrogate pair, and this writes it as JSON would.
    content = config.text.encode("utf-8", "backslashreplace")
    if output:
        files.write(output, content)
    else:
        sys.stdout.buffer.write(content)
    sys.stderr.writelines(findings.lines(config.explain))
    return 0
