"""`stepfuse convert`. test_configs_in_sd_scripts.py trains with what it writes."""

import ast
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomlkit

import published_settings
import seeded_configs
from kohya_hooks._check import check
from kohya_hooks._convert import convert

LORA = 'network_module = "networks.lora"\n'
AVERAGED = 'optimizer_type = "prodigyplus.ProdigyPlusScheduleFree"\nlearning_rate = 1\n'


@pytest.fixture
def converted(tmp_path, capsys):
    """Converts, and holds every result to what the command promises."""

    def run(config, auto=False, refusable=False):
        is_json = isinstance(config, dict) or config[:1] == b"{"
        config = json.dumps(config, indent=2) if isinstance(config, dict) else config
        content = config if isinstance(config, bytes) else config.encode()
        source, once, twice = (tmp_path / f"{x}.{'json' if is_json else 'toml'}" for x in "abc")
        source.write_bytes(content)
        once.unlink(missing_ok=True)
        status, (out, said) = convert(source, once, auto), capsys.readouterr()
        assert (source.read_bytes(), out, once.exists()) == (content, "", status == 0)
        if status:
            assert refusable, said
            return SimpleNamespace(text=None, said=said)
        assert (check(once), convert(once, twice, auto)) == (0, 0)
        assert twice.read_bytes() == once.read_bytes()
        assert "changed:" not in capsys.readouterr().err
        assert ("changed:" in said) == (once.read_bytes() != content)
        text = once.read_bytes().decode()
        values = json.loads(text) if is_json else {}
        for key, x in () if is_json else tomlkit.loads(text).unwrap().items():
            values.update(x if isinstance(x, dict) else {key: x})
        items = values.get("optimizer_args", [])
        pairs = (item.split("=") for item in (items.split() if isinstance(items, str) else items))
        options = {key.strip('"'): ast.literal_eval(value.strip('"')) for key, value in pairs}
        return SimpleNamespace(text=text, values=values, options=options, said=said)

    return run


