"""State as torch.distributed.checkpoint needs it, and back.

That loads into the state of a fresh optimizer, so entries and shapes must depend on the model
alone: not on its values, the length of the run or the number of ranks.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepfuse._language.blocking import BLOCK
from stepfuse._language.trace import StateSpec
from stepfuse._state.forms import scales_shape
from stepfuse._state.loading import Entry, SavedGroup, drop
from stepfuse._state.shards import by_row_shape, sample_places, sharded_like
from stepfuse._torch import is_sharded, local

from .algorithm import Algorithm
from .declared import Declared

_AS_IN_FORMAT_1 = {"state_bits": (None,), "weight_bits": (None, 16), "max_grad_norm": (None, 0)}


def make_uniform(algorithm: Algorithm, saved: dict[str, Any]) -> None:
    """Lay samples and scales out by row, and put zeros for entries that a run does without."""
    for values, group in zip(saved["param_groups"], algorithm.run.groups, strict=True):
        declared = Declared(algorithm, group)
        # It asks for every key, and a checkpoint of format 1 lacks these.
        drop(values, *(key for key, old in _AS_IN_FORMAT_1.items() if values[key] in old))
        drop(values, *(key for key, old in algorithm.format_1_options if values[key] == old))
        for key, param in zip(values["params"], group["params"], strict=True):
            if not (state := saved["state"].get(key)):
                continue
            entry = Entry(param, key, state)
            for name, spec in declared.specs(entry, fullest=True).items():
                if name not in state:
                    if name not in declared.specs(entry):  # else it is still in another form
                        state[name] = _zeros(spec, param)
                elif spec.run and state[name].ndim == 1:
                    state[name] = _by_element(state[name], param)
                elif spec.stride > 1 and state[name].ndim == 1:
                    state[name] = _by_row(state[name], param, spec.stride)
            state.update({name: None for part in algorithm.parts for name in part.set_aside})


def fit(declared: Declared, saved: SavedGroup) -> None:
    """Undo `make_uniform`, and lay samples and scales out as each parameter wants them."""
    for entry in saved.entries:
        param, _, state = entry
        for name, x in state.items():
            if is_sharded(x) and not (
                is_sharded(param) and local(x).shape[:1] == local(param).shape[:1]
            ):
                raise ValueError(
                    f"The saved {name!r} of parameter {entry.key} is one rank's shard, and does "
                    "not fit this rank's. To change the sharding, use torch.distributed.checkpoint."
                )
        specs = declared.specs(entry)
        for name in declared.specs(entry, fullest=True).keys() - specs.keys():
            state.pop(name, None)
        flat_scales = scales_shape(param.shape, 0)
        for name, x in state.items() if is_sharded(param) else ():
            if isinstance(x, Tensor) and (x.dtype, x.shape) == (torch.uint8, flat_scales):
                state[name] = _by_element(x, param)
        for name, spec in specs.items():
            if not isinstance(x := state.get(name), Tensor):
                continue
            if spec.run and spec.shape == flat_scales and x.shape == (*param.shape, 1):
                firsts = x.flatten()[::BLOCK]
                state[name] = firsts if torch.equal(_by_element(firsts, param), x) else x
            if spec.stride == 1:
                continue
            if is_sharded(param) and x.shape == spec.saved_shape:
                state[name] = _by_row(x, param, spec.stride)
            elif not is_sharded(param) and x.shape == by_row_shape(param.shape, spec.stride):
                state[name] = x[_real(param, spec.stride, x.device)]


def _by_element(scales: Tensor, param: Tensor) -> Tensor:
    """For blocks that run on from row to row, and so from rank to rank."""
    return scales.repeat_interleave(BLOCK)[: param.numel()].view(*param.shape, 1)


def _real(param: Tensor, stride: int, device: torch.device) -> Tensor:
    return sample_places(param.shape, stride, 0, by_row_shape(param.shape, stride)[0], device)[1]


def _by_row(samples: Tensor, param: Tensor, stride: int) -> Tensor:
    real = _real(param, stride, samples.device)
    return samples.new_zeros(real.shape).masked_scatter_(real, samples)


def _zeros(spec: StateSpec, param: Tensor) -> Tensor:
    shape = by_row_shape(param.shape, spec.stride) if spec.stride > 1 else spec.saved_shape
    if not is_sharded(param) or param.shape[:1] <= (1,):
        return local(param).new_zeros(shape, dtype=spec.dtype)
    rows = local(param).new_zeros((len(local(param)), *shape[1:]), dtype=spec.dtype)
    return sharded_like(rows, param)
