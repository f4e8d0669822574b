"""A search for the scale of d, which opens a run whose gradients are mostly noise.

Noise inflates the denominator of Prodigy's estimate, so a fine-tune on batches of one or two spends
hundreds of steps far below its rate. The sign of the numerator's newest term, the ``agreement``, is
reliable even then: it stays positive until going further the same way would raise the loss.
"""

from __future__ import annotations

from typing import NamedTuple

from stepfuse._language.scalars import Scalar, where
from stepfuse._optimizer.readings import ADAM_SIZED

#: A group's count of misses, which is all the state that the search has.
MISSES = "d_misses"
_MOST_MISSES = 6
_FIRST_PUSH, _FADE = 0.25, 0.7  # the share by which d moves in a step, and what a miss leaves of it
# An estimate this far above the rate means clean gradients, and counts as a miss. The search must
# leave such a run to the estimate: a transformer from scratch is ruined well before the sign turns.
_CLEAN = 1.5


class Search(NamedTuple):
    """One step of it. ``lr`` is that of the fastest group."""

    misses: Scalar
    agreement: Scalar
    lr: float

    def pushed(self, d: Scalar) -> Scalar:
        """Up while the gradient agrees, and twice as far down, as the sign turns late."""
        factor = where(self._is_on(), 1 + _FIRST_PUSH * _FADE**self.misses, 1.0)
        lowered = where(self.agreement < 0, d / (factor * factor), d)
        return where(self.agreement > 0, d * factor, lowered)

    def judged(self, d: Scalar, estimate: Scalar) -> tuple[Scalar, Scalar]:
        """The new count of misses, and a factor for the next d.

        The search finds the same rate whatever ``lr`` is. That rate becomes d at the end, or d
        would make up for ``lr``.
        """
        is_miss = self._is_on() & ((self.agreement < 0) | (estimate > _CLEAN * self.lr * d))
        misses = self.misses + where(is_miss, 1.0, 0.0)
        return misses, where(is_miss & (misses >= _MOST_MISSES), self.lr, 1.0)

    def _is_on(self) -> Scalar:
        """It waits out the start of a warm-up, and never hides a rate that was meant for Adam."""
        return self.misses < (_MOST_MISSES if self.lr >= ADAM_SIZED else 0)
