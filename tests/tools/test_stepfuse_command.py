"""`stepfuse setup`, `doctor` and `demo`, as a user types them."""

import os
import re
import shutil
from pathlib import Path

import pytest

from shell import python, shell
from stepfuse._tools import fairseq_hook, fairseq_setup


def test_the_hook_is_harmless_once_stepfuse_is_gone(tmp_path):
    shutil.copy(fairseq_hook.__file__, tmp_path / "hook.py")
    (tmp_path / "fairseq.py").write_text("print('plain fairseq')")
    code = (
        f"import sys; sys.path[0] = {str(tmp_path)!r}; import hook; hook.install(); import fairseq"
    )
    result = python(code, "-S")  # without site-packages
    assert (result.stdout, result.stderr) == ("plain fairseq\n", "")


def test_undo_spares_what_other_packages_need():
    added = {"fairseq", "hydra-core", "omegaconf", "sympy", "mpmath"}
    assert fairseq_setup._still_needed(added) == {"sympy", "mpmath"}  # torch's, and sympy's own


def test_doctor():
    rows = dict(re.split(r"\s{2,}", line) for line in shell("stepfuse doctor").stdout.splitlines())
    assert (rows["fairseq"], rows["fairseq hook"]) == ("0.12.2", "in place")
    assert rows["backend"].startswith("native")
    assert Path(rows["--user-dir"], "_optimizers.py").exists()
    assert Path(rows["--config-dir"], "translation.yaml").exists()


def test_the_demo_learns_in_both_halves(tmp_path):
    result = shell(f"stepfuse demo --updates 60 --lora-steps 30 --out {tmp_path}")
    assert result.returncode == 0, result.stderr
    pairs = re.findall(r"loss +([\d.]+) before.* -> ([\d.]+) after", result.stdout)
    assert [float(after) < float(before) for before, after in pairs] == [True, True]
    assert int(re.search(r"(\d+)% saved", result.stdout)[1]) > 80
    assert "identical to unfused" in result.stdout
    assert (tmp_path / "lora.pt").exists()


@pytest.mark.kernels
@pytest.mark.thorough
def test_the_demo_runs_on_the_kernels_or_says_at_once_why_not():
    line = "stepfuse demo --optimizer stepfuse_adam --backend triton --updates 2 --lora-steps 2"
    assert "identical to unfused" in shell(line).stdout
    refused = shell(line, env={**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""})
    assert (refused.stdout, "set TRITON_INTERPRET=1" in refused.stderr) == ("", True)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"a few words", "needs 5000"), ("é ".encode("utf-16"), "as UTF-8")],
)
def test_the_demo_refuses_a_corpus_it_cannot_use(content, message, tmp_path):
    if content is not None:
        (tmp_path / "corpus.txt").write_bytes(content)
    result = shell(f"stepfuse demo --corpus {tmp_path}/corpus.txt")
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
