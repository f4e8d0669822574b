"""German to English from scratch, with fairseq's transformer and batching."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import fairseq_optim  # noqa: F401  (lets fairseq import on a current Python)

# isort: split
from fairseq import options
from fairseq.data import Dictionary, LanguagePairDataset
from fairseq.tasks.translation import TranslationTask

from .task import BITS

_MODEL = (
    "unused --arch transformer --share-decoder-input-output-embed"
    " --encoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 128"
    " --decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 128"
    " --encoder-attention-heads 4 --decoder-attention-heads 4"
)


class Translation:
    unit = BITS
    updates = 900
    validate_every = 75

    def __init__(self, data: Path) -> None:
        self._args = options.parse_args_and_arch(options.get_training_parser(), _MODEL.split())
        words = [
            TranslationTask.build_dictionary([str(data / f"train.{language}")], threshold=3)
            for language in ("de", "en")
        ]
        self._task = TranslationTask(self._args, *words)
        self._training = _batches(data, "train", words)
        self.validation = _batches(data, "valid", words)

    def model(self) -> torch.nn.Module:
        return self._task.build_model(self._args)

    def batches(self, seed: int) -> Iterator[Any]:
        generator = torch.Generator().manual_seed(seed)
        for _ in itertools.count():
            for index in torch.randperm(len(self._training), generator=generator):
                yield self._training[index]

    def loss(self, model: torch.nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        features, _ = model(**batch["net_input"], features_only=True)
        real = batch["target"] != self._task.target_dictionary.pad()
        logits = model.output_layer(features[real])
        return F.cross_entropy(logits, batch["target"][real], reduction="sum"), batch["ntokens"]


def _batches(data: Path, split: str, words: list[Dictionary]) -> list[Any]:
    sides: list[Any] = []
    for language, dictionary in zip(("de", "en"), words, strict=True):
        lines = (data / f"{split}.{language}").read_text(encoding="utf-8").splitlines()
        encoded = [dictionary.encode_line(line, add_if_not_exist=False).long() for line in lines]
        sides += [encoded, [len(line) for line in encoded], dictionary]
    pairs = LanguagePairDataset(*sides, shuffle=False)
    groups = pairs.batch_by_size(
        pairs.ordered_indices(), max_tokens=1024, required_batch_size_multiple=8
    )
    return [pairs.collater([pairs[index] for index in group]) for group in groups]
