"""Checkpoints and pickles of each released format, in both modes and all three dtypes.

A file is written once, by the release that it stands for, and is then kept as it is::

    PYTHONPATH=path/to/release/plugins python tests/formats.py 2

Format 1's is that of commit ce2e2e0, which has neither AdamW nor Lion.
"""

import copy
import gzip
import io
import pickle
import sys
from itertools import product
from pathlib import Path

import torch

import stepfuse

_SHAPES = [(7,), (33, 3), (2, 32)]
_OPTIONS = {
    "ProdigyPlusScheduleFree": {"d0": 1e-2},
    "Auto": {"d0": 1e-3},
    "Prodigy": {"d0": 1e-2},
    "DAdaptAdan": {"d0": 5e-2},
    "Adafactor": {"lr": 0.02, "betas": (0.9,)},
    "NAG": {"lr": 0.02, "momentum": 0.9},
    "Kron": {"lr": 0.02, "memory_save_mode": "all_diag"},
}
_KINDS = [*product(("float32", "bfloat16", "float16"), ("train", "eval"))]
_PACKED = {**_OPTIONS, "AdamW": {"lr": 0.02}, "Lion": {"lr": 0.02}}
#: For each format: an optimizer, its state_bits, the weights' dtype and the mode.
RUNS = {
    1: [(name, None, *kind) for name in _OPTIONS for kind in _KINDS],
    2: [
        *((name, None, *kind) for name in [*_OPTIONS][:2] for kind in _KINDS),
        *((name, 8, *_KINDS[at % 6]) for at, name in enumerate(_PACKED, 1)),
        *((name, 16, *_KINDS[at]) for at, name in enumerate(("AdamW", "Auto"), 2)),
        *((name, None, *_KINDS[0]) for name in ("AdamW", "Lion")),
    ],
}


def build(name, params, **options):
    return getattr(stepfuse, name)(params, **_PACKED[name], **options)


def _drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def carry_on(optimizer, steps):
    """The weights to save after ``steps``. The optimizer is left in eval mode."""
    params = optimizer.param_groups[0]["params"]
    optimizer.train()
    for step in steps:
        for param in params:
            pull = param.detach() - _drawn(param.shape, 99) + _drawn(param.shape, step)
            param.grad = pull.to(param.dtype)
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    return [param.detach().clone() for param in params]


def file(version):
    return Path(__file__).parent / "checkpoints" / f"format-{version}-dtypes.pt.gz"


def _history(name, state_bits, dtype, mode):
    starts = (0.1 * _drawn(shape, 100) for shape in _SHAPES)
    params = [torch.nn.Parameter(x.to(getattr(torch, dtype))) for x in starts]
    bits = {"state_bits": state_bits, "weight_bits": 24} if state_bits else {}
    optimizer = build(name, params, backend="torch", **bits)
    average = carry_on(optimizer, range(6))
    optimizer.train()
    training = [param.detach().clone() for param in params]
    getattr(optimizer, mode)()
    saved = copy.deepcopy({"weights": params, "optimizer": optimizer.state_dict()})
    saved["pickle"] = torch.frombuffer(bytearray(pickle.dumps(optimizer)), dtype=torch.uint8)
    later = carry_on(optimizer, range(6, 12))
    return {**saved, "average": average, "training": training, "later": later}


if __name__ == "__main__":
    version, content = int(sys.argv[1]), io.BytesIO()
    torch.save({str(run): _history(*run) for run in RUNS[version]}, content)
    file(version).write_bytes(gzip.compress(content.getvalue(), mtime=0))
