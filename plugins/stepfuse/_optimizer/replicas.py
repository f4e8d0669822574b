"""Takes over from DistributedDataParallel, so that gradients are averaged a bucket at a time.

DDP's own buckets are a second copy of every gradient, and their order is fixed. Here the ranks
meet whenever their buckets are full, and average what all of them have by then. They agree on
that on the CPU, so nothing is read from the device.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from stepfuse import _torch
from stepfuse._drivers.collectives import add_over_ranks
from stepfuse._errors import OptionError
from stepfuse._state.blocks import Slot

from .step import Gradients


class Replicas:
    """``finish`` is called when a backward through one of the models ends."""

    def __init__(self, group: Any, finish: Callable[[], None]) -> None:
        self._group, self._finish = group, weakref.WeakMethod(finish)
        self._ranks, self._meeting_place = dist.get_world_size(group), _on_cpu(group)
        self._models: list[DistributedDataParallel] = []
        self._others: list[Slot] = []  # the models' parameters that are not the optimizer's
        self._has_handed_back = False
        #: False after a forward pass under ``no_sync``.
        self.syncs = True
        self.restart()

    def __contains__(self, model: object) -> bool:
        return model in self._models

    def restart(self) -> None:
        self._waiting: dict[Slot, Tensor] = {}
        #: Whether all ranks have finished, and no gradient has come since.
        self.has_finished = False

    def take_over(self, model: DistributedDataParallel) -> None:
        if model in self:
            return
        _torch.revive_if_unwanted(model)
        if _torch.is_idle(model):
            raise _refusal("that another fused optimizer is attached to")
        if obstacle := _torch.ddp_extra(model):
            raise _refusal(f"with {obstacle}")
        ours, its = map(dist.get_process_group_ranks, (self._group, model.process_group))
        if ours != its:
            raise _refusal("on two process groups")
        # The model may outlive the optimizer, so it holds us weakly.
        this = weakref.ref(self)

        def is_wanted() -> bool:
            return (alive := this()) is not None and alive.is_wanted

        @_torch.never_compiled
        def after_forward(model: Any, _: Any, output: Any) -> None:
            if (alive := this()) is not None and alive.is_wanted:
                alive.note_forward(model, output)

        model.register_forward_hook(after_forward)
        _torch.idle_ddp(model, is_wanted)
        self._models.append(model)

    @property
    def is_wanted(self) -> bool:
        """Once it is not, DDP averages again from its next forward pass on."""
        return not self._has_handed_back and self._finish() is not None

    def hand_back(self) -> None:
        self._has_handed_back = True

    def prepare(self, params: Sequence[Tensor]) -> None:
        """Call with the optimizer's parameters, before the first update."""
        for obstacle in filter(None, map(_torch.ddp_extra, self._models)):
            raise _refusal(f"with {obstacle}")
        ours = set(map(id, params))
        trained = (x for model in self._models for x in model.parameters() if x.requires_grad)
        self._others = [Slot(x, 0, 0, False) for x in dict.fromkeys(trained) if id(x) not in ours]

    def finish(self) -> None:
        """After the last meeting. DDP would average the other parameters' gradients too."""
        if self._others:
            some = [slot for slot in self._others if slot.param.grad is not None]
            grads = [*map(attrgetter("param.grad"), some)]
            self.meet(Gradients(some, grads), self._others, True, _leave_on_parameters)
        self.has_finished = True

    def meet(
        self, own: Gradients, slots: list[Slot], finished: bool, use: Callable[[Gradients], None]
    ) -> None:
        """``use`` gets averages, the same on every rank. A ``finished`` rank waits for the rest."""
        self._waiting.update(zip(*own, strict=True))
        while True:
            has = [slot in self._waiting for slot in slots]
            # The last column counts the ranks that have finished.
            marks = [[*has, False], [*(x or finished for x in has), finished]]
            counts = torch.tensor(marks, dtype=torch.int32, device="cpu")
            dist.all_reduce(counts, group=self._meeting_place)
            some, settled = counts.tolist()
            ready = [x for at, x in enumerate(slots) if some[at] and settled[at] == self._ranks]
            if ready:
                use(Gradients(ready, self._averaged(ready)))
            if not finished or settled[-1] == self._ranks:
                return

    @torch.no_grad()
    def _averaged(self, slots: list[Slot]) -> list[Tensor]:
        waiting = self._waiting
        grads = [waiting.pop(x) if x in waiting else torch.zeros_like(x.param) for x in slots]
        _torch.divide_each(grads, self._ranks)  # first, as a sum could overflow float16
        add_over_ranks([(self._group, grad) for grad in grads])
        return grads

    def note_forward(self, model: DistributedDataParallel, output: Any) -> None:
        if torch.is_grad_enabled():
            self.syncs = model.require_backward_grad_sync
            # A gradient's own hook cannot do this: it may run in a checkpoint's nested backward.
            for x in _torch.tensors_in(output):
                if x.grad_fn is not None:
                    x.register_hook(self._note_backward)

    def _note_backward(self, _: Tensor) -> None:
        if (finish := self._finish()) is not None:
            _torch.after_backward(finish)


def _leave_on_parameters(gradients: Gradients) -> None:
    for slot, grad in zip(*gradients, strict=True):
        slot.param.grad = grad


@cache
def _on_cpu(group: Any) -> Any:
    ranks = dist.get_process_group_ranks(group)
    everyone = len(ranks) == dist.get_world_size()
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=not everyone)


def _refusal(what: str) -> OptionError:
    return OptionError(
        f"fused_back_pass=True cannot be used under a DistributedDataParallel {what}, as it "
        "averages the gradients in DDP's place. Change that, or set fused_back_pass=False."
    )
