"""Dispatched operations, host reads and memory, counted where time would be noisy."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cases
import published
import shape_sets
import stepfuse
from cases import state_bytes
from marks import each_dtype, each_optimizer_in_torch, each_variant_in_torch

pytestmark = pytest.mark.filterwarnings("ignore:Kron's factors")


class Meter(TorchDispatchMode):
    """Counts operations, and the peak bytes of the tensors that they allocate."""

    def __init__(self):
        super().__init__()
        self.ops = self.reads = self.live = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.ops += 1
        self.reads += func is torch.ops.aten._local_scalar_dense.default
        inputs = {id(x.untyped_storage()) for x in _tensors((args, kwargs))}
        for storage in {x.untyped_storage() for x in _tensors(result)}:
            if id(storage) not in inputs:
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size):
        self.live -= size


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def second_step(make, shapes, dtype=torch.float32, device="meta"):
    params = [torch.nn.Parameter(torch.ones(s, dtype=dtype, device=device)) for s in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = make(params)
    optimizer.step()
    with Meter() as meter:
        optimizer.step()  # on the meta device, a host read would raise
    return meter


@each_dtype
@pytest.mark.parametrize(
    ("make", "limit"),
    [
        *(
            (make, {"kron": 6000, "auto": 2500}.get(name, 1500))
            for name, make in cases.PLAIN.items()
        ),
        (stepfuse.Adafactor, 1500),
        (partial(stepfuse.ProdigyPlusScheduleFree, behaviour="1.9"), 1500),
        (stepfuse.Kron, 6000),
    ],
    ids=[*cases.PLAIN, "adafactor-relative", "prodigy-1.9", "kron-triangular"],
)
def test_operations_in_a_step_on_an_sdxl_lora(make, limit, dtype):
    meter = second_step(make, shape_sets.shapes("sdxl_lora_r32"), dtype)
    print(f"{meter.ops} operations, {meter.peak / 2**20:.0f} MiB of temporaries")
    assert meter.ops <= limit
    assert meter.peak <= 20 * 2**24 * 4  # chunks of float32


@pytest.mark.parametrize("device", ["cpu", "meta"])
@each_variant_in_torch
def test_no_option_reads_back_to_the_host(make, device):
    meter = second_step(make, cases.SMALL, torch.bfloat16, device)
    assert meter.ops > 0
    assert meter.reads == 0


@each_optimizer_in_torch
def test_ten_times_the_tensors_take_ten_times_the_work_and_the_same_temporaries(make):
    few, many = (second_step(make, [(4096, 32)] * count) for count in (256, 2560))
    assert many.ops <= 10 * few.ops
    assert many.peak <= 1.01 * few.peak


@each_dtype
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (stepfuse.ProdigyPlusScheduleFree, published.prodigy),
        (stepfuse.Prodigy, published.classic_prodigy),
        (stepfuse.Adafactor, published.adafactor),
        (stepfuse.DAdaptAdan, published.adan),
        (stepfuse.Kron, published.kron),
        (stepfuse.NAG, published.nag),
        (stepfuse.AdamW, published.adamw),
        (stepfuse.Lion, published.lion),
    ],
    ids=["prodigy", "classic", "adafactor", "adan", "kron", "nag", "adamw", "lion"],
)
def test_state_is_no_larger_than_the_published_optimizers(ours, theirs, dtype):
    sizes = []
    for make in (ours, theirs):
        params = cases.parameters([(64, 20), (64, 20), (64, 20), (20, 64), (64,)], dtype)
        params[0].data.zero_()  # as a LoRA's up-projection starts
        optimizer = make([*params, torch.nn.Parameter(params[1].detach().clone())], lr=1e-3)
        cases.run(optimizer, params, range(2))
        sizes.append(state_bytes(optimizer))
    assert 0 < sizes[0] <= sizes[1]
