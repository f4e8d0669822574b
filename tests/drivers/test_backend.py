"""Which driver runs, and what is said when it is not Triton."""

import copy
import logging
import os
import subprocess
import sys

import pytest
import torch

import cases
import kernel_checks
import stepfuse
from cases import PLAIN, assert_same, run, snapshot
from stepfuse._drivers.kernels import driver, trial
from stepfuse._drivers.kernels.triton import printer, runtime
from stepfuse._language.operations import Op
from stepfuse._tools import doctor

pytestmark = pytest.mark.kernels

SHAPES = [(40, 16), (40, 16), (7,)]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """``auto`` treats the interpreter as it would a GPU that it has not seen before."""
    monkeypatch.setattr(driver, "auto_obstacle", trial.device_fault.__wrapped__)
    monkeypatch.setattr(trial, "_verdicts", {})


def trained(name, dtype=torch.bfloat16, shapes=SHAPES, **options):
    params = cases.parameters(shapes, dtype)
    optimizer = cases.ALL[name](params, **options)
    run(optimizer, params, range(2))
    return snapshot(optimizer)


def python(code, **environment):
    inherited = {key: x for key, x in os.environ.items() if key != "TRITON_INTERPRET"}
    environment = {**inherited, "CUDA_VISIBLE_DEVICES": "", **environment}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_auto_leaves_a_cpu_to_torch_and_says_so_once(caplog):
    with caplog.at_level(logging.INFO, "stepfuse"):
        assert_same(trained("prodigy"), trained("prodigy", backend="torch"))
    assert [(x.levelname, "need a CUDA GPU" in x.message) for x in caplog.records] == [
        ("INFO", True)
    ]


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", cases.WITH_KERNELS)
def test_auto_takes_sound_kernels(name, dtype, caplog):
    shapes = [(40, 16) if dtype == torch.float32 else (5, 33)]
    assert_same(trained(name, dtype, shapes), trained(name, dtype, shapes, backend="triton"))
    assert not caplog.records


@pytest.mark.usefixtures("as_on_a_gpu")
def test_auto_tries_a_large_tensors_kernels_on_a_small_one(monkeypatch, caplog):
    sizes, agrees = [], trial._agrees
    monkeypatch.setattr(
        trial,
        "_agrees",
        lambda *args: sizes.append(args[1].trace.param.size) or agrees(*args),
    )
    trained("prodigy", shapes=[(640, 320)])
    assert sizes == [272 * 264]
    assert not caplog.records


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("formula", "reason"), [("tl.sqrt({}) * 1.1", "differs"), ("tl.no_such({})", "no_such")]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_auto_drops_wrong_kernels_before_they_touch_a_weight(
    dtype, formula, reason, monkeypatch, caplog
):
    monkeypatch.setitem(printer.FORMS, Op.SQRT, formula)
    assert_same(trained("prodigy", dtype), trained("prodigy", dtype, backend="torch"))
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert reason in record.message
    assert "\n" not in record.message


def test_without_a_c_compiler_auto_falls_back_and_triton_raises(as_on_a_gpu, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(runtime, "launch", fail)
    caplog.set_level(logging.INFO, "stepfuse")
    assert_same(trained("adan"), trained("adan", backend="torch"))
    assert ["C compiler" in message for message in caplog.messages] == [True]
    with pytest.raises(RuntimeError, match="C compiler"):
        trained("adan", backend="triton")


@pytest.mark.parametrize(
    ("name", "dtype"), [("kron", torch.float32), ("adan", torch.float64)], ids=str
)
def test_what_has_no_kernel_takes_the_torch_path(name, dtype):
    assert_same(trained(name, dtype, backend="triton"), trained(name, dtype, backend="torch"))


@pytest.mark.filterwarnings("ignore:.*has skipped")
def test_one_optimizer_uses_both_drivers():
    kernel_checks.follows_torch("prodigy-1.9-muon", torch.float32, torch.device("cpu"), SHAPES)


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [("sys.modules['triton'] = None", "stepfuse[triton]"), ("pass", "need a CUDA GPU")],
)
def test_triton_is_refused_at_once_where_it_cannot_run(prelude, reason):
    done = python(
        f"import sys; {prelude}; import stepfuse, torch; p = torch.ones(2, requires_grad=True); "
        "p.sum().backward(); stepfuse.NAG([p], 0.5).step(); print(p.tolist()); "
        "stepfuse.NAG([p], 0.5, backend='triton')"
    )
    assert done.stdout == "[0.5, 0.5]\n"
    assert "backend='triton' cannot run" in done.stderr
    assert reason in done.stderr


def test_triton_does_not_fall_back_when_the_weights_move_away():
    (param,) = cases.parameters([(3,)])
    optimizer = stepfuse.NAG([param], 0.1, backend="triton")
    optimizer.add_param_group({"params": [elsewhere := torch.ones(3, device="meta")]})
    elsewhere.grad = torch.ones_like(elsewhere)
    with pytest.raises(ValueError, match="backend='triton' cannot run"):
        optimizer.step()


def test_a_copy_keeps_its_backend(monkeypatch):

    twin = copy.deepcopy(PLAIN["nag"](cases.parameters(SHAPES), backend="triton"))
    launches, launch = [], runtime.launch
    monkeypatch.setattr(runtime, "launch", lambda *args: launches.append(launch(*args)))
    run(twin, twin.param_groups[0]["params"], [0])
    assert launches


@pytest.mark.parametrize(("obstacle", "said"), [(None, "triton ("), ("no luck", "because no luck")])
def test_doctor_reports_what_auto_would_do_on_a_gpu(obstacle, said, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(doctor, "auto_obstacle", lambda *_: obstacle)
    assert said in doctor._backend()
