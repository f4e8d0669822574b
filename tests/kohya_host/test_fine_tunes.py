"""A full model fuses with Kohya's clipping and with fp16, under real accelerate."""

import logging

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cases import assert_same
from loop import settings, train

FUSED = "fused_back_pass=True"


def fine_tune(name, *more, **changes):
    return train(settings(name, *more, network_module=None, **changes), "sdxl_train.py", False)


def moved(run, start):
    return torch.cat([(x - y).flatten() for x, y in zip(run.final, start.final, strict=True)])


@pytest.mark.parametrize("changes", [{}, {"gradient_accumulation_steps": 2, "module_dropout": 0.5}])
@pytest.mark.parametrize("limit", [0.01, "0.01"])
def test_it_is_clipped_nearly_as_kohya_would_and_says_so(limit, changes, caplog):
    start, free = (fine_tune("NAG", max_train_steps=n, **changes) for n in (0, 10))
    exact = fine_tune("NAG", max_grad_norm=limit, **changes)
    with caplog.at_level(logging.INFO):
        fused = fine_tune("NAG", FUSED, max_grad_norm=limit, **changes)
    assert fused.optimizer.controls.is_fused
    assert (fused.optimizer.clipped_steps, exact.optimizer.clipped_steps) == (10, 10)
    assert 0.6 < moved(fused, start).norm() / moved(exact, start).norm() < 1.05
    assert moved(exact, start).norm() < 0.2 * moved(free, start).norm()
    assert caplog.text.count("clipping: max_grad_norm=0.01, inside backward") == 1


@pytest.mark.parametrize("limit", [0, 100])
@pytest.mark.parametrize("name", ["NAG", "Prodigy"])
def test_with_fp16_it_gives_the_unfused_result(name, limit):
    changes = {"mixed_precision": "fp16", "max_grad_norm": limit, "gradient_accumulation_steps": 2}
    plain, fused = (fine_tune(name, *more, **changes) for more in ((), [FUSED]))
    assert max(fused.held) == 0 < min(plain.held)
    torch.testing.assert_close(fused.final, plain.final)
    assert fused.scaler.state_dict() == plain.scaler.state_dict()


@pytest.mark.parametrize("fused", [False, True])
def test_the_norm_before_clipping_and_the_count_reach_tensorboard(fused, tmp_path):
    first = fine_tune("NAG", max_train_steps=1).optimizer.grad_norm
    fine_tune("NAG", f"fused_back_pass={fused}", max_grad_norm=0.01, logging_dir=str(tmp_path))
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert events.Scalars("grad_norm")[0].value == pytest.approx(float(first))
    assert [event.value for event in events.Scalars("clipped_steps")] == [*range(1, 11)]


def test_a_resumed_run_is_exact_and_follows_kohyas_limit_not_the_saved_runs(tmp_path):
    whole = fine_tune("NAG", FUSED, max_grad_norm=0.01, save_state=tmp_path)
    assert_same(fine_tune("NAG", FUSED, max_grad_norm=0.01, resume=tmp_path).final, whole.final)
    assert fine_tune("NAG", FUSED, resume=tmp_path).optimizer.clipped_steps == 4
