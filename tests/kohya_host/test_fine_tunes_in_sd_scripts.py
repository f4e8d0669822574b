"""Real fine-tunes fuse with Kohya's default clipping, with fp16 and on two ranks."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cases import assert_same
from forking import run_ranks
from loop import scale_the_loss
from test_sd_scripts import _main, chosen, common, images, kohya, saved  # noqa: F401


def flags(fused, limit=""):
    options = chosen("NAG", f"fused_back_pass={fused}")
    return f"{limit} {options.replace('--max_grad_norm 0', '')}"


def weights(folder):
    return torch.cat([x.float().flatten() for _, x in sorted(saved(folder).items())])


def assert_fused(output, folder):
    assert "step: fused into backward" in output
    assert ", inside backward" in output
    assert max(torch.load(folder / "seen.pt")["held"]) == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_limit_is_applied_inside_backward(ranks, images, tmp_path):  # noqa: F811
    curves = {}
    for fused in (False, True):
        folder = tmp_path / str(fused)
        logs = f"--logging_dir {folder}/logs --train_text_encoder {flags(fused)}"
        output = kohya("sdxl_train.py", images, folder, logs, ranks=ranks)
        (file,) = folder.glob("logs/**/events*")
        events = EventAccumulator(str(file)).Reload()
        curves[fused] = [
            [x.value for x in events.Scalars(y)] for y in ("grad_norm", "clipped_steps")
        ]
    assert_fused(output, folder)
    (exact, exact_count), (norms, count) = curves.values()
    assert norms[0] == pytest.approx(exact[0], rel=1e-4)
    assert norms == pytest.approx(exact, rel=0.3)
    assert count[-1] >= exact_count[-1] > 0


def test_two_ranks_below_the_limit_save_the_unfused_weights(images, tmp_path):  # noqa: F811
    for fused in (False, True):
        more = (
            f"--train_text_encoder --gradient_checkpointing {flags(fused, '--max_grad_norm 1e4')}"
        )
        output = kohya("sdxl_train.py", images, tmp_path / str(fused), more, ranks=2)
    assert_fused(output, tmp_path / "True")
    assert_same(saved(tmp_path / "True"), saved(tmp_path / "False"))


def _with_a_scaler(*args):
    from accelerate import Accelerator

    construct = Accelerator.__init__

    def as_on_a_gpu(self, *given, **named):
        construct(self, *given, **named)
        scale_the_loss(self)

    Accelerator.__init__ = as_on_a_gpu
    _main(*args)


def test_fp16_saves_the_unfused_weights(images, tmp_path):  # noqa: F811
    for fused in (False, True):
        (folder := tmp_path / str(fused)).mkdir()
        more = f"--mixed_precision fp16 --no_half_vae {flags(fused, '--max_grad_norm 1e4')}"
        line = common(images, folder) + more
        (outcome,) = run_ranks(_with_a_scaler, "sdxl_train.py", line, folder, False, timeout=900)
        assert outcome.code == 0, outcome.output[-3000:]
    assert_fused(outcome.output, folder)
    seen = torch.load(folder / "seen.pt")
    assert not any(torch.equal(seen["start"], x) for x in saved(folder).values())
    torch.testing.assert_close(weights(tmp_path / "True"), weights(tmp_path / "False"))
