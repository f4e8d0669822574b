"""Runs of Auto, on a LoRA and on a whole model, as formats 1 and 2 saved them part-way.

Each file was written once, by the release that it stands for (ce2e2e0 and 122f58b)::

    PYTHONPATH=path/to/release/plugins python tests/earlier_autos.py 2
"""

import copy
import gzip
import io
import pickle
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import stepfuse

#: For each format, each run's model, steps, dtype and options.
RUNS = {
    1: {"lora": ("lora", 150, "float32", {}), "whole": ("whole", 150, "float32", {})},
    2: {
        "lora": ("lora", 150, "float32", {"weight_decay": 0.01}),
        "lora in its search": ("lora", 4, "float32", {}),
        "lora in 8 bits": ("lora", 150, "bfloat16", {"state_bits": 8}),
        "lora winding down": ("lora", 150, "float32", {"lr": 0.25}),
        "whole": ("whole", 150, "float32", {}),
        "whole, first maths": ("whole", 150, "bfloat16", {"behaviour": "1", "weight_bits": 16}),
    },
}
_SHAPES = {"lora": [(4, 64), (48, 4)], "whole": [(24, 64), (48, 24), (48,), (48,)]}
_BATCH = 4


def _drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def first_weights(model, dtype="float32"):
    starts = [0.1 * _drawn(shape, -1) * (at == 0) for at, shape in enumerate(_SHAPES[model])]
    return [nn.Parameter(x.to(getattr(torch, dtype))) for x in starts]


def loss(params, step=-2, batch=512):
    """Of a noisy regression of rank 4, whose inputs share a mean."""
    x = _drawn((batch, 64), step) + 0.5
    wanted = x @ _drawn((64, 4), -3) @ _drawn((4, 48), -4) / 50
    got = x @ params[0].float().T @ params[1].float().T + sum(params[2:])
    noise = _drawn(got.shape, step + 10**6) if step >= 0 else 0
    return (got - wanted - noise).square().mean()


def train(optimizer, params, steps):
    """Return the average's loss after ``steps``."""
    for step in steps:
        loss(params, step, _BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    found = float(loss(params).detach())
    optimizer.train()
    return found


def later_losses(optimizer, params):
    """Return the loss now, and after every fifth of 150 more steps."""
    spans = [(), *(range(at, at + 5) for at in range(150, 300, 5))]
    return [train(optimizer, params, span) for span in spans]


def _history(model, steps, dtype, options):
    params = first_weights(model, dtype)
    optimizer = stepfuse.Auto(params, backend="torch", **options)
    train(optimizer, params, range(steps))
    saved = copy.deepcopy({"weights": params, "optimizer": optimizer.state_dict()})
    saved["pickle"] = torch.frombuffer(bytearray(pickle.dumps(optimizer)), dtype=torch.uint8)
    saved["folder"] = copy.deepcopy(get_optimizer_state_dict(nn.ParameterList(params), optimizer))
    optimizer.eval()
    saved["average"] = [param.detach().clone() for param in params]
    optimizer.train()
    return {**saved, "later": later_losses(optimizer, params)}


if __name__ == "__main__":
    version, content = int(sys.argv[1]), io.BytesIO()
    torch.save({name: _history(*run) for name, run in RUNS[version].items()}, content)
    path = Path(__file__).parent / "checkpoints" / f"format-{version}-auto-runs.pt.gz"
    path.write_bytes(gzip.compress(content.getvalue(), mtime=0))
