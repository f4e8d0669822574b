"""The speed and memory that the kernels aim at, each against a yardstick in the same run."""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import published
import shape_sets
import stepfuse
import traffic
from peak_memory import peak_gb
from step_time import medians

Shapes = list[tuple[int, ...]]

_SECONDS = 8


class Goal(NamedTuple):
    name: str
    result: str
    aim: str
    share: float  # 1 or more if the goal is met
    detail: str


def measure(device: str) -> Iterator[Goal]:
    yield from _lora(device)
    for name in ("Prodigy + Schedule-Free", "Adafactor"):
        yield _bandwidth(name, device)
    yield _kron(device)
    yield _memory(device)


def _shapes(name: str, device: str) -> Shapes:
    if device == "cpu":
        return [tuple(min(n, 40) for n in shape) for shape in shape_sets.shapes(name)[::600]]
    torch.cuda.empty_cache()
    # A smaller card gets fewer tensors of each shape.
    return shape_sets.shapes(name, torch.cuda.mem_get_info()[0] / 12)


def _times(makers: list[Any], shapes: Shapes, device: str) -> list[float]:
    steps = [make(shape_sets.parameters(shapes, device=device)).step for make in makers]
    return _warm_medians(steps, device)


def _warm_medians(steps: list[Any], device: str) -> list[float]:
    for step in steps * 2:  # the first steps compile
        step()
    return medians(steps, _SECONDS if device == "cuda" else 0, device)


def _lora(device: str) -> Iterator[Goal]:
    kernels = partial(stepfuse.ProdigyPlusScheduleFree, backend="triton")
    batched = partial(stepfuse.ProdigyPlusScheduleFree, backend="torch")
    makers = [kernels, batched, published.prodigy, partial(torch.optim.AdamW, fused=True)]
    ours, in_torch, theirs, adamw = _times(makers, _shapes("sdxl_lora_r32", device), device)
    name = "Prodigy + Schedule-Free, SDXL LoRA"
    detail = f"{ours:.1f} ms (torch path {in_torch:.1f} ms), published {theirs:.1f} ms"
    yield Goal(f"{name}: speed-up", f"{theirs / ours:.1f}x", "50x", theirs / ours / 50, detail)
    ratio, detail = ours / adamw, f"fused AdamW {adamw:.1f} ms"
    yield Goal(f"{name}: time over AdamW's", f"{ratio:.2f}x", "1.5x at most", 1.5 / ratio, detail)


def _bandwidth(name: str, device: str) -> Goal:
    make, shapes = traffic.OPTIMIZERS[name], _shapes("sdxl_unet_full", device)
    elements = sum(map(math.prod, shapes))
    each = traffic.bytes_per_element(make, shapes, torch.bfloat16)
    optimizer = make(shape_sets.parameters(shapes, torch.bfloat16, device), backend="triton")
    source = torch.ones(elements // 4, dtype=torch.float32, device=device)
    step, copy = _warm_medians([optimizer.step, partial(source.clone().copy_, source)], device)
    ours, card = each * elements / step / 1e6, 2 * source.nbytes / copy / 1e6  # GB/s
    detail = f"{elements / 1e9:.2f} G elements of {each:.1f} bytes in {step:.1f} ms"
    detail += f"; a copy moves {card:.0f} GB/s"
    return Goal(
        f"{name}, SDXL U-Net: bandwidth", f"{ours / card:.0%}", "70%", ours / card / 0.7, detail
    )


def _kron(device: str) -> Goal:
    makers = [partial(x, memory_save_mode="one_diag") for x in (stepfuse.Kron, published.kron)]
    ours, theirs = _times(makers, _shapes("sd15_lora_r16", device), device)
    detail = f"one_diag: {ours:.1f} ms, timm's uncompiled {theirs:.1f} ms"
    return Goal(
        "Kron, SD 1.5 LoRA: speed-up", f"{theirs / ours:.1f}x", "10x", theirs / ours / 10, detail
    )


def _memory(device: str) -> Goal:
    shapes = _shapes("sdxl_unet_full", device)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, fused = (
            pool.apply(peak_gb, ("ProdigyPlusScheduleFree", shapes, torch.bfloat16, fuse, device))
            for fuse in (False, True)
        )
    gradients = 2 * sum(map(math.prod, shapes)) / 1e9
    saved = (plain - fused) / gradients
    detail = f"{plain:.2f} GB unfused, {fused:.2f} GB fused, gradients {gradients:.2f} GB"
    return Goal(
        "Fused SDXL U-Net: gradients' memory saved", f"{saved:.0%}", "90%", saved / 0.9, detail
    )