@pytest.mark.parametrize(
    ("config", "ours", "options", "said"),
    [
        ("", "AdamW", {}, "place of AdamW"),
        ("use_8bit_adam = true", "AdamW", {"state_bits": 8}, "use_8bit_adam is off"),
        ("use_lion_optimizer = true", "Lion", {}, "use_lion_optimizer is off"),
        ('optimizer_type = "adamw8BIT"', "AdamW", {"state_bits": 8}, "rounding differs"),
        ('optimizer_type = "PagedAdamW32bit"', "AdamW", {}, "Paging is lost"),
        ('optimizer_type = "PagedLion8bit"', "Lion", {"state_bits": 8}, "Paging is lost"),
        ('optimizer_type = "kohya_hooks.Lion8bit"', "Lion", {"state_bits": 8}, "8-bit"),
        (
            'optimizer_type = "bitsandbytes.optim.AdamW8bit"\n'
            'optimizer_args = ["is_paged=True", "betas=.9,.95"]',
            "AdamW",
            {"betas": (0.9, 0.95), "state_bits": 8},
            "Paging is lost",
        ),
        ('optimizer_type = "SGDNesterov"', "NAG", {"momentum": 0.9}, "coupled"),
        (
            'optimizer_type = "SGDNesterov8bit"\noptimizer_args = ["momentum=0.5"]',
            "NAG",
            {"momentum": 0.5, "state_bits": 8},
            "coupled",
        ),
        ('optimizer_type = "DAdaptAdam"', "Prodigy", {"decouple": False}, "maths differs"),
        (
            'optimizer_type = "Prodigy"\noptimizer_args = ["decouple=true d_coef = 2,"]',
            "Prodigy",
            {"decouple": True, "d_coef": 2},
            "Kohya reads it in this form",
        ),
        ('optimizer_type = "stepfuse.Adafactor"', "Adafactor", {"behaviour": "timm"}, "maths"),
        (AVERAGED, "ProdigyPlusScheduleFree", {"behaviour": "1.9"}, "1.9.2"),
        (
            AVERAGED + 'optimizer_args = ["use_schedulefree=False"]',
            "ProdigyPlusScheduleFree",
            {"use_schedulefree": False},
            "stepfuse applies them",
        ),
        (
            'optimizer_type = "Adafactor"\nfused_backward_pass = true',
            "Adafactor",
            {"fused_back_pass": True},
            "clipped each tensor",
        ),
    ],
)
def test_each_type_goes_to_its_equivalent(config, ours, options, said, converted):
    result = converted(config)
    assert (result.values["optimizer_type"], result.options) == (f"kohya_hooks.{ours}", options)
    assert said in result.said


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_comments_order_and_other_keys_stay(newline, converted):
    template = r"""# Mine, 日本語
output_dir = 'C:\out'   # where

[optimizer]
  optimizer_type = "{}"  # the usual
  optimizer_args = [
    "betas=.9,.99",  # as published{}
  ]
  {}# saves memory
  learning_rate = 1e-4

# The network
[network]
network_dim=32
""".replace("\n", newline)
    before = template.format("AdamW8bit", "", "fused_backward_pass = true ")
    added = f'{newline}    "state_bits=8",{newline}    "fused_back_pass=True",'
    assert converted(before).text == template.format("kohya_hooks.AdamW", added, "")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            '[a]\noptimizer_type = "Lion8bit" # x\n\n# About b\n[b]\nc = 1',
            '[a]\noptimizer_type = "kohya_hooks.Lion" # x\noptimizer_args = ["state_bits=8"]\n'
            "\n# About b\n[b]\nc = 1",
        ),
        (
            'optimizer_type = "Lion8bit"\n[optimizer_args]\nc = 1\n',
            'optimizer_type = "kohya_hooks.Lion"\n[optimizer_args]\nc = 1\n'
            'optimizer_args = ["state_bits=8"]\n',
        ),
        (
            'optimizer_type = "Lion"\n[a]\noptimizer_type = "AdamW"\n',
            'optimizer_type = "kohya_hooks.AdamW"\n[a]\noptimizer_type = "kohya_hooks.AdamW"\n',
        ),
    ],
)
def test_keys_go_where_kohya_finds_them(before, after, converted):
    assert converted(before).text == after


def test_the_comments_of_what_is_removed_stay(converted):
    config = 'optimizer_args = [\n  "eps=1e-9", # one\n  "betas=.9,.9", # two\n] # three\n'
    config += 'lr_scheduler_args = [ # four\n  "T_max=9",\n] # five\n'
    result = converted(config, auto=True)
    assert (result.options, "lr_scheduler_args" in result.values) == ({}, False)
    assert all(f"# {word}" in result.text for word in ("one", "two", "three", "four", "five"))


@pytest.mark.parametrize(
    ("config", "mended"),
    [
        ('\ufefflearning_rate = "1e-4"', {"learning_rate": 1e-4}),
        ('max_grad_norm = "0.0"\nfull_bf16 = "false"', {"max_grad_norm": 0, "full_bf16": False}),
        ('lr_scheduler = "Cosine"\nlr_warmup_steps = "10%"', {"lr_warmup_steps": 0.1}),
        ("lr_warmup_steps = 9", {"lr_scheduler": "constant_with_warmup"}),
        ("text_encoder_lr = [5e-5, 0]", {"text_encoder_lr": [5e-5, 0.0]}),
        ('optimizer_type = "Prodigy"', {"learning_rate": 1}),
        ('optimizer_type = "DAdaptAdan"\nunet_lr = 1\ntext_encoder_lr = 0.5', {"unet_lr": 0.5}),
        ('optimizer_type="Adafactor"\nlr_scheduler_args=["a=1"]', {"lr_scheduler_args": None}),
    ],
)
def test_what_has_one_meaning_is_mended(config, mended, converted):
    values = converted(config).values
    assert {key: values.get(key) for key in mended} == mended


