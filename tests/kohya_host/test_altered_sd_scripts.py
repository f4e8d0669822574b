"""Altered copies of sd-scripts' trainers, as a fork or a later version might have them.

Run in Kohya's environment, with SD_SCRIPTS set.
"""

import re
import sys
from functools import partial

import pytest

import journey
from test_every_trainer import ROOT, install, prepared  # skips this module too, without SD_SCRIPTS

RENAMED = {
    "get_optimizer": "build_optimizer",
    "get_optimizer_train_eval_fn": "mode_switches",
    "optimizer_eval_fn": "show_weights",
    "optimizer_train_fn": "resume_training",
}
# Its step counter is ahead of the one that the settings suggest, so it saves at step 2 and not 3.
SAVES_EARLY = {
    r"global_step % args\.save_every_n_steps": "(global_step + 1) % args.save_every_n_steps"
}
NO_ACCUMULATE = {r"accelerator\.accumulate\([^)]*\)": "torch.enable_grad()"}
PERIODS = "--save_every_n_steps 3 --save_every_n_epochs 1"
AUTO = "--optimizer_type kohya_hooks.AutoScheduleFree --learning_rate 1 --optimizer_args d0=1e-3"


def edited(path, edits):
    text = path.read_text(encoding="utf-8")
    for old, new in edits.items():
        text = re.sub(rf"(?<!\w){old}(?!\w)", new, text)
    return text


def altered(name, root, as_name, edits):
    """Return a copy of a script whose optimizers come from a moved module, and its flags."""
    script, flags = prepared(name, root)
    (root / "factory.py").write_text(edited(ROOT / "library/optimizer.py", RENAMED), "utf-8")
    moved = {r"import library\.optimizer as": "import factory as"}
    text = edited(script, RENAMED | moved | edits)
    assert "import factory as" in text
    assert not edits or text != edited(script, RENAMED | moved)
    (root / as_name).write_text(text, "utf-8")
    return root / as_name, flags


def _install(root, name, _, watch_sampler):
    sys.path.append(str(root))
    install(name, watch_sampler)


def run(name, script, folder, flags, **how):
    return journey.run(partial(_install, script.parent, name), script, folder, flags, **how)


@pytest.mark.parametrize("name", ["train_network", "sdxl_train", "train_textual_inversion"])
def test_a_renamed_script_saves_the_average(name, tmp_path):
    script, flags = altered(name, tmp_path, "moss.py", {})
    flags += f" {PERIODS} {journey.OPTIMIZER} fused_back_pass=True"
    assert "does not know when moss.py saves" in run(name, script, tmp_path / "out", flags)
    steps = {"out-step00000003": 3, "out-000001": 4, "out": 6}
    journey.assert_saved_the_average(tmp_path / "out", steps)


@pytest.mark.parametrize("name", ["train_network", "sdxl_train"])
def test_under_auto_it_saves_the_bits_of_the_unedited_script(name, tmp_path):
    variables = {r"(?<!\.)accelerator(?!=)": "engine", r"(?<!\.)global_step(?!=)": "count"}
    script, flags = altered(name, tmp_path, "moss.py", variables if name == "sdxl_train" else {})
    flags += f" --max_train_steps 3 {AUTO}"
    run(name, script, tmp_path / "altered", flags)
    run(name, ROOT / f"{name}.py", tmp_path / "unedited", flags)
    got, want = (
        journey.load_file(tmp_path / x / "out.safetensors") for x in ("altered", "unedited")
    )
    journey.assert_same(got, want)


@pytest.mark.parametrize("name", ["train_network", "sdxl_train"])
def test_a_known_name_that_saves_at_other_steps_saves_the_average(name, tmp_path):
    script, flags = altered(name, tmp_path, f"{name}.py", SAVES_EARLY)
    run(name, script, tmp_path / "out", f"{flags} {PERIODS} {journey.OPTIMIZER}")
    journey.assert_saved_the_average(tmp_path / "out", {"out-step00000002": 2, "out": 6})


def test_a_script_with_no_way_to_switch_stops_before_it_saves(tmp_path):
    script, flags = altered("sdxl_train", tmp_path, "moss.py", NO_ACCUMULATE)
    flags += f" --save_every_n_steps 1 {AUTO}"
    output = run("sdxl_train", script, tmp_path / "out", flags, fails=True)
    assert "moss.py would save the training weights" in output
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_the_launcher_refuses_a_moved_library_and_names_the_other_way_to_fuse(tmp_path):
    script, flags = altered("sdxl_train", tmp_path, "moss.py", {})
    flags += f" --fused_backward_pass {AUTO}"
    output = run("sdxl_train", script, tmp_path / "out", flags, launcher=True, fails=True)
    assert 'add "fused_back_pass=True" to optimizer_args' in output
