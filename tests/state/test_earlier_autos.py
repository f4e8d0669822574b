"""Runs of Auto from formats 1 and 2 open whole, and go on with today's maths."""

import copy
import pickle
from functools import cache

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as api

import earlier_autos
import releases
import stepfuse
from cases import assert_same, saved_and_loaded
from earlier_autos import RUNS, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:With weight_bits=16")

each_run = pytest.mark.parametrize(("version", "name"), [(v, x) for v in RUNS for x in RUNS[v]])
_recorded = cache(releases.recorded)


def history_of(version, name):
    return copy.deepcopy(_recorded(f"format-{version}-auto-runs")[name])


def opened(history, how="state_dict", folder=None):
    if how == "pickle":
        optimizer = pickle.loads(history["pickle"].numpy().tobytes())
        return optimizer, optimizer.param_groups[0]["params"]
    params = copy.deepcopy(history["weights"])
    optimizer = stepfuse.Auto(params, backend="torch")
    if how == "state_dict":
        optimizer.load_state_dict(history["optimizer"])
    else:
        dcp.save({"optimizer": history["folder"]}, checkpoint_id=folder)
        model = nn.ParameterList(params)
        saved = {"optimizer": api.get_optimizer_state_dict(model, optimizer)}
        dcp.load(saved, checkpoint_id=folder)
        api.set_optimizer_state_dict(model, optimizer, saved["optimizer"])
    return optimizer, params


@each_run
@pytest.mark.parametrize("how", ["state_dict", "pickle", "folder"])
def test_weights_average_options_d_and_counts_carry_over(version, name, how, tmp_path):
    history = history_of(version, name)
    optimizer, params = opened(history, how, tmp_path)
    old, new = history["optimizer"]["param_groups"][0], optimizer.param_groups[0]
    for key in ("lr", "weight_decay", "d0", "d_max", "d", "k", "state_bits", "weight_bits"):
        assert new[key] == old.get(key), key
    assert [*new["betas"]] == [*old["betas"]]
    assert new["low_rank"] == name.startswith("lora")
    assert not {"behaviour", "d_misses"} & {*new, *optimizer.defaults}
    assert {optimizer.state[param]["step"] for param in params} == {RUNS[version][name][1]}
    assert_same(params, history["weights"])
    optimizer.eval()
    assert_same([param.detach() for param in params], history["average"])
    optimizer.train()
    twin, copies = opened(history_of(version, name))
    assert train(optimizer, params, range(150, 160)) == train(twin, copies, range(150, 160))


@each_run
def test_the_loss_goes_on_falling_with_no_jump(version, name):
    """The noise is such that the release's own loss does not fall at every step."""
    history = history_of(version, name)
    losses, releases_own = earlier_autos.later_losses(*opened(history)), history["later"]
    if "search" not in name:  # a search goes past the best rate, in order to find it
        assert max(losses) < 1.01 * max(releases_own)
    assert losses[-1] < losses[0]
    if "winding down" not in name:  # where no search may override lr, though d is low
        assert losses[0] - losses[-1] > (releases_own[0] - releases_own[-1]) / 2


@each_run
def test_a_migrated_run_is_saved_in_todays_format_and_resumes_exactly(version, name):
    optimizer, params = opened(history_of(version, name))
    copies = copy.deepcopy(params)
    other = stepfuse.Auto(copies, backend="torch")
    other.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert train(optimizer, params, range(150, 160)) == train(other, copies, range(150, 160))


@pytest.mark.parametrize(
    ("version", "name", "recency"), [(1, "lora", 5), (2, "lora", 3), (1, "whole", 5)]
)
def test_the_next_step_has_the_share_of_the_average_that_it_would_have_had(version, name, recency):
    history = history_of(version, name)
    old = history["optimizer"]["param_groups"][0]
    weight = (old["d"] * (1 + 25 / old["k"])) ** 2 * old["k"] ** recency
    optimizer, params = opened(history)
    before = optimizer.param_groups[0]["weight_sum"]
    train(optimizer, params, [150])
    growth = float(optimizer.param_groups[0]["weight_sum"]) / before
    assert growth == pytest.approx(1 + weight / old["weight_sum"], rel=1e-6)


def test_statistics_that_fit_are_kept():
    history = history_of(2, "whole")
    assert_same(opened(history)[0].state_dict()["state"], history["optimizer"]["state"])
    history = history_of(2, "lora")
    optimizer, params = opened(history)
    for at, param in enumerate(params):
        old = history["optimizer"]["state"][at]["exp_avg_sq"]
        assert_same(optimizer.state[param]["line_variance"], old / old.mean())


def test_a_lora_whose_d_had_stalled_finds_it():
    history = history_of(2, "lora in its search")
    history["optimizer"]["param_groups"][0]["d_misses"] = 6.0
    optimizer, params = opened(history)
    train(optimizer, params, range(4, 100))
    assert (
        float(optimizer.param_groups[0]["d"]) > 100 * history["optimizer"]["param_groups"][0]["d"]
    )


def test_a_folder_of_format_2_that_left_out_its_options_opens_with_them(tmp_path):
    history = history_of(2, "whole, first maths")
    plain = opened(history)
    for key in ("behaviour", "weight_bits", "state_bits", "max_grad_norm"):
        history["folder"]["param_groups"][0].pop(key, None)
    other = opened(history, "folder", tmp_path)
    assert other[0].param_groups[0]["weight_bits"] == 16
    assert train(*other, range(150, 155)) == train(*plain, range(150, 155))


def test_blocks_that_format_1_cut_in_another_way_restart_as_the_identity():
    history = history_of(1, "whole")
    lines = torch.linspace(1, 2, 24).view(24, 1, 1)
    history["optimizer"]["state"][1].update(covariance=lines, inverse_root=lines.rsqrt())
    optimizer, params = opened(history)
    assert_same(optimizer.state[params[1]]["covariance"], torch.eye(24)[None])
    assert train(optimizer, params, range(150, 200)) < earlier_autos.loss(history["average"])
