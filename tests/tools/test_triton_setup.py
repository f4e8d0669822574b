"""`stepfuse setup triton` and `doctor` on each build of torch. pip is never run."""

import re

import pytest
import torch

from stepfuse._drivers.kernels.triton import runtime
from stepfuse._tools import doctor, triton_setup


@pytest.fixture
def environment(monkeypatch):
    """Pretends to be a build of torch with some Tritons, and returns the calls of pip."""

    def pretend(tritons, hip=None, xpu=None):
        calls = []
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "xpu", xpu)
        monkeypatch.setattr(
            triton_setup.metadata, "packages_distributions", lambda: {"triton": tritons}
        )
        monkeypatch.setattr(triton_setup, "pip", lambda *words: calls.append(words))
        return calls

    return pretend


@pytest.mark.parametrize("tritons", [[], ["triton"], ["triton-windows"]])
def test_a_cuda_build_gets_the_release_that_suits_it(tritons, environment):
    calls = environment(tritons)
    triton_setup.install()
    assert calls == [("install", runtime.requirement())]


@pytest.mark.parametrize(
    ("tritons", "build", "cause"),
    [
        (["pytorch-triton-rocm"], {"hip": "6.4"}, "ROCm"),
        (["triton"], {"hip": "7.0"}, "ROCm"),  # AMD's own wheels have PyPI's name
        ([], {"hip": "7.0"}, "install torch again"),
        (["triton-xpu"], {"xpu": "20250101"}, "Intel"),
        (["pytorch-triton"], {}, "pytorch-triton provides"),  # a nightly build's
    ],
)
def test_another_makers_triton_is_left_alone(tritons, build, cause, environment, capsys):
    calls = environment(tritons, **build)
    triton_setup.install()
    assert (calls, cause in capsys.readouterr().out) == ([], True)


def rows_of_doctor(capsys):
    doctor.report()
    return dict(re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines())


def test_doctor_does_not_send_rocm_to_pypi(environment, monkeypatch, capsys):
    environment([], hip="6.4")
    monkeypatch.setattr(doctor, "_device", lambda: (torch.device("cuda", 0), "Radeon"))
    monkeypatch.setattr(runtime, "missing", lambda: "run pip install triton")
    rows = rows_of_doctor(capsys)
    assert ("ROCm" in rows["backend"], "pip" in rows["backend"]) == (True, False)


def test_doctor_sees_an_intel_gpu_and_its_triton(environment, monkeypatch, capsys):
    environment(["triton-xpu"], xpu="20250101")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda: "Arc")
    monkeypatch.setattr(doctor, "version", {"triton-xpu": "3.5.0"}.get)
    rows = rows_of_doctor(capsys)
    assert (rows["device"], rows["triton"]) == ("Arc", "3.5.0 (triton-xpu)")
    assert rows["backend"] == "torch (batched), because there are no kernels for xpu devices"
