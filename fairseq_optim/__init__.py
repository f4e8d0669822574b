"""stepfuse's optimizers for fairseq. Importing this registers them; it has no other interface.

After ``stepfuse setup fairseq``, importing fairseq imports this too.
"""

from . import _compat

_compat.import_fairseq()

from . import _optimizers, _trainer  # noqa: E402, F401

_trainer.patch()
