"""What Kohya minds in a config that still names another's optimizer, where ours would not."""

from __future__ import annotations

from .. import _arguments
from . import commas, rates
from .findings import Findings
from .optimizer_types import Choice
from .settings import Settings

_READ_THE_DEFAULT_RATE = ("polynomial", "cosine_with_min_lr")


def review(choice: Choice, settings: Settings, findings: Findings) -> None:
    origin, name = choice.origin, choice.name
    assert origin.takes is not None
    unlike = ", which takes its arguments" * name.lower().startswith(("dadaptadam", "dadaptation"))
    findings.warn(
        f'optimizer_type={name!r} does not select stepfuse. Checking it as "{origin.path}"'
        + ' with "state_bits=8"' * ("state_bits" in origin.implies)
        + f"{unlike}. `stepfuse convert` makes the switch."
    )
    options, repairs = _arguments.parse(settings.get("optimizer_args"))
    if not repairs:
        options = _arguments.as_kohya_reads(settings.arguments("optimizer_args"))
    for key in options:
        if key != key.strip():
            findings.error(f"{name} takes the space in {key!r} for part of the name. Remove it.")
        elif key not in origin.takes.split():
            findings.error(f"{name} takes no {key!r}. Remove it from optimizer_args.")
    commas.review(settings, "optimizer_args", findings)
    is_relative = options.get("relative_step", True) or options.get("warmup_init")
    if origin.ours == "Adafactor" and is_relative:
        _review_relative_steps(name, settings, findings)
        return
    if origin.ours == "Adafactor" and settings.text("lr_scheduler").startswith("adafactor"):
        findings.error('lr_scheduler "adafactor" needs relative steps. Choose "constant".')
    applied = rates.applied(settings)
    read = {rate.key for rate in applied}
    # Adafactor alone does not check a default rate, which only these schedulers then read.
    if origin.ours != "Adafactor" or settings.text("lr_scheduler") in _READ_THE_DEFAULT_RATE:
        read.add("learning_rate")
    for key in read - {"text_encoder_lr", "block_lr"}:
        settings.number(key)
    if origin.ours in ("Prodigy", "DAdaptAdan", "Lion") and not settings.number("learning_rate"):
        findings.error(f"{name} refuses a learning_rate of 0, even if no part uses it. Raise it.")
    every = rates.with_multiples(applied, settings)
    if len({rate.value for rate in every}) < 2 or settings.has_an_optimizer_for_each_rate:
        return
    keys = ", ".join(dict.fromkeys(rate.key for rate in every))
    if origin.needs_one_rate:
        findings.error(
            f"{name} stops at rates that differ. Make {keys} give one rate, or switch to "
            f'"{origin.path}", which takes several.'
        )
    elif origin.takes_first_rate:
        findings.warn(f"{name} trains every part at the first one's rate, whatever is in {keys}.")


def _review_relative_steps(name: str, settings: Settings, findings: Findings) -> None:
    if "." in name:
        findings.error(f'{name} refuses a rate with relative steps. Write it as "Adafactor".')
    elif settings.number("lr_warmup_steps"):
        findings.error("Kohya refuses a warm-up with relative steps. Set lr_warmup_steps to 0.")
    if settings.text("lr_scheduler_type") and not settings.is_musubi:
        findings.error("Relative steps leave no rate to schedule. Remove lr_scheduler_type.")
