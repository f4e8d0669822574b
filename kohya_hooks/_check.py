"""``stepfuse check``: builds the optimizer of a Kohya config, without Kohya or a model."""

from __future__ import annotations

import argparse
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

import kohya_hooks
from stepfuse._optimizer.host import OptionError, nearest

from . import _arguments
from ._report import logger

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KOHYA_DEFAULTS = {
    "optimizer_type": "",
    "optimizer_args": None,
    "learning_rate": 2e-6,
    "unet_lr": None,
    "text_encoder_lr": None,
    "max_grad_norm": 1.0,
    "lr_scheduler": "constant",
    "fused_backward_pass": False,
    "gradient_checkpointing": False,
    "scale_weight_norms": None,
}
_KOHYA_NAMES = {"sgdnesterov": "NAG"}


class _Findings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.errors = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.errors += record.levelno >= logging.ERROR
        for line in record.getMessage().splitlines():
            sys.stdout.write(f"{record.levelname.lower()}: {line}\n")


def check(path: Path) -> int:
    """Print what is wrong or doubtful, and return the exit status."""
    findings = _Findings()
    logger.addHandler(findings)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _build(_settings(path))
        for warning in caught:
            logger.warning("%s", warning.message)
    except OptionError as error:
        logger.error("%s", error)
    finally:
        logger.removeHandler(findings)
    sys.stdout.write(f"{path}: {'will not train' if findings.errors else 'ok'}\n")
    return int(findings.errors > 0)


def _settings(path: Path) -> argparse.Namespace:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8"))  # as Kohya reads it
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise OptionError(f"Not TOML in UTF-8 without a byte order mark: {error}") from None
    settings = dict(_KOHYA_DEFAULTS)
    for key, value in document.items():
        settings.update(value if isinstance(value, dict) else {key: value})
    return argparse.Namespace(**settings)


def _build(args: argparse.Namespace) -> None:
    """The optimizer finds ``args`` in this frame, as it does in Kohya's."""
    cls = _class_for(str(args.optimizer_type))
    options, repairs = _arguments.parse(args.optimizer_args)
    for typed, mended in repairs:
        logger.error("Kohya cannot read %s in optimizer_args. Write it as %s.", typed, mended)
    if "lr" in options:
        raise OptionError("Kohya passes lr itself. Set learning_rate, not lr in optimizer_args.")
    if args.fused_backward_pass:
        options["fused_back_pass"] = True
        logger.warning(
            "fused_backward_pass needs the launcher, `python -m kohya_hooks SCRIPT ...`. Without "
            'it, drop that setting and add "fused_back_pass=True" to optimizer_args.'
        )
    text_rates = args.text_encoder_lr
    rates = [args.unet_lr, *(text_rates if isinstance(text_rates, list) else [text_rates])]
    groups = [
        {"params": [torch.zeros(1, requires_grad=True)], **({} if rate is None else {"lr": rate})}
        for rate in rates
    ]
    cls(groups, lr=args.learning_rate, **options)


def _class_for(optimizer_type: str) -> Any:
    names = {name.lower(): name for name in kohya_hooks.__all__} | _KOHYA_NAMES
    match = nearest(optimizer_type.rpartition(".")[2], names, cutoff=0.8)
    if match is None:
        choices = ", ".join(f"kohya_hooks.{name}" for name in kohya_hooks.__all__)
        raise OptionError(f"optimizer_type={optimizer_type!r} is none of stepfuse's: {choices}.")
    ours = f"kohya_hooks.{names[match]}"
    if optimizer_type != ours:
        broken = optimizer_type.lower().startswith(("kohya", "stepfuse"))
        logger.log(
            logging.ERROR if broken else logging.WARNING,
            'optimizer_type=%r does not select stepfuse. Checking it as "%s".',
            optimizer_type,
            ours,
        )
    if ours.endswith("8bit"):
        logger.warning(
            'Kohya imports bitsandbytes for a type that ends in 8bit. "%s" with "state_bits=8" in '
            "optimizer_args is the same, and needs none.",
            ours.removesuffix("8bit"),
        )
    return getattr(kohya_hooks, names[match])
