"""Which rates a run applies, and whether it can learn with them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepfuse._optimizer.host import ADAM_SIZED, OptionError

from .findings import Findings
from .settings import ENCODER_RATES, NETWORK_RATES, PART_RATES, Settings, as_number

_FINE_TUNE_KEYS = (
    *(*ENCODER_RATES, "train_text_encoder", "block_lr"),
    *("fused_optimizer_groups", "blockwise_fused_optimizers"),
)
# Steps below this are lost to rounding, even in float32 weights.
_NEGLIGIBLE = 1e-9
# No optimizer whose steps are about as large as its rate trains at this one.
_RUINOUS = 0.1


@dataclass(frozen=True)
class Rate:
    key: str
    value: float
    is_encoders: bool = False


def applied(settings: Settings) -> list[Rate]:
    """The rate of each part that is trained, with the setting that it comes from. None is 0."""
    rates = _of_a_network(settings) if is_network(settings) else _of_a_whole_model(settings)
    for rate in rates:
        if rate.value < 0:
            raise OptionError(f"{rate.key}={rate.value:g} is negative. Remove the minus sign.")
    return [rate for rate in rates if rate.value]


def leading(rates: list[Rate]) -> list[Rate]:
    """Those of the U-Net, unless only the text encoder is trained."""
    return [rate for rate in rates if not rate.is_encoders] or rates


def has_lora_plus(settings: Settings) -> bool:
    return any(item.startswith("loraplus_") for item in settings.arguments("network_args"))


def review(settings: Settings, findings: Findings) -> list[Rate]:
    """What holds for any optimizer."""
    _review_ignored(settings, findings)
    if not (rates := applied(settings)):
        zeros = [key for key in ("learning_rate", *NETWORK_RATES) if key in settings]
        raise OptionError(
            "Every part that is trained has a rate of 0, or none is trained. Raise "
            f"{' or '.join(zeros or ['learning_rate'])}, and set at most one network_train_*_only."
        )
    if has_lora_plus(settings):  # Kohya multiplies the rates, which text does not survive
        for key in {rate.key for rate in rates} - {"text_encoder_lr", "block_lr"}:
            settings.number(key)
    return rates


def review_sizes(rates: list[Rate], optimizer: Any, settings: Settings, findings: Findings) -> None:
    name, options = optimizer.declaration.name, optimizer.param_groups[0]
    if options.get("relative_step"):
        return
    finds_step = "d0" in options
    small = ADAM_SIZED if finds_step else _NEGLIGIBLE
    # A first step size that is large enough makes up for a small rate.
    is_stalled = all(
        rate.value < small and rate.value * options.get("d0", 0) < 1e-6 for rate in leading(rates)
    )
    for rate in rates:
        stated = f"a rate of {rate.value:g}" + " (Kohya's default)" * (rate.key not in settings)
        if rate.value < small:
            part = "the text encoder" if rate.is_encoders else "the model"
            message = (
                f"{name} finds its own step size, and {stated} multiplies it, so {part} will "
                f"learn next to nothing. Set {rate.key} to 1."
                if finds_step
                else f"At {stated}, {part} will learn nothing. Raise {rate.key}."
            )
            (findings.error if is_stalled and rate in leading(rates) else findings.warn)(message)
        elif not finds_step and name != "NAG" and rate.value >= _RUINOUS:
            findings.warn(
                f"{name} applies {stated} as it is, which is likely to ruin the weights. Only an "
                f"optimizer that finds its step size wants 1. Lower {rate.key}, to 1e-4 or less."
            )


def mapped(settings: Settings, key: str, function: Callable[[float], float]) -> Any:
    """The value of a rate's setting, in its own form, with each rate passed through a function."""
    if key == "block_lr":
        return ",".join(f"{function(rate):g}" for rate in _block_rates(settings))
    if isinstance(settings.get(key), list):
        return [float(function(as_number(key, x, quoted=True))) for x in settings[key]]
    return function(settings.number(key))


def _block_rates(settings: Settings) -> list[float]:
    words = filter(None, settings.text("block_lr").split(","))
    return [as_number("block_lr", word, quoted=True) for word in words]


def is_network(settings: Settings) -> bool:
    """network_module may be left to the command line, and then the other keys tell."""
    if settings.text("network_module"):
        return True
    hints = (*NETWORK_RATES, "network_train_unet_only", "network_train_text_encoder_only")
    return any(key in settings for key in hints) and not settings.keys() & _FINE_TUNE_KEYS


def _rate(settings: Settings, key: str, is_encoders: bool = False) -> Rate:
    key = key if key in settings else "learning_rate"
    return Rate(key, settings.number(key, quoted=True), is_encoders)


def _of_a_network(settings: Settings) -> list[Rate]:
    """In the order of Kohya's groups."""
    if settings.is_musubi:
        return [_rate(settings, "learning_rate")]
    rates = []
    if not settings.get("network_train_unet_only"):
        given = settings.get("text_encoder_lr", [])
        # Of a number in quotes, Kohya would take the first character for the rate.
        rates = [
            Rate("text_encoder_lr", as_number("text_encoder_lr", x, quoted=x is not given), True)
            for x in (given if isinstance(given, list) else [given])
        ] or [_rate(settings, "learning_rate", True)]
    if not settings.get("network_train_text_encoder_only"):
        rates.append(_rate(settings, "unet_lr"))
    return rates


def _of_a_whole_model(settings: Settings) -> list[Rate]:
    rates = [Rate("block_lr", value) for value in _block_rates(settings)]
    rates = rates or [_rate(settings, "learning_rate")]
    rates += [_rate(settings, key) for key in PART_RATES if key in settings]
    is_stopped = (settings.number("stop_text_encoder_training") or 0) < 0
    if settings.get("train_text_encoder", True) and not is_stopped:
        rates += [_rate(settings, key, True) for key in ENCODER_RATES if key in settings]
    return rates


def _review_ignored(settings: Settings, findings: Findings) -> None:
    """Rates under another trainer's names."""
    if settings.is_musubi:
        trainer, names = "musubi-tuner", dict.fromkeys(NETWORK_RATES, "learning_rate")
    elif not is_network(settings):
        trainer = "A fine-tune (there is no network_module)"
        names = {"unet_lr": "learning_rate"}
        if settings.get("train_text_encoder"):
            names["text_encoder_lr"] = "learning_rate_te, or learning_rate_te1 and so on"
    else:
        trainer, names = "A LoRA", {}
        if not settings.get("network_train_unet_only"):
            names = dict.fromkeys(ENCODER_RATES, "text_encoder_lr")
        if not settings.text("network_module"):
            findings.note("There is no network_module, but the rates are read as a LoRA's.")
    for key, right in names.items():
        if settings.get(key) and settings[key] != settings.get(right):
            findings.warn(f"{trainer} ignores {key}. It reads {right}.")
