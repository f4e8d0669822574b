"""The classes that Kohya names."""

import stepfuse

from ._adapter import Kohya, KohyaIn8Bits, KohyaWithAdafactor, KohyaWithBitsandbytes


class AdamW(stepfuse.AdamW):
    """`stepfuse.AdamW`."""

    _host_class = KohyaWithBitsandbytes


class AdamW8bit(stepfuse.AdamW):
    """`AdamW` with ``state_bits=8``. Kohya itself imports bitsandbytes for such a name."""

    _host_class = KohyaIn8Bits


class Lion(stepfuse.Lion):
    """`stepfuse.Lion`."""

    _host_class = KohyaWithBitsandbytes


class Lion8bit(stepfuse.Lion):
    """`Lion` with ``state_bits=8``. Kohya itself imports bitsandbytes for such a name."""

    _host_class = KohyaIn8Bits


class ProdigyPlusScheduleFree(stepfuse.ProdigyPlusScheduleFree):
    """`stepfuse.ProdigyPlusScheduleFree`. Kohya knows by this name to call ``eval()``."""

    _host_class = Kohya


# The name that `_scheduling` gives Kohya when the optimizer needs a scheduler after all.
ProdigyPlusWithScheduler = ProdigyPlusScheduleFree


class AutoScheduleFree(stepfuse.Auto):
    """`stepfuse.Auto`, under a name by which Kohya knows to call ``eval()``."""

    _host_class = Kohya


class Prodigy(stepfuse.Prodigy):
    """`stepfuse.Prodigy`."""

    _host_class = Kohya


class NAG(stepfuse.NAG):
    """`stepfuse.NAG`."""

    _host_class = Kohya


class DAdaptAdan(stepfuse.DAdaptAdan):
    """`stepfuse.DAdaptAdan`."""

    _host_class = Kohya


class Kron(stepfuse.Kron):
    """`stepfuse.Kron`."""

    _host_class = Kohya


class Adafactor(stepfuse.Adafactor):
    """`stepfuse.Adafactor` with the defaults of Kohya's, so it takes relative steps."""

    _host_class = KohyaWithAdafactor
