"""Optimizer settings that people have published. They are kept outside the repository."""

import json
import os
from pathlib import Path

import pytest

_BESIDE_THE_CLONE = Path(__file__).parents[2] / "shared" / "settings.json"


def entries(host):
    if "STEPFUSE_SETTINGS" not in os.environ and not _BESIDE_THE_CLONE.exists():
        pytest.skip("STEPFUSE_SETTINGS does not name a file of published settings")
    path = Path(os.environ.get("STEPFUSE_SETTINGS", _BESIDE_THE_CLONE))
    return json.loads(path.read_text(encoding="utf-8"))[host]
