"""A small GPT-2 from scratch, on the bytes of German text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

from .task import BITS

_CONTEXT, _ROWS = 64, 12


class LanguageModel:
    unit = BITS
    updates = 1000
    validate_every = 125

    def __init__(self, data: Path) -> None:
        self._text, valid = (
            torch.tensor(list((data / f"{split}.de").read_bytes())) for split in ("train", "valid")
        )
        self.validation = list(valid.unfold(0, _CONTEXT + 1, _CONTEXT)[:512].split(32))

    def model(self) -> torch.nn.Module:
        size = {"n_positions": _CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 4}
        # Less than one pass over the text leaves nothing for dropout to do.
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        bytes_only = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}
        config = GPT2Config(**size, **no_dropout, **bytes_only, activation_function="gelu")
        return GPT2LMHeadModel(config)

    def batches(self, seed: int) -> Iterator[torch.Tensor]:
        windows = self._text.unfold(0, _CONTEXT + 1, _CONTEXT)
        order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
        return (windows[rows] for rows in order.split(_ROWS))

    def loss(self, model: torch.nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, int]:
        logits = model(batch[:, :-1], use_cache=False).logits
        targets = batch[:, 1:].flatten()
        return F.cross_entropy(logits.flatten(0, 1), targets, reduction="sum"), len(targets)
