"""`stepfuse check` and `stepfuse convert`, as a user types them."""

import io
import sys

import pytest

from stepfuse._tools.cli import main


def test_convert_prints_a_config_and_check_takes_several(tmp_path, monkeypatch, capsys):
    def stepfuse(*words):
        pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)  # as on Windows
        monkeypatch.setattr(sys, "stdout", pipe)
        monkeypatch.setattr(sys, "argv", ["stepfuse", *words])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, pipe.buffer.getvalue().decode(), capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_bytes('# 猫\noptimizer_type = "Prodigy"\nunet_lr = 1e-4'.encode())
    status, config, said = stepfuse("convert", "a.toml", "--to", "auto")
    assert config.startswith('# 猫\noptimizer_type = "kohya_hooks.AutoScheduleFree"')
    assert (status, "changed: unet_lr = 1.0" in said) == (0, True)
    assert stepfuse("convert", "a.toml", "--to", "auto", "--output", "猫.toml") == (0, "", said)
    assert (tmp_path / "猫.toml").read_bytes().decode() == config
    assert "absent" in stepfuse("convert", "猫.toml", "--output", "absent/b.toml")[0]

    status, out, _ = stepfuse("check", "absent.toml", "*.toml")
    assert status == 1
    assert [line for line in out.splitlines() if ".toml: " in line] == [
        "absent.toml: error: It cannot be read: No such file or directory.",
        "a.toml: will not train",
        r"\u732b.toml: ok",
    ]
