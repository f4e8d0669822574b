"""What `pip install` would copy. The tests themselves run on an editable install."""

import configparser
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_package_of_the_source_is_listed():
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(ROOT / "setup.cfg", encoding="utf-8")
    tops = (ROOT / "plugins" / "stepfuse", ROOT / "kohya_hooks", ROOT / "fairseq_optim")
    found = {
        ".".join(path.parent.relative_to(top.parent).parts)
        for top in tops
        for path in top.rglob("__init__.py")
    }
    assert "stepfuse._algorithms.auto" in found
    assert found <= set(settings["options"]["packages"].split())
