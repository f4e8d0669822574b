"""A model of CIFAR-10's photographs learns a new style: emoji, or the images of a folder."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from quality.task import keep_in_bfloat16
from stepfuse._tools.images import lora, pictures

from .denoising import Denoising

_MOST_HELD_OUT = 300


class Lora(Denoising):
    updates, validate_every = 800, 100
    batch_size, validated, images = 2, 128, 100

    def __init__(self, folder: Path | None) -> None:
        paths = pictures.twemoji() if folder is None else pictures.files_in(folder)
        found = pictures.read(paths, lora.SIZE, Lora.images + _MOST_HELD_OUT)
        held_out, training = found.tensor_split([max(len(found) // 6, len(found) - Lora.images)])
        if len(held_out) < 2:
            raise SystemExit(f"{folder} needs at least 12 images, so that some can be held out.")
        super().__init__(training[: self.images], held_out)

    def model(self) -> nn.Module:
        return lora.add_lora(lora.pretrained())


class OverfitLora(Lora):
    """Far past its best point."""

    updates, validate_every, images = 1600, 200, 20


class FineTune(Lora):
    updates, validate_every = 400, 100

    def model(self) -> nn.Module:
        model = lora.pretrained()
        for module in [*model.modules()]:
            keep_in_bfloat16(module)
        # diffusers would cast the timesteps' embedding to the dtype of the first parameter.
        model.time_embedding.register_forward_pre_hook(lambda _, args: (args[0].float(),))
        return model
