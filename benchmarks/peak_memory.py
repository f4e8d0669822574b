"""Peak memory of weights, gradients, state and temporaries, fused and unfused. Linux only.

Each run has a process of its own. Activations are left out: fusing does not change them.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource

import torch

import shape_sets
import stepfuse

ROWS = {
    "SDXL LoRA, rank 32, float32": ("sdxl_lora_r32", torch.float32),
    "SDXL U-Net, bfloat16": ("sdxl_unet_full", torch.bfloat16),
}


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_gb(
    optimizer: str, shapes: list[tuple[int, ...]], dtype: torch.dtype, fused: bool, device: str
) -> float:
    """Call this in a fresh process."""
    make = getattr(stepfuse, optimizer)
    make([torch.ones(1, requires_grad=True)]).step()  # torch imports more on first use
    start = _peak_bytes(device)
    params = [
        torch.full(shape, 0.02, dtype=dtype, device=device, requires_grad=True) for shape in shapes
    ]
    stepper = make(params, fused_back_pass=fused)
    for _ in range(2):
        for param in reversed(params):
            param.sum().backward()
        stepper.step()
        stepper.zero_grad()
    return (_peak_bytes(device) - start) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args().device
    print("| Model | Optimizer | Unfused, GB | Fused, GB |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for label, (name, dtype) in ROWS.items():
            for optimizer in ("ProdigyPlusScheduleFree", "Adafactor"):
                plain, fused = (
                    pool.apply(peak_gb, (optimizer, shape_sets.shapes(name), dtype, fuse, device))
                    for fuse in (False, True)
                )
                print(f"| {label} | {optimizer} | {plain:.2f} | {fused:.2f} |", flush=True)


if __name__ == "__main__":
    main()
