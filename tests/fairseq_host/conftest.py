import random
from importlib.util import find_spec

import pytest

from commands import fairseq


@pytest.fixture(scope="session", autouse=True)
def _needs_fairseq():
    if find_spec("fairseq") is None:
        pytest.skip("fairseq is not installed; run `stepfuse setup fairseq`")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A made-up language whose translation is the same words in capitals."""
    folder, rng = tmp_path_factory.mktemp("corpus"), random.Random(0)
    for part, count in (("train", 400), ("valid", 20)):
        lines = [
            " ".join(f"w{int(rng.expovariate(0.15))}" for _ in range(rng.randint(3, 9)))
            for _ in range(count)
        ]
        (folder / f"{part}.a").write_text("\n".join(lines) + "\n")
        (folder / f"{part}.b").write_text("\n".join(lines).upper() + "\n")
    return folder


@pytest.fixture(scope="session")
def data(corpus):
    parts = f"--trainpref {corpus}/train --validpref {corpus}/valid --testpref {corpus}/valid"
    fairseq("preprocess", f"-s a -t b {parts} --destdir {corpus}/pairs")
    return corpus / "pairs"


@pytest.fixture(scope="session")
def text(corpus):
    parts = f"--trainpref {corpus}/train.a --validpref {corpus}/valid.a"
    fairseq("preprocess", f"--only-source {parts} --destdir {corpus}/text")
    return corpus / "text"