@pytest.mark.parametrize(
    ("config", "auto", "message"),
    [
        ('optimizer_type = "pytorch_optimizer.CAME"', False, 'nearest is "kohya_hooks.Adafactor"'),
        ('optimizer_type = "DAdaptLion"', False, "'DAdaptLion' is none of stepfuse's"),
        ('optimizer_type = "Prodigy"\nlearning_rate = 1e-4', False, "Set learning_rate to 1"),
        ('optimizer_type = "Lion"\nuse_8bit_adam = true', False, "Remove use_8bit_adam"),
        ('lr_scheduler_type = "CosineAnnealingLR"', False, "Add T_max="),
        ('optimizer_args = ["eps=1", "eps=2"]', False, "given twice"),
        ('Optimizer_Type = "Lion"', False, "Rename it"),
        ("learning_rate = 0", True, "a rate of 0"),
        ("unet_lr = 1e-4\ntext_encoder_lr = 0.5", True, "5000 times"),
        ('resume = "state"', True, "cannot load"),
        ('network_args = ["network_reg_lrs=a=1e-4"]\nlearning_rate = 1e-4', True, "by 0.0001"),
    ],
)
def test_the_rest_is_refused_by_name(config, auto, message, converted):
    result = converted(config, auto, refusable=True)
    assert (result.text, message in result.said) == (None, True), result.said


@pytest.mark.parametrize(
    ("config", "rates"),
    [
        (LORA + "learning_rate = 1e-4\ntext_encoder_lr = 5e-5", {"text_encoder_lr": 0.5}),
        (LORA + "unet_lr = 2e-4\ntext_encoder_lr = [1e-4, 0]", {"text_encoder_lr": [0.5, 0]}),
        (LORA + "unet_lr = 0\ntext_encoder_lr = 5e-5", {"unet_lr": 0, "text_encoder_lr": 1}),
        (LORA + "unet_lr = 1e-4\ntext_encoder_lr = 2e-4", {"unet_lr": 1, "text_encoder_lr": 2}),
        (LORA + "learning_rate = 1\nunet_lr = 1e-4", {"unet_lr": 1}),
        (LORA + "learning_rate = 0\nunet_lr = 1e-4", {"unet_lr": 1, "text_encoder_lr": 0}),
        (
            "learning_rate = 4e-6\nlearning_rate_te1 = 1e-6\nlearning_rate_te2 = 0",
            {"learning_rate_te1": 0.25, "learning_rate_te2": 0},
        ),
        ('learning_rate = 1e-5\nblock_lr = "1e-5,0,5e-6"', {"block_lr": "1,0,0.5"}),
    ],
)
def test_auto_keeps_ratios_and_zeros(config, rates, converted):
    values = converted(config, auto=True).values
    assert {key: values[key] for key in ("learning_rate", *rates)} == {"learning_rate": 1, **rates}


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW8bit", {"weight_decay": 0.1, "state_bits": 8}), ("Lion", {}), ("came.CAME", {})],
)
def test_auto_drops_the_schedule_and_the_old_arguments(name, options, converted):
    result = converted(
        f'optimizer_type = "{name}"\noptimizer_args = ["betas=.9,.99", "weight_decay=0.1"]\n'
        'lr_scheduler = "cosine"\nlr_warmup_steps = 9\nlr_scheduler_type = "CosineAnnealingLR"\n'
        "blockwise_fused_optimizers = true",
        auto=True,
    )
    assert result.options == {**options, "fused_back_pass": True}
    assert result.values.pop("optimizer_type") == "kohya_hooks.AutoScheduleFree"
    assert result.values.keys() == {"optimizer_args", "lr_scheduler", "learning_rate"}
    assert (result.values["lr_scheduler"], "ignores" in result.said) == ("constant", False)


