"""The speed and memory that the kernels aim at, each against a yardstick in the same run."""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

import published
import shape_sets
import stepfuse
import traffic
from kernel_checks import matmul_precision
from peak_memory import peak_gb
from timing import CYCLE, medians, repeated

Shapes = list[tuple[int, ...]]

_SECONDS = 4


class Goal(NamedTuple):
    name: str
    result: str
    aim: str
    share: float  # 1 or more if the goal is met
    detail: str


def measures(device: str) -> list[Callable[[], Iterable[Goal]]]:
    """The most telling come first, as a run may be cut short."""
    found: list[Callable[[str], Iterable[Goal]]] = [_adamw, _eight_bits, _prodigy, _auto, _lion]
    found += [partial(_bandwidth, name) for name in ("Prodigy + Schedule-Free", "Adafactor")]
    return [partial(measure, device) for measure in (*found, _kron, _memory)]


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


def _speed_up(name: str, ours: float, theirs: float, aim: float, detail: str) -> Goal:
    return Goal(name, f"{theirs / ours:.2f}x", f"{aim:g}x", theirs / ours / aim, detail)


def _beside_bitsandbytes(makers: list[Any], name: str, device: str) -> tuple[list[float], str]:
    """The times of ``makers`` on a LoRA, and a remark on the 8-bit optimizer ``name``."""
    shapes = _shapes("sdxl_lora_r32", device)
    if not find_spec("bitsandbytes"):
        return _times(makers, shapes, device), "bitsandbytes is not installed"
    *times, theirs = _times([*makers, partial(published.bitsandbytes, name)], shapes, device)
    return times, f"bitsandbytes' {name} {theirs:.1f} ms"


def _adamw(device: str) -> Iterator[Goal]:
    makers = [partial(stepfuse.AdamW, backend="triton"), partial(published.adamw, fused=True)]
    (ours, theirs), remark = _beside_bitsandbytes(makers, "AdamW8bit", device)
    detail = f"{ours:.1f} ms, torch's fused {theirs:.1f} ms, {remark}"
    yield _speed_up("AdamW, SDXL LoRA: speed-up", ours, theirs, 1, detail)


def _eight_bits(device: str) -> Iterator[Goal]:
    ours = partial(stepfuse.AdamW, state_bits=8, backend="triton")
    for label, name, dtype, aim in (
        ("SDXL LoRA", "sdxl_lora_r32", torch.float32, 3),
        ("SDXL U-Net", "sdxl_unet_full", torch.bfloat16, 1),
    ):
        title, shapes = f"8-bit AdamW, {label}: speed-up", _shapes(name, device)
        params = shape_sets.parameters(shapes, dtype, device)  # shared, to fit in memory
        steps = [ours(params).step]
        if not find_spec("bitsandbytes"):
            (alone,) = _warm_medians(steps, device)
            yield Goal(
                title, "none", f"{aim}x", 0, f"{alone:.1f} ms; bitsandbytes is not installed"
            )
            continue
        times = _warm_medians([*steps, published.bitsandbytes("AdamW8bit", params).step], device)
        yield _speed_up(title, *times, aim, "{:.1f} ms, bitsandbytes' {:.1f} ms".format(*times))


def _lion(device: str) -> Iterator[Goal]:
    makers = [partial(stepfuse.Lion, backend="triton"), partial(published.adamw, fused=True)]
    (ours, adamw), remark = _beside_bitsandbytes(makers, "Lion8bit", device)
    detail = f"{ours:.1f} ms, torch's fused AdamW {adamw:.1f} ms, {remark}"
    yield _speed_up("Lion, SDXL LoRA: speed-up over AdamW", ours, adamw, 1, detail)


def _auto(device: str) -> Iterator[Goal]:
    shapes = _shapes("sdxl_lora_r32", device)
    makers = (partial(stepfuse.Auto, backend="triton"), published.prodigy)
    auto, prodigy = (make(shape_sets.parameters(shapes, device=device)) for make in makers)
    for precision, label in (("highest", "off"), ("high", "on")):
        with matmul_precision(precision):
            cycle, theirs = _warm_medians([repeated(auto.step, CYCLE), prodigy.step], device)
        detail = f"{cycle / CYCLE:.1f} ms, published Prodigy + Schedule-Free {theirs:.1f} ms"
        yield _speed_up(
            f"Auto, SDXL LoRA, TF32 {label}: speed-up", cycle / CYCLE, theirs, 10, detail
        )


def _prodigy(device: str) -> Iterator[Goal]:
    kernels = partial(stepfuse.ProdigyPlusScheduleFree, backend="triton")
    batched = partial(stepfuse.ProdigyPlusScheduleFree, backend="torch")
    makers = [kernels, batched, published.prodigy, partial(torch.optim.AdamW, fused=True)]
    ours, in_torch, theirs, adamw = _times(makers, _shapes("sdxl_lora_r32", device), device)
    name = "Prodigy + Schedule-Free, SDXL LoRA"
    detail = f"{ours:.1f} ms (torch path {in_torch:.1f} ms), published {theirs:.1f} ms"
    yield _speed_up(f"{name}: speed-up", ours, theirs, 50, detail)
    ratio, detail = ours / adamw, f"fused AdamW {adamw:.1f} ms"
    yield Goal(f"{name}: time over AdamW's", f"{ratio:.2f}x", "1.5x at most", 1.5 / ratio, detail)


def _bandwidth(name: str, device: str) -> Iterator[Goal]:
    make, shapes = traffic.OPTIMIZERS[name], _shapes("sdxl_unet_full", device)
    elements = sum(map(math.prod, shapes))
    each = traffic.bytes_per_element(make, shapes, torch.bfloat16)
    optimizer = make(shape_sets.parameters(shapes, torch.bfloat16, device), backend="triton")
    source = torch.ones(elements // 4, dtype=torch.float32, device=device)
    step, copy = _warm_medians([optimizer.step, partial(source.clone().copy_, source)], device)
    ours, card = each * elements / step / 1e6, 2 * source.nbytes / copy / 1e6  # GB/s
    detail = f"{elements / 1e9:.2f} G elements of {each:.1f} bytes in {step:.1f} ms"
    detail += f"; a copy moves {card:.0f} GB/s"
    yield Goal(
        f"{name}, SDXL U-Net: bandwidth", f"{ours / card:.0%}", "70%", ours / card / 0.7, detail
    )


def _kron(device: str) -> Iterator[Goal]:
    makers = [partial(x, memory_save_mode="one_diag") for x in (stepfuse.Kron, published.kron)]
    ours, theirs = _times(makers, _shapes("sd15_lora_r16", device), device)
    detail = f"one_diag: {ours:.1f} ms, timm's uncompiled {theirs:.1f} ms"
    yield _speed_up("Kron, SD 1.5 LoRA: speed-up", ours, theirs, 10, detail)


def _memory(device: str) -> Iterator[Goal]:
    shapes = _shapes("sdxl_unet_full", device)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, fused = (
            pool.apply(peak_gb, ("Prodigy + Schedule-Free", shapes, torch.bfloat16, fuse, device))
            for fuse in (False, True)
        )
    gradients = 2 * sum(map(math.prod, shapes)) / 1e9
    saved = (plain - fused) / gradients
    detail = f"{plain:.2f} GB unfused, {fused:.2f} GB fused, gradients {gradients:.2f} GB"
    yield Goal(
        "Fused SDXL U-Net: gradients' memory saved", f"{saved:.0%}", "90%", saved / 0.9, detail
    )
