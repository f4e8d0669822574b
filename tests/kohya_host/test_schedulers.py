"""A type whose name ends in ScheduleFree, with the average turned off."""

import pytest

from cases import assert_same
from loop import settings, train


def plain(**changes):
    return settings("ProdigyPlusScheduleFree", "use_schedulefree=False", **changes)


@pytest.mark.parametrize("several", [False, True])
def test_the_rate_decays_and_resumes(several, tmp_path, caplog):
    common = {"lr_scheduler": "linear", "optimizer_per_group": several}
    whole = train(plain(save_state=tmp_path, **common))
    assert [rates[1] for rates in whole.rates] == pytest.approx([2 - k / 5 for k in range(10)])
    assert_same(train(plain(resume=tmp_path, **common)).final, whole.final)
    assert caplog.messages == []


def test_a_decayed_rate_is_not_kept_once_the_scheduler_is_dropped(tmp_path):
    train(plain(lr_scheduler="linear", save_state=tmp_path))
    assert train(plain(resume=tmp_path)).rates == [[1, 2]] * 6


def test_a_state_that_was_saved_without_a_scheduler_still_resumes(tmp_path, caplog):
    whole = train(plain(save_state=tmp_path))
    assert_same(train(plain(lr_scheduler="cosine", resume=tmp_path)).final, whole.final)
    assert ["saved without a scheduler" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"lr_warmup_steps": 3}, "Set lr_scheduler=constant_with_warmup"),
        ({"lr_scheduler": "adafactor"}, "set lr_scheduler=cosine"),
        ({"lr_scheduler_type": "StepLR", "lr_warmup_steps": 3}, "Set lr_warmup_steps=0"),
    ],
)
def test_a_schedule_that_kohya_would_refuse_is_left_out_and_told(changes, advice, caplog):
    args = plain(max_train_steps=1, **changes)
    train(args)
    assert args.optimizer_type.endswith("ScheduleFree")
    assert [advice in message for message in caplog.messages] == [True]