GUI = {
    "LoRA_type": "Standard",
    "additional_parameters": "",
    "learning_rate": "0.0001",
    "lr_scheduler": "cosine",
    "lr_warmup": 10,
    "optimizer": "AdamW8bit",
    "optimizer_args": '"weight_decay=0.1"',
    "output_name": 'a "b" \\ é\n',
    "text_encoder_lr": 2e-4,
    "unet_lr": 1e-4,
}


@pytest.mark.parametrize(
    ("given", "auto", "changed"),
    [
        ({}, False, {}),
        (
            {"additional_parameters": '--a 1 --optimizer_args "eps=1e-9" --b'},
            False,
            {"additional_parameters": "--a 1 --b", "optimizer_args": "eps=1e-9 state_bits=8"},
        ),
        (
            {"sd3_checkbox": True, "sd3_fused_backward_pass": True, "optimizer": "AdamW"},
            False,
            {
                "sd3_fused_backward_pass": False,
                "optimizer_args": "weight_decay=0.1 fused_back_pass=True",
            },
        ),
        (
            {"additional_parameters": '--lr_scheduler_type "LinearLR" --b'},
            True,
            # The GUI takes no rate above 1.
            {"optimizer": "kohya_hooks.AutoScheduleFree", "unet_lr": 0.5, "text_encoder_lr": 1}
            | {"learning_rate": 1, "lr_scheduler": "constant", "lr_warmup": 0}
            | {"additional_parameters": "--b"},
        ),
    ],
)
def test_the_guis_json(given, auto, changed, converted):
    usual = {"optimizer": "kohya_hooks.AdamW", "optimizer_args": "weight_decay=0.1 state_bits=8"}
    values = converted(GUI | given, auto).values
    assert [*values.items()] == [*(GUI | given | usual | changed).items()]


def test_the_input_is_never_the_output(tmp_path, capsys):
    source = tmp_path / "a.toml"
    source.write_text("use_8bit_adam = true")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("a.toml", f"../{tmp_path.name}/a.toml", "soft", "hard"):
        assert convert(source, tmp_path / name) == 1
        assert "names the input" in capsys.readouterr().err
    assert source.read_text() == "use_8bit_adam = true"


def test_an_output_that_is_a_link_is_written_through(tmp_path):
    (tmp_path / "a.toml").write_text("use_8bit_adam = true")
    (tmp_path / "link").symlink_to(tmp_path / "b.toml")
    with (tmp_path / "b.toml").open("w+") as held_open:  # as /dev/stdout is, under a redirection
        assert convert(tmp_path / "a.toml", tmp_path / "link") == 0
        assert "kohya_hooks.AdamW" in held_open.read()


def test_seeded_configs_keep_the_promises(converted):
    results = [converted(seeded_configs.config(x), x % 3 == 0, refusable=True) for x in range(60)]
    assert 30 < sum(result.text is not None for result in results) < 60


def test_published_settings_convert_unless_their_authors_mistyped_them(converted):
    refused = []
    for entry in published_settings.entries("kohya"):
        settings = {key: x for key, x in entry.items() if key not in ("source", "note")}
        if "kohya_ss" in entry.get("source", ""):  # the GUI means "not set" by a rate of 0
            settings = {key: x for key, x in settings.items() if x or not key.endswith("_lr")}
        if converted(tomlkit.dumps(settings), refusable=True).text is None:
            refused.append(entry["id"])
    assert refused == ["k13"]


def test_the_guis_presets_convert(converted):
    if "KOHYA_SS" not in os.environ:
        pytest.skip("KOHYA_SS does not name a checkout of the GUI, as SD_SCRIPTS does of Kohya")
    presets = sorted(Path(os.environ["KOHYA_SS"], "presets").glob("*/*.json"))
    assert len(presets) > 30
    for path in presets:
        for auto in (False, True):
            values = converted(path.read_bytes(), auto).values
            assert values["optimizer"].startswith("kohya_hooks.")
