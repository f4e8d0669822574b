"""Finds the device, and chooses and orders the tests for it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import interpreter
from gpu import simulate

interpreter.deselect()


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Without a GPU, run pytest again on the simulated device, which must precede torch."""
    if torch.cuda.is_available():
        return None
    if simulate.is_active():
        raise pytest.UsageError("The simulated device did not start. Is a torch for CPUs in use?")
    try:
        environment = simulate.environment()
    except simulate.Unavailable as error:
        raise pytest.UsageError(f"torch finds no GPU. {error}") from None
    command = [sys.executable, "-m", "pytest", *config.invocation_params.args]
    return subprocess.call(command, env=environment)


def pytest_collection_modifyitems(config, items):
    if any(Path(__file__).parent not in item.path.parents for item in items):
        raise pytest.UsageError("Run tests/gpu by itself: the others need Triton's interpreter.")
    absent = "real_gpu" if simulate.is_active() else "simulated"
    config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker(absent)])
    items[:] = sorted((x for x in items if not x.get_closest_marker(absent)), key=_rank)


def _rank(item):
    """A run that is cut short has then done what tells most."""
    return not item.get_closest_marker("telling"), bool(item.get_closest_marker("thorough"))


def pytest_terminal_summary(terminalreporter):
    major, minor = torch.cuda.get_device_capability()
    device = "a simulated device" if simulate.is_active() else torch.cuda.get_device_name()
    terminalreporter.write_line(
        f"Ran on {device}, sm_{major}{minor}, with torch {torch.__version__}."
    )


@pytest.fixture(autouse=True)
def _finished():
    """A kernel's error belongs to the test that launched it. Other workers need the memory."""
    yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
