"""The compiled kernels repeat the runs that were recorded from the published optimizers."""

import pytest

from gpu.tiers import each

pytest.importorskip("safetensors", reason="the recorded runs are read with safetensors")

from recorded import CASES, maker  # noqa: E402
from traces import replay  # noqa: E402


@each(name=CASES, usual=lambda name: name in ("pp2-base", "nag-base"))
def test_the_kernels_match_the_recording(name):
    case = CASES[name]
    assert replay.compare(case, replay.replay(case, maker(case, backend="triton"), "cuda")) == []
