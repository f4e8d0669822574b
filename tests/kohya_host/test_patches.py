"""The launcher on each layout of sd-scripts, and what is said of a patch that never ran."""

import argparse
import logging
import runpy
import sys
from pathlib import Path

import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import cases
import kohya_hooks
from forking import run_ranks

DEFINITION = """
def get_optimizer(args):
    assert not args.fused_backward_pass, "only works with Adafactor"
    print(args.optimizer_args)
"""
SCRIPT = """
import argparse, sys
from library.%s import get_optimizer
get_optimizer(argparse.Namespace(
    optimizer_type="kohya_hooks.Kron", fused_backward_pass=True, optimizer_args=sys.argv[1:]
))
"""
AS_IN_0_10 = {"train_util": DEFINITION}
AS_IN_0_11 = {"optimizer": DEFINITION, "train_util": "from .optimizer import get_optimizer"}


def _launch(*argv):
    for name in [name for name in sys.modules if name.split(".")[0] == "library"]:
        del sys.modules[name]  # the real one, which is there when SD_SCRIPTS is set
    logging.getLogger().handlers.clear()  # and its handler, which wraps lines
    sys.argv = ["kohya_hooks", *argv]
    runpy.run_module("kohya_hooks", run_name="__main__")


def launched(folder, library, script):
    (folder / "library").mkdir()
    for name, text in {"__init__": "", **library}.items():
        (folder / "library" / f"{name}.py").write_text(text)
    (folder / "README.md").write_text("## Changes\n- **Version 0.42.1:**\n- **Version 0.42.0:**")
    (folder / "script.py").write_text(script)
    return run_ranks(_launch, str(folder / "script.py"), "flatten=true")[0]


@pytest.mark.parametrize(
    ("library", "module"),
    [(AS_IN_0_10, "train_util"), (AS_IN_0_11, "optimizer"), (AS_IN_0_11, "train_util")],
)
def test_the_launcher_mends_the_settings(library, module, tmp_path):
    code, output = launched(tmp_path, library, SCRIPT % module)
    assert (code, "never ran" in output) == (0, False)
    assert "['flatten=True', 'fused_back_pass=True']" in output


def test_a_script_that_goes_round_the_patch_is_told_with_its_version(tmp_path):
    code, output = launched(tmp_path, {**AS_IN_0_10, "factory": DEFINITION}, SCRIPT % "factory")
    assert (code, "only works with Adafactor" in output) == (1, True)
    assert "get_optimizer never ran in sd-scripts 0.42.1" in output


def test_that_is_told_once_and_at_the_first_step(tmp_path):
    script = "import torch; torch.optim.SGD([torch.ones(1)]).step(); print('stepped', flush=True)"
    before, after = launched(tmp_path, AS_IN_0_10, script).output.split("stepped")
    assert ("never ran" in before, "never ran" in after) == (True, False)


def test_a_layout_without_get_optimizer_is_refused_before_the_script_runs(tmp_path):
    code, output = launched(tmp_path, {"train_util": ""}, "print('it ran')")
    assert (code, "it ran" in output) == (1, False)
    assert "cannot find get_optimizer in sd-scripts 0.42.1" in output


MUSUBI_TRAINER = """
class NetworkTrainer:
    def get_optimizer(self, args, params):
        print(getattr(args, "fused_backward_pass", "no flag"), args.optimizer_args)
"""
MUSUBI_SCRIPT = """
import argparse, sys
def main():
    args = argparse.Namespace(optimizer_type="kohya_hooks.Kron", optimizer_args=sys.argv[1:], %s)
    Trainer().get_optimizer(args, [])
if __name__ == "__main__":
    main()
"""
FLAG = "fused_backward_pass=True"


def _launch_musubi(root, script):
    sys.path.insert(0, str(root / "src"))
    for name in [name for name in sys.modules if name.split(".")[0] == "musubi_tuner"]:
        del sys.modules[name]
    _launch(str(root / "src" / "musubi_tuner" / script), "flatten=true")


def launched_in_musubi(root, script, files):
    (root / "pyproject.toml").write_text('[project]\nversion = "0.42.1"')
    for name, text in {"__init__.py": "", **files}.items():
        path = Path(root, "src", "musubi_tuner", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return run_ranks(_launch_musubi, root, script)[0]


@pytest.mark.parametrize(
    ("home", "flag", "printed"),
    [
        ("training.trainer_base", FLAG, "False ['flatten=True', 'fused_back_pass=True']"),
        ("hv_train_network", "", "no flag ['flatten=True']"),
    ],
)
def test_the_launcher_mends_musubi_tuners_settings(home, flag, printed, tmp_path):
    files = {
        f"{home.replace('.', '/')}.py": MUSUBI_TRAINER,
        "a.py": f"from musubi_tuner.{home} import NetworkTrainer as Trainer{MUSUBI_SCRIPT % flag}",
    }
    code, output = launched_in_musubi(tmp_path, "a.py", files)
    assert (code, "never ran" in output, printed in output) == (0, False, True)


def test_an_unknown_layout_of_musubi_tuner_is_refused_with_its_version(tmp_path):
    code, output = launched_in_musubi(tmp_path, "a.py", {"a.py": "print('it ran')"})
    assert (code, "it ran" in output) == (1, False)
    assert "cannot find get_optimizer in musubi-tuner 0.42.1" in output


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "AutoScheduleFree"])
def test_without_the_launcher_a_script_that_would_overwrite_our_step_is_refused(name):
    # The optimizer finds these three in this frame.
    args = argparse.Namespace(max_grad_norm=0, fused_backward_pass=True)
    accelerator, patch_adafactor_fused = object(), None
    with pytest.raises(ValueError, match="fused_back_pass=True.* or .*python -m kohya_hooks"):
        getattr(kohya_hooks, name)(cases.parameters())
    del args, accelerator, patch_adafactor_fused


def test_a_missing_script_is_refused():
    assert "not a script in an sd-scripts folder" in run_ranks(_launch, "missing.py")[0].output


class _Network:
    def apply_max_norm_regularization(self):
        raise AssertionError("this loop never calls it")


def test_a_loop_that_goes_round_the_patches_is_told(caplog):
    # The optimizer finds these three in this frame.
    args = argparse.Namespace(max_grad_norm=0, resume="folder", scale_weight_norms=1)
    accelerator, network = Accelerator(cpu=True), _Network()
    params = cases.parameters()
    optimizer = kohya_hooks.AutoScheduleFree(params)
    optimizer.eval()
    optimizer.train()
    cases.run(optimizer, params, range(4))
    AcceleratorState._reset_state(reset_partial_state=True)
    del args, accelerator, network
    assert [
        message.split(" never ran in the sd-scripts of unknown")[0] for message in caplog.messages
    ] == [
        "stepfuse's patch of apply_max_norm_regularization",
        "stepfuse's patch of accumulate",
    ]
